"""What a manifest and a card say of a job's options, and what changed between two runs."""

import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from rp2_utils.corpus.shard import HUB_REPOSITORY, PUBLIC_HOST
from rp2_utils.errors import without_secrets
from rp2_utils.options.parsed import Options
from rp2_utils.read.reader import Reader
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.recipe_files import SHIPPED
from rp2_utils.storage.locate import locate, source_of


def selectors_of(options: Options) -> dict[str, Any]:
    return {
        "name": options.name,
        "snapshots": options.snapshots,
        "languages": options.languages,
        "partition": options.partition or "all",
        "shards": options.shards,
        "listing": options.listing and without_secrets(options.listing),
    }


def source_name(options: Options) -> str:
    """The source as a manifest names it. It is not opened."""
    if options.source is None:
        return source_of(options).label
    return "demo" if options.source.lower() == "demo" else locate(options.source, options).label


def provenance_of(reader: Reader, settings: dict[str, Any], own: Sequence[str]) -> dict[str, Any]:
    """`own` names the job's own settings, which are shown among the options."""
    options, index = reader.options, reader.origin.index
    recipes = (step.recipe for step in reader.steps if isinstance(step, ApplyRecipe))
    recipe = next(recipes, None)
    return {
        "options": {
            "name": options.name,
            "source": source_name(options),
            **selectors_of(options),
            "filter": options.filter,
            "layout": options.layout or reader.origin.layout,
            **{key: settings[key] for key in ("columns", "dedupe", *own)},
        },
        "recipe": recipe and {"name": recipe.name, **settings["filter"]},
        "settings": settings,
        "index": {"digest": index.digest(), "date": index.date},
        **_for_readers(reader),
    }


def _for_readers(reader: Reader) -> dict[str, Any]:
    """What a job must know to take the result as its source. Empty fields are left out."""
    inherited = reader.origin.manifest_fields()
    fields: dict[str, Any] = {
        "parent": inherited.pop("parent", None),
        "edited_text": any(one.changes_text for one in reader.steps)
        or reader.origin.has_edited_text,
        "column_types": {
            name: kind
            for name, kind in reader.added.items()
            if name in reader.columns and not name.startswith("_")
        },
    }
    fields |= inherited
    for step in reader.steps:
        fields |= step.manifest_fields
    return {name: value for name, value in fields.items() if value}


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


def differing_options(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys in which two identities differ, without those that differ only as a consequence."""
    changed = [key for key in now | earlier if earlier.get(key) != now.get(key)]
    if "shards" in changed and "filter" in changed:
        filters = [earlier.get("filter"), now.get("filter")]
        # A recipe is described for the selected languages. A checkpoint has only its digest.
        is_digest = all(isinstance(one, str) for one in filters)
        if is_digest or (all(filters) and _same_where_both_apply(*filters)):
            changed.remove("filter")
    return changed


def _same_where_both_apply(one: Any, other: Any) -> bool:
    shared = one["rules"].keys() & other["rules"].keys()
    same_rules = all(
        one[key][name] == other[key][name] for key in ("rules", "lines") for name in shared
    )
    return same_rules and (one["allow"], one["block"]) == (other["allow"], other["block"])


def step_advice(changed: Iterable[str], earlier: dict[str, Any]) -> str:
    """Sentences to end a refusal with, if a user's step is among what changed."""
    for name in changed:
        found = re.search(r'"version (auto-\w+)"', json.dumps(earlier.get(name)))
        if name.startswith("step ") and found:
            return (
                f" The code of {name} has changed, or a value that it uses, or the order of a "
                f'dict. If its results are the same, give it version="{found[1]}" to continue.'
            )
    return ""


def with_recorded_partition(options: Options, manifest: Mapping[str, Any]) -> Options:
    """Work of format version 1 left an export's tail out by default, and continues without it."""
    recorded = manifest.get("options", {})
    was_default = recorded.get("filter") or recorded.get("similarity")
    is_narrowed = recorded.get("partition") == "head_middle" and "parent" in manifest
    if options.partition or not (was_default and is_narrowed):
        return options
    logging.getLogger("rp2_utils").warning(
        "DEST was begun without the tail shards of its source, and continues so. For all shards, "
        'give another DEST, and compute="missing" (--compute missing) if the rules need signals.'
    )
    return replace(options, partition="head_middle")
