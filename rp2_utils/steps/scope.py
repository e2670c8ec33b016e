"""What a job covers: its source, its shards and its recipe. Every job starts here."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import COMPONENT_BY_NAME, LANGUAGES, SIGNALS
from rp2_utils.corpus.signals import FIELD_SIGNALS
from rp2_utils.errors import UsageError
from rp2_utils.options.declared import PARTITIONS
from rp2_utils.options.parsed import Options
from rp2_utils.read.export_source import ExportSource
from rp2_utils.read.selection import select
from rp2_utils.steps.recipe import Recipe
from rp2_utils.steps.recipe_files import load_recipe
from rp2_utils.storage.locate import source_of
from rp2_utils.storage.manifests import has_manifest
from rp2_utils.storage.source import Source, Store

log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class Scope:
    options: Options
    source: Source | None  # None if the job stays offline, and the source is remote
    selection: Selection
    index: Index
    recipes: tuple[Recipe, ...]
    export: ExportSource | None = None  # if that is what the source is

    @property
    def recipe(self) -> Recipe | None:
        """Only stats can have several."""
        return next(iter(self.recipes), None)

    @property
    def computes_signals(self) -> bool:
        """Whether every row has signals, even where the host has none."""
        return bool(self.options.compute or (self.export and self.export.has_computed_signals))

    @classmethod
    def of(
        cls,
        options: Options,
        job: str = "",
        component: str | None = None,
        token: str | bool | None = None,
        offline: bool = False,
        default_partition: str | None = None,
    ) -> Self:
        """`component` is one that the job cannot do without. Nothing large is transferred."""
        recipes = tuple(map(load_recipe, options.filters))
        source, export = None if offline else source_of(options, token), None
        if isinstance(source, Store) and has_manifest(source):
            export = ExportSource.open(source, options)
        needed = component or SIGNALS
        if export:
            selection = export.select(options)
            has_tail = "tail" in selection.count_by("bucket") and not export.has_computed_signals
            if has_tail and _needs_signals(options, recipes):
                raise _tail_refusal(f"the export {export.store.label} holds tail shards, which")
        else:
            options = replace(options, partition=options.partition or default_partition)
            if component or recipes:
                options = _where_published(options, job or "a filter", needed, recipes)
        for recipe in recipes:
            recipe.check_applies(options.languages)
        if not export:
            selection = select(options, source, token)
        for recipe in recipes:
            recipe.check_applies(selection.count_by("language"))
        return cls(options, source, selection, Index.in_force(), recipes, export)

    def refuse_export(self, job: str) -> None:
        if self.export:
            raise UsageError(
                f"{self.export.store.label} is an export, and {job} needs the host's own files. "
                "Give the source that the export was made from."
            )


def _where_published(
    options: Options, job: str, component: str, recipes: Sequence[Recipe]
) -> Options:
    """Leave out the shards for which the host has no such component, unless they are asked for."""
    if COMPONENT_BY_NAME[component].in_tail:
        return options
    if options.partition is None:
        log.warning("Tail shards have documents only, so %s uses partition head_middle.", job)
        return replace(options, partition="head_middle")
    is_for_rules = component == SIGNALS and recipes
    needs_files = _needs_signals(options, recipes) if is_for_rules else not options.compute
    if "tail" in PARTITIONS[options.partition] and needs_files:
        raise _tail_refusal(f"{job} cannot use partition {options.partition}: tail shards")
    return options


def _needs_signals(options: Options, recipes: Sequence[Recipe]) -> bool:
    """Whether a rule needs a signal that is neither computed nor a field of the document."""
    languages = options.languages or LANGUAGES
    signals = {name for one in recipes for language in languages for name in one.signals(language)}
    return not (options.compute or signals <= FIELD_SIGNALS.keys())


def _tail_refusal(subject: str) -> UsageError:
    return UsageError(
        f'{subject} have no quality signals or minhash files. Pass compute="missing" (--compute '
        'missing) to compute them, or partition="head_middle" (--partition head_middle).'
    )


def with_recorded_partition(options: Options, manifest: Mapping[str, Any]) -> Options:
    """The last release left an export's tail out by default. Its work continues without it."""
    recorded = manifest.get("options", {})
    was_default = recorded.get("filter") or recorded.get("similarity")
    is_narrowed = recorded.get("partition") == "head_middle" and "parent" in manifest
    if options.partition or not (was_default and is_narrowed):
        return options
    log.warning(
        "DEST was begun without the tail shards of its source, and continues so. For all shards, "
        'pass partition="all" (--partition all).'
    )
    return replace(options, partition="head_middle")
