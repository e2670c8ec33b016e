"""An export's dataset card."""

from typing import Any

import pyarrow as pa

from rp2_utils.writers.cards import data_header, options_table, plain_text, table


def _status(manifest: dict[str, Any]) -> str:
    shards = manifest["shards"]
    if manifest["complete"]:
        return f"Complete: all {shards['selected']:,} shards."
    text = f"**Incomplete**: {shards['finished']:,} of {shards['selected']:,} shards are finished."
    if shards["skipped"]:
        text += f" {shards['skipped']:,} could not be had: see `skipped` in `manifest.json`."
    if outstanding := manifest.get("outstanding"):
        text += (
            f" {shards['outstanding']:,} are outstanding, from {outstanding['first_shards'][0]} on,"
            f" with rank(s) {plain_text(outstanding['ranks'])}."
        )
    return text


def card_of(manifest: dict[str, Any], schema: pa.Schema) -> str:
    options = manifest["options"]
    dropped = {f"dropped: {reason}": count for reason, count in manifest["dropped"].items()}
    counts = {"read": manifest["rows_read"], **dropped, "written": manifest["rows_written"]}
    lines = [
        "---",
        *data_header({"train": f"data/*/*/*.{options['format']}"}, schema),
        "---",
        "",
        "# A subset of RedPajama-Data-V2",
        "",
        "Exported with rp2_utils. RedPajama-Data-V2 is by Together Computer, and its text is",
        "Common Crawl's, under Common Crawl's terms of use."
        if options["source"] != "demo"
        else "Common Crawl's. This export is of the demo source, whose text is made up.",
        "",
        _status(manifest),
        "",
        *table("Rows | Count", counts),
        *table("Gap | Count", manifest["gaps"]),
        *options_table(options),
    ]
    return "\n".join(lines)
