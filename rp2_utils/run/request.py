"""From a user's options to a reader and the shards to give it."""

import logging
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from rp2_utils.corpus.columns import ALL_COLUMNS, NEVER_NULL, TYPED, UPSTREAM
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import (
    COMPONENT_BY_NAME,
    DOCUMENTS,
    DUPLICATES,
    MINHASH,
    SIGNALS,
    shard_of_file,
)
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import AccessError, UsageError
from rp2_utils.options.parsed import Options, choose_columns, expand
from rp2_utils.options.values import unknown
from rp2_utils.read.export_rows import ExportOrigin
from rp2_utils.read.export_source import ExportColumns, ExportSource
from rp2_utils.read.mirror import MirrorOrigin
from rp2_utils.read.origin import Origin
from rp2_utils.read.reader import Reader
from rp2_utils.read.step import Step, Unidentified
from rp2_utils.steps.pipeline import NO_DUPLICATES, steps_for, unknown_duplicates
from rp2_utils.steps.scope import Scope
from rp2_utils.steps.validation import TRAIN, KeepSplit
from rp2_utils.storage.download_requests import download_requests
from rp2_utils.storage.source import Source, Store

log = logging.getLogger("rp2_utils")
_WITHOUT = {
    SIGNALS: 'Choose columns that need none, as in columns="raw_content,doc_id,meta" '
    '(--columns raw_content,doc_id,meta), or pass compute="all" (--compute all)',
    DUPLICATES: "Leave out dedupe=True and the columns that say is_duplicate, as in "
    'columns="raw_content,doc_id,meta" (--columns raw_content,doc_id,meta)',
    MINHASH: 'Pass compute="all" (--compute all)',
}


def _lacks_altogether(source: Source | None, component: str) -> bool:
    """Whether it is a mirror with no such file at all, and no download is bringing any."""
    if not isinstance(source, Store):
        return False
    with suppress(AccessError):  # a bucket may allow reading, and no listing
        if not any(map(shard_of_file, source.walk(component))):
            is_asked_for = any(
                component in one.components for one in download_requests(source).values()
            )
            return not is_asked_for and any(map(shard_of_file, source.walk(DOCUMENTS)))
    return False


def unread_components(scope: Scope) -> tuple[str, ...]:
    """With compute="all", documents alone are enough: `is_duplicate` is then null."""
    if scope.options.compute != "all":
        return ()
    if scope.options.dedupe is not True and _lacks_altogether(scope.source, DUPLICATES):
        return SIGNALS, MINHASH, DUPLICATES
    return SIGNALS, MINHASH


def refuse_absent_component(scope: Scope, reader: Reader) -> None:
    """A mirror with no file at all of a needed component would lose every shard."""
    paths = (path for shard in scope.selection.examples() for path in reader.paths(shard))
    needed, label = {path.partition("/")[0] for path in paths} - {DOCUMENTS}, reader.source.label
    for name in COMPONENT_BY_NAME:
        if name in needed and _lacks_altogether(reader.source, name):
            other = f" {_WITHOUT[name]}." if name in _WITHOUT else ""
            raise UsageError(
                f"{label} has no {name} files at all, and this job needs them.{other} To fetch "
                f"them, run `rp2 download {shlex.quote(label)} --components {name}` with the "
                "mirror's selectors."
            )


