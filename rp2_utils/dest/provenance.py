"""How a job's options are recorded in its manifest, and compared with those of an earlier run."""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rp2_utils.errors import without_secrets
from rp2_utils.options.parsed import Options
from rp2_utils.read.reader import Reader
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.storage.locate import locate, source_of

EXCLUSION_ADVICE = (
    " If exclude is as it was: it now names other texts in the source, or the state is from a "
    "release that left their copies in. Then start afresh."
)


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


def differing_options(earlier: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The keys in which two identities differ, without those that differ only as a consequence."""
    changed = [key for key in now | earlier if earlier.get(key) != now.get(key)]
    if "shards" in changed and "filter" in changed:
        filters = [earlier.get("filter"), now.get("filter")]
        # A recipe is described for the selected languages. A checkpoint has only its digest.
        is_digest = all(isinstance(one, str) for one in filters)
        if is_digest or (all(filters) and same_where_both_apply(*filters)):
            changed.remove("filter")
    return changed


def same_where_both_apply(one: Any, other: Any) -> bool:
    """Whether two described recipes agree in the languages that both are described for."""
    shared = one["rules"].keys() & other["rules"].keys()
    same_rules = all(
        one[key][name] == other[key][name] for key in ("rules", "lines") for name in shared
    )
    return same_rules and (one["allow"], one["block"]) == (other["allow"], other["block"])


def step_advice(changed: Collection[str], earlier: Mapping[str, Any], reader: Reader) -> str:
    """Sentences to end a refusal with, if a user's step or the test sets are among what changed."""
    advice = ""
    for step in reader.continuing(earlier).steps:
        for name, changes in step.what_changed().items():
            found = re.search(r'"version (auto-\w+)"', json.dumps(earlier.get(name)))
            if name in changed and changes and found:
                more = f"; and {len(changes) - 5:,} more" if changes[5:] else ""
                advice += (
                    f" What has changed in {name}: {'; '.join(changes[:5])}{more}. If its results "
                    f'are the same, give it version="{found[1]}" to continue.'
                )
    recipes = [step for step in reader.steps if isinstance(step, ApplyRecipe)]
    if "filter" in changed and any(step.earlier_digests for step in recipes):
        advice += (
            " If an earlier release made it: the recipe's lists now match more pages (without a "
            "first www., and under IDNA 2008), so a stream must start afresh."
        )
    exclusion = exclusion_in(reader.steps)
    if "exclude" in changed and exclusion and exclusion.named:  # so it is a checkpoint
        advice += EXCLUSION_ADVICE
    if "decontaminate" in changed and "decontaminate" in earlier:
        advice += (
            " The test sets give other texts than they did. To continue, give decontaminate just "
            "the files that were read then, which a manifest lists under `decontamination`."
        )
    return advice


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
