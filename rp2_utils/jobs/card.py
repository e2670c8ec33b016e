"""An export's dataset card. Its header is what lets `datasets.load_dataset(DEST)` open it."""

import re
from typing import Any

import pyarrow as pa

from rp2_utils.read.schema import type_of

_TYPE_NAMES = {
    pa.string(): "string",
    pa.int64(): "int64",
    pa.float64(): "float64",
    pa.bool_(): "bool",
}


def _feature(column: str) -> str:
    kind = type_of(column)
    if pa.types.is_list(kind):
        return f"  - name: {column}\n    sequence: {_TYPE_NAMES[kind.value_type]}"
    return f"  - name: {column}\n    dtype: {_TYPE_NAMES[kind]}"


def _plain(value: object) -> str:
    """The user's words, as text that Markdown will not act on."""
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return re.sub(r"[^\w ,./:+-]|(?<!\w)_", lambda match: f"&#{ord(match[0])};", text)


def _table(heading: str, rows: dict[str, Any]) -> list[str]:
    lines = [f"| {_plain(name)} | {_plain(value)} |" for name, value in rows.items()]
    return [f"| {heading} |", "|---|---|", *lines, ""] if rows else []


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
            f" with rank(s) {_plain(outstanding['ranks'])}."
        )
    return text


def card_of(manifest: dict[str, Any]) -> str:
    options = manifest["options"]
    dropped = {f"dropped: {reason}": count for reason, count in manifest["dropped"].items()}
    counts = {"read": manifest["rows_read"], **dropped, "written": manifest["rows_written"]}
    lines = [
        "---",
        "configs:",
        "- config_name: default",
        "  data_files:",
        "  - split: train",
        f"    path: data/*/*/*.{options['format']}",
        "dataset_info:",
        "  features:",
        *map(_feature, options["columns"]),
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
        *_table("Rows | Count", counts),
        *_table("Gap | Count", manifest["gaps"]),
        *_table("Option | Value", {name: value for name, value in options.items() if value}),
    ]
    return "\n".join(lines)
