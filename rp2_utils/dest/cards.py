"""The parts that the dataset cards of exports and builds share.

A card gets published, so it is made only from what `publishing` leaves in a manifest.
"""

import re
from collections.abc import Iterable, Mapping

import pyarrow as pa

from rp2_utils.stored.manifests import Manifest

_TERMS = "https://commoncrawl.org/terms-of-use"
# A card with these words ends in a checksum, unless the user has edited it.
SIGNED = "Made with rp2_utils. "
# Patterns that match no file, so that `datasets` refuses the set with these words.
UNFINISHED = "this-set-is-unfinished/run-its-command-again"
TOKENS_ALONE = "these-are-token-files/read-them-with-{reader}"
_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_TYPE_NAMES = {pa.float64(): "float64", pa.float32(): "float32", pa.float16(): "float16"}


def top_of_card(title: str, header: Iterable[str], manifest: Manifest | None = None) -> list[str]:
    """The YAML header with these lines added, the title, and whose text it is."""
    is_of_demo = manifest and manifest.lineage[0].is_of_demo
    return [
        "---",
        f"pretty_name: {title}",
        "license: other",
        "license_name: common-crawl-terms-of-use",
        f"license_link: {_TERMS}",
        *header,
        "---",
        "",
        f"# {title}",
        "",
        f"{SIGNED}RedPajama-Data-V2 is by Together Computer (Weber et al. 2024). Its",
        "text is from Common Crawl, and through every stage it stays under",
        f"[Common Crawl's terms of use]({_TERMS}).",
        *(["This set is of the demo source, whose text is made up."] if is_of_demo else []),
        "",
    ]


def data_header(splits: Mapping[str, str], schema: pa.Schema | None = None) -> list[str]:
    """`splits` has the pattern of each split's files."""
    lines = ["configs:", "- config_name: default", "  data_files:"]
    for split, pattern in splits.items():
        lines += [f"  - split: {split}", f"    path: {pattern}"]
    return [*lines, "dataset_info:", "  features:", *map(_feature, schema)] if schema else lines


def unfinished_card() -> str:
    top = top_of_card(
        "An unfinished set from RedPajama-Data-V2", data_header({"train": UNFINISHED})
    )
    return "\n".join([*top, "**Incomplete**: its job has not finished.", ""])


def _feature(field: pa.Field) -> str:
    is_list = pa.types.is_list(field.type)
    item = field.type.value_type if is_list else field.type
    key = "sequence" if is_list else "dtype"
    name = f'"{field.name}"' if field.name.lower() in _YAML_WORDS else field.name
    return f"  - name: {name}\n    {key}: {_TYPE_NAMES.get(item, item)}"


def plain_text(value: object) -> str:
    """The user's words, as text that Markdown will not act on."""
    text = ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return re.sub(r"[^\w ,./:+-]|(?<!\w)_", lambda match: f"&#{ord(match[0])};", text)


def table(heading: str, rows: Mapping[str, object]) -> list[str]:
    lines = [f"| {plain_text(name)} | {plain_text(value)} |" for name, value in rows.items()]
    return [f"| {heading} |", "|---|---|", *lines, ""] if rows else []
