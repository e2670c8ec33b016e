"""The parts that the dataset cards of exports and builds share."""

import os
import re
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from rp2_utils.corpus.shard import HUB_REPOSITORY, PUBLIC_HOST
from rp2_utils.steps.recipe_files import SHIPPED

# A card gets published, so it names no file, folder, bucket or server of the user's.
_WITHHELD = "custom"
_PUBLIC_SOURCES = ("demo", PUBLIC_HOST)
_ON_THE_HUB = f"https://huggingface.co/datasets/{HUB_REPOSITORY}/"
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?(@.+)?")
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


def options_table(options: Mapping[str, Any]) -> list[str]:
    shown = {name: value for name, value in options.items() if value}
    source, recipe = options["source"], options["filter"] or ""
    is_public = {
        "source": source in _PUBLIC_SOURCES or source.startswith(_ON_THE_HUB),
        "filter": recipe.strip().lower().replace("_", "-") in SHIPPED,
        "listing": False,
    }
    withheld = {name: _WITHHELD for name in shown if not is_public.get(name, True)}
    return table("Option | Value", shown | withheld)


def tokenizer_table(tokenizer: Mapping[str, Any]) -> list[str]:
    shown = {name: value for name, value in tokenizer.items() if value}
    name = shown.get("name")
    # A relative path can look like a name on the Hub.
    if name and (not _HUB_NAME.fullmatch(name) or os.path.exists(name)):
        shown["name"] = _WITHHELD
    return table("Tokenizer | Value", shown)


def table(heading: str, rows: Mapping[str, Any]) -> list[str]:
    lines = [f"| {plain_text(name)} | {plain_text(value)} |" for name, value in rows.items()]
    return [f"| {heading} |", "|---|---|", *lines, ""] if rows else []
