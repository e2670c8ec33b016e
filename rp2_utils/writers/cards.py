"""The parts of a dataset card. Its header is what lets `datasets.load_dataset(DEST)` open it."""

import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_TYPE_NAMES = {pa.float64(): "float64", pa.float32(): "float32", pa.float16(): "float16"}


def data_header(splits: Mapping[str, str], schema: pa.Schema) -> list[str]:
    """`splits` has the pattern of each split's files."""
    lines = ["configs:", "- config_name: default", "  data_files:"]
    for split, pattern in splits.items():
        lines += [f"  - split: {split}", f"    path: {pattern}"]
    return [*lines, "dataset_info:", "  features:", *map(_feature, schema)]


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


def table(heading: str, rows: Mapping[str, Any]) -> list[str]:
    lines = [f"| {plain_text(name)} | {plain_text(value)} |" for name, value in rows.items()]
    return [f"| {heading} |", "|---|---|", *lines, ""] if rows else []