def warn_of_gaps(scope: Scope, reader: Reader) -> None:
    index, selection = scope.index, scope.selection
    effects = {
        DOCUMENTS: "They give no rows.",
        SIGNALS: f"Their rows are {'dropped' if scope.recipe else 'kept, with no signals'}.",
    }
    if scope.options.compute:
        effects[SIGNALS] = "Their signals are computed."
    if scope.options.dedupe is True:
        effects[DUPLICATES] = (
            "By the producer's convention they have no duplicates, but the files may be lost. "
            'dedupe="selection" does not depend on them.'
        )
    for component, effect in effects.items():
        gaps = index.gaps(selection, component)
        if shards := [shard for shard in gaps if component in reader.listed(shard)]:
            log.warning(
                "The %s file of %d shard(s), such as %s, is listed as missing. %s",
                *(component, len(shards), shards[0].tag, effect),
            )
    lost = [
        shard
        for shard in index.gaps(selection, SIGNALS)
        if reader.needs(shard) & COMPONENT_BY_NAME[MINHASH].columns.keys()
        and shard.path(MINHASH) not in reader.paths(shard)
    ]
    if lost and not scope.options.compute:
        log.warning(
            "The minhash file of %d shard(s), such as %s, was lost with their signals. Their rows "
            "are kept, and compared with none.",
            *(len(lost), lost[0].tag),
        )
    unlisted = any(not shard.has(DUPLICATES) for shard in selection.examples())
    if scope.options.dedupe is True and unlisted:
        log.warning(
            "No duplicates are published for tail shards, so all rows of %d of them are kept. "
            'Use dedupe="selection", or partition="head_middle".',
            selection.count_by("bucket")["tail"],
        )


def warn_of_outdated(reader: Reader) -> None:
    for step in reader.steps:
        if step.outdated:
            log.warning("%s", step.outdated)


def warn_of_nulls(reader: Reader) -> None:
    """For streams. Without this, a training run would fail at the first null, perhaps hours in."""
    nullable = [name for name in reader.columns if name not in (*NEVER_NULL, *reader.added)]
    if nullable and "torch" in sys.modules:
        log.warning(
            "%d column(s), such as %s, can be null or a list, which a DataLoader's default "
            "collation refuses. Give it a collate_fn, such as collate_fn=list, or fewer columns.",
            *(len(nullable), nullable[-1]),
        )


def export_columns(
    scope: Scope, export: ExportSource, added: Sequence[str], optional: Sequence[str]
) -> tuple[str, ...]:
    """By default those that the export holds. Any column may be named, whatever the layout."""
    options, held = scope.options, ExportColumns(export).held
    default: Sequence[str] = held
    if options.layout not in (None, export.head["options"]["layout"]):
        default = TYPED if options.layout == "typed" else UPSTREAM
    columns, valid = expand(options.columns, (*default, *added)), (*held, *added, *optional)
    for column in columns:
        if column not in (*ALL_COLUMNS, *valid):
            raise UsageError(f"columns: {unknown(column, valid)}")
    return columns


def check_export(scope: Scope, export: ExportSource, reader: Reader) -> None:
    if scope.options.dedupe is True and NO_DUPLICATES in export.settings:
        raise unknown_duplicates(f"the export {export.store.label}")
    compute, languages = scope.options.compute, scope.selection.count_by("language")
    for recipe in scope.recipes if export.has_edited_text and compute != "all" else ():
        if any(recipe.line_rules[name] for name in languages):
            raise UsageError(
                f"the text of the export {export.store.label} was edited, so its line signals no "
                f"longer fit, and recipe {recipe.name} has line rules. Apply those to the "
                'export\'s own source, or pass compute="all".'
            )
    added = {name for step in reader.steps for name in step.adds}
    for shard in scope.selection.examples():
        needed = sorted(reader.needs(shard) - added)
        for_rules = [name for recipe in scope.recipes for name in recipe.signals(shard.language)]
        ExportColumns(export, compute).check(needed, [name for name in for_rules if name in needed])


# The keys of an identity that depend on what the source holds.
FROM_THE_SOURCE = ("shards", "parent", NO_DUPLICATES)


