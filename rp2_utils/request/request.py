"""From a user's options to a reader and the shards to give it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import DUPLICATES
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options, choose_columns
from rp2_utils.read.export_rows import ExportOrigin
from rp2_utils.read.export_source import ExportColumns
from rp2_utils.read.mirror import MirrorOrigin
from rp2_utils.read.origin import Origin
from rp2_utils.read.reader import Reader
from rp2_utils.read.step import Step, Unidentified
from rp2_utils.request.from_export import check_export, export_columns
from rp2_utils.request.known_gaps import (
    refuse_absent_component,
    unread_components,
    warn_of_gaps,
    warn_of_outdated,
)
from rp2_utils.steps.pipeline import NO_DUPLICATES, steps_for
from rp2_utils.steps.scope import Scope
from rp2_utils.steps.validation import TRAIN, KeepSplit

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
