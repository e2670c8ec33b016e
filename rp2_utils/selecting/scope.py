"""What a job covers: its source, its shards and its recipe. Every job starts here."""

import logging
from dataclasses import dataclass, replace
from typing import Self

from rp2_utils.corpus.components import COMPONENT_BY_NAME
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.errors import UsageError
from rp2_utils.filters.recipe import Recipe
from rp2_utils.filters.recipe_file import load_recipe
from rp2_utils.options.declared import PARTITIONS
from rp2_utils.options.parsed import Options
from rp2_utils.selecting.exported import ExportSource
from rp2_utils.selecting.shards import select
from rp2_utils.transfer.locate import source_of
from rp2_utils.transfer.manifests import has_manifest
from rp2_utils.transfer.source import Source, Store

log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class Scope:
    options: Options
    source: Source | None  # None if the job stays offline, and the source is remote
    selection: Selection
    index: Index
    recipe: Recipe | None
    export: ExportSource | None = None  # if that is what the source is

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
        recipe = load_recipe(options.filter) if options.filter else None
        source, export = None if offline else source_of(options, token), None
        if isinstance(source, Store) and has_manifest(source):
            export = ExportSource.open(source, options)
        if not export:
            options = replace(options, partition=options.partition or default_partition)
        if not export or any(Shard.at(ordinal).is_tail for ordinal in export.ordinals):
            if component:
                options = _where_published(options, job, component)
            if recipe:
                options = _where_published(options, "a filter", SIGNALS)
        if recipe:
            recipe.check_applies(options.languages)
        selection = export.select(options) if export else select(options, source, token)
        if recipe:
            recipe.check_applies(selection.count_by("language"))
        return cls(options, source, selection, Index.in_force(), recipe, export)

    def refuse_export(self, job: str) -> None:
        if self.export:
            raise UsageError(
                f"{self.export.store.label} is an export, and {job} needs the host's own files. "
                "Give the source that the export was made from."
            )


def _where_published(options: Options, job: str, component: str) -> Options:
    """The options, without the shards for which the host has no such component."""
    if COMPONENT_BY_NAME[component].in_tail:
        return options
    if options.partition is None:
        log.warning("Tail shards have documents only, so %s uses partition head_middle.", job)
        return replace(options, partition="head_middle")
    if "tail" in PARTITIONS[options.partition]:
        raise UsageError(
            f"{job} cannot use partition {options.partition}: tail shards have no quality signals "
            'or minhash files. Pass partition="head_middle" (--partition head_middle).'
        )
    return options