@dataclass(frozen=True)
class Request:
    """A source, a selection and steps."""

    scope: Scope
    reader: Reader

    @classmethod
    def of(
        cls,
        scope: Scope,
        optional_columns: Sequence[str] = (),
        steps: tuple[Step, ...] | None = None,
    ) -> Self:
        """The steps are by default those that the options ask for."""
        assert scope.source
        options, steps = scope.options, steps_for(scope) if steps is None else steps
        added = {name: kind for step in steps for name, kind in step.adds.items()}
        origin: Origin
        if scope.export:
            origin = ExportOrigin(scope.source, ExportColumns(scope.export, options.compute))
            columns = export_columns(scope, scope.export, list(added), optional_columns)
            added = scope.export.head.get("column_types", {}) | added
        else:
            origin = MirrorOrigin(
                scope.source, scope.index, True, unread_components(scope), bool(options.compute)
            )
            columns = choose_columns(options.layout, options.columns, list(added), optional_columns)
        return cls(scope, Reader(origin, columns, steps, options.on_error == "skip", added))

    @property
    def options(self) -> Options:
        return self.scope.options

    @property
    def selection(self) -> Selection:
        return self.scope.selection

    def with_steps(self, steps: Sequence[Step], columns: Sequence[str]) -> Self:
        """The request with a job's own steps after the user's, and with these columns."""
        added = {name: kind for step in steps for name, kind in step.adds.items()}
        reader = replace(
            self.reader,
            columns=tuple(dict.fromkeys(columns)),
            steps=(*self.reader.steps, *steps),
            added={**self.reader.added, **added},
        )
        return replace(self, reader=reader)

    def for_split(self, split: str) -> Self:
        if not self.options.validation:
            if split != TRAIN:
                raise UsageError(
                    f'split="{split}" needs a share to hold out, as in validation="0.1%".'
                )
            return self
        # First, so that no other step works on the rows of the other split.
        steps = (KeepSplit(self.options.validation, split), *self.reader.steps)
        return replace(self, reader=replace(self.reader, steps=steps))

    def identity(self) -> dict[str, Any]:
        """The options that decide the rows, normalised. Stored formats compare and hash this.

        The source is no part of it, so that work can move to another copy of the files.
        """
        identity = {
            "shards": self.selection.digest(),
            "dedupe": self.options.dedupe,
            "filter": None,
            "columns": list(self.reader.columns),
        }
        for step in self.reader.steps:
            identity |= step.identity(self.selection.count_by("language"))
        if DUPLICATES in getattr(self.reader.origin, "unread", ()):
            identity[NO_DUPLICATES] = "absent"
        if self.scope.export:
            identity["parent"] = self.scope.export.digest()
        return identity

    def identity_by_language(self) -> dict[str, str]:
        """For each language, a digest of what decides one shard's rows, whatever the selection."""
        return {
            language: digest_of(
                [self.reader.columns, *(step.identity([language]) for step in self.reader.steps)]
            )
            for language in self.selection.count_by("language")
        }

    def as_in_version_1(self) -> Self:
        """The request with each step as the last release defined it, to continue its work."""
        steps = tuple(step.as_in_version_1() for step in self.reader.steps)
        return replace(self, reader=replace(self.reader, steps=steps))

    def as_recorded_in(self, settings: Mapping[str, Any]) -> Self:
        """`as_in_version_1` if these stored settings are from that release, or else itself."""
        if not settings:
            return self
        now, then = self.identity(), self.as_in_version_1().identity()
        is_earlier = any(now.get(key) != value == settings.get(key) for key, value in then.items())
        return self.as_in_version_1() if is_earlier else self

    @property
    def unidentified_steps(self) -> list[Unidentified]:
        return [step.unidentified for step in self.reader.steps if step.unidentified]

    def refusal_to_reuse(self, what: str) -> UsageError:
        return self.unidentified_steps[0].refusal(what)

    def refuse_selection_dedupe(self, what: str) -> None:
        if self.options.dedupe == "selection":
            raise UsageError(
                f'{what} cannot use dedupe="selection", which needs a full pass first. '
                "Run `rp2 export DEST --dedupe selection` and read the export, or use dedupe=True."
            )

    def refuse_lacking(self) -> None:
        """Refuse what the source is known not to have, before any transfer."""
        if self.scope.export:
            check_export(self.scope, self.scope.export, self.reader)
        else:
            refuse_absent_component(self.scope, self.reader)

    def announce(self) -> None:
        """Refuse or warn of what the source is known to lack, before any transfer."""
        self.refuse_lacking()
        for step in self.unidentified_steps:
            step.warn()
        warn_of_outdated(self.reader)
        if not self.scope.export:
            warn_of_gaps(self.scope, self.reader)
