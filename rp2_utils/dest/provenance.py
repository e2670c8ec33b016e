"""What a manifest says of a job's options and counts, and the refusal of other options."""

import os
from collections.abc import Collection

import msgspec
from msgspec import structs

from rp2_utils.errors import without_secrets
from rp2_utils.options.parsed import Options
from rp2_utils.read.export import ExportOrigin
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Tally
from rp2_utils.read.step import step_of
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.compute import ComputeSignals
from rp2_utils.steps.continuing import own_steps, step_advice
from rp2_utils.steps.decontaminate import Decontaminate
from rp2_utils.steps.exclude import Exclude, ListSize
from rp2_utils.storage.locate import locate, source_of
from rp2_utils.stored import migrations
from rp2_utils.stored.manifests import (
    ALL_STRINGS,
    Asked,
    IndexUsed,
    Manifest,
    NamedRules,
    Parent,
    Selectors,
    StepFiles,
)
from rp2_utils.stored.settings import Settings


def selectors_of(options: Options) -> Selectors:
    return Selectors(
        name=options.name,
        snapshots=list(options.snapshots),
        languages=list(options.languages),
        partition=options.partition or "all",
        shards=list(options.shards),
        listing=options.listing and without_secrets(options.listing),
    )


def source_name(options: Options) -> str:
    """The source as DEST records it. It is not opened."""
    if options.source is None:
        return source_of(options.chosen_source).label
    return (
        "demo"
        if options.source.lower() == "demo"
        else locate(options.source, options.network).label
    )


def describe(reader: Reader, settings: Settings, tally: Tally | None = None) -> Manifest:
    """The fields that exports and builds share, for work that is unfinished and has no lineage."""
    tally, origin = tally or Tally(), reader.origin
    recipe, exclusion = step_of(reader.steps, ApplyRecipe), step_of(reader.steps, Exclude)
    test_sets, computing = (
        step_of(reader.steps, Decontaminate),
        step_of(reader.steps, ComputeSignals),
    )
    inherited = origin.manifest.computed_signals if origin.manifest else None
    counts, lists = tally.to_counts(), ListSize.of(reader.steps)
    return Manifest(
        **structs.asdict(counts),
        complete=False,
        options=_asked(reader, settings),
        recipe=NamedRules(recipe.recipe.name, **settings.filter) if recipe else None,
        settings=settings,
        index=IndexUsed(origin.index.digest(), origin.index.date),
        lineage=[],
        parent=_parent(origin) if isinstance(origin, ExportOrigin) else None,
        edited_text=any(step.changes_text for step in reader.steps) or origin.has_edited_text,
        column_types={
            name: kind
            for name, kind in reader.added.items()
            if name in reader.columns and not name.startswith("_")
        },
        computed_signals=computing.described if computing else inherited,
        decontamination=test_sets.files if test_sets else {},
        exclusions=exclusion.described if exclusion else [],
        list_entries=lists.entries,
        entries_with_hits=len(counts.excluded),
        entries_unknown=lists.unknown(tally),
        mask_covers=ALL_STRINGS if settings.mask else None,
        step_files=files_of_steps(reader),
    )


def lists_of(reader: Reader) -> migrations.Lists:
    exclusion, computing = step_of(reader.steps, Exclude), step_of(reader.steps, ComputeSignals)
    return migrations.Lists(
        {digest: one.parsed for digest, one in exclusion.lists.items()} if exclusion else {},
        computing.lists if computing else {},
        {key: path.suffix.lower() for key, path in computing.paths.items()} if computing else {},
    )


def files_of_steps(reader: Reader) -> dict[str, StepFiles]:
    files = {step.name: step.files for step in own_steps(reader)}
    return {name: one for name, one in files.items() if one != StepFiles()}


def _asked(reader: Reader, settings: Settings) -> Asked:
    options = reader.options
    typed = dict(
        structs.asdict(selectors_of(options)),
        source=source_name(options),
        filter=options.filter,
        layout=options.layout or reader.origin.layout,
    )
    if Settings.mix in settings:
        typed[Settings.mix] = [f"{name}={share:g}" for name, share in settings.mix]
    return msgspec.convert(settings | typed, Asked)


def _parent(origin: ExportOrigin) -> Parent:
    head = origin.head
    return Parent(head.settings, not origin.lacks_rows, head.may_have_clusters, head.column_types)


def typed_recipe(options: Options) -> str:
    """The recipe as another recipe, in any folder, can extend it."""
    given = str(options.filter)
    return os.path.abspath(given) if os.path.exists(given) else given


def advice_on(changed: Collection[str], then: Settings, now: Settings, reader: Reader) -> str:
    """Sentences to end the refusal of an export or a build with, whose settings were `then`."""
    advice = step_advice(changed, then, reader)
    if Settings.decontaminate in changed and then.decontaminate:
        advice += (
            " The test sets give other texts than they did. To continue, give decontaminate just "
            "the files that were read then, whose names the manifest has under `decontamination`."
        )
    if Settings.score in changed and then.score:
        was = (f"{name} was {label} of the model {sha256}" for name, sha256, label in then.score)
        advice += (
            f" A model is known by its SHA-256, and {', '.join(was)}. For one from the Hub, the "
            "manifest's `lineage` has the @REVISION to give."
        )
    if Settings.filter in changed:
        advice += migrations.bound_advice(then, now, typed_recipe(reader.options))
    return advice
