"""A build's dataset card. That of a text build is ready for the Hub."""

from typing import Any

import pyarrow as pa

from rp2_utils.writers.cards import data_header, options_table, plain_text, table, tokenizer_table
from rp2_utils.writers.writer import Writer

_TERMS = "https://commoncrawl.org/terms-of-use"


def card_of(manifest: dict[str, Any], writer: Writer, schema: pa.Schema) -> str:
    options, rows, tokens = manifest["options"], manifest["rows"], manifest["tokens"]
    splits = [split for split in rows if sum(rows[split].values())]
    languages = dict.fromkeys(name for split in splits for name in rows[split])
    header = [
        "pretty_name: A training set from RedPajama-Data-V2",
        "license: other",
        "license_name: common-crawl-terms-of-use",
        f"license_link: {_TERMS}",
        "task_categories:",
        "- text-generation",
        "language:",
        *(f"- {name}" for name in languages),
    ]
    if not writer.holds_tokens_alone:
        header += data_header({split: f"{split}/*{writer.suffixes[0]}" for split in splits}, schema)
    sizes = [
        f"| {split} | {name} | {count:,} | {f'{tokens[split][name]:,}' if tokens else ''} |"
        for split in splits
        for name, count in rows[split].items()
    ]
    lines = [
        "---",
        *header,
        "---",
        "",
        "# A training set from RedPajama-Data-V2",
        "",
        "Built with rp2_utils. RedPajama-Data-V2 is by Together Computer (Weber et al. 2024). Its",
        f"text is from Common Crawl, and stays under [Common Crawl's terms of use]({_TERMS}).",
        "",
    ]
    if options["source"] == "demo":
        lines += ["This build is of the demo source, whose text is made up.", ""]
    lines += ["| Split | Language | Documents | Tokens |", "|---|---|---|---|", *sizes, ""]
    if skipped := [one["shard"] for one in manifest["skipped"]]:
        lines += [
            f"{len(skipped):,} shard(s) could not be had, such as {plain_text(skipped[0])}, and "
            "the next ones took their place. See `skipped` in `manifest.json`.",
            "",
        ]
    lines += [
        *table("Dropped | Rows", manifest["dropped"]),
        *table("Gap | Count", manifest["gaps"]),
        *tokenizer_table(manifest["tokenizer"] or {}),
        *options_table(options),
    ]
    return "\n".join(lines)
