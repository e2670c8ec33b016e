"""`compute`: signals from the document itself, where the host has none or for every row."""

import importlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import (
    ALL_SIGNALS,
    FIELD_SIGNALS,
    LINE_SIGNALS,
    LIST_SIGNALS,
    NOT_COMPUTED,
)
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.read.arrays import Floats
from rp2_utils.read.rows import Rows, Tally, field_signal
from rp2_utils.read.scores import ComputedScores, LineScores, filled_in
from rp2_utils.read.signals import WHOLE
from rp2_utils.read.step import Step
from rp2_utils.selecting.scope import Scope
from rp2_utils.steps.word_lists import WordLists, list_files, read_word_lists

if TYPE_CHECKING:  # numba is imported only when the step is asked for
    from rp2_utils.text.measurements import Measurements
    from rp2_utils.text.phrases import Phrases

# Raise this when a definition changes, so that earlier work is not mixed with new.
_VERSION = 1


@dataclass(frozen=True)
class ComputeSignals(Step):
    mode: str
    lists: WordLists
    # Those of the lists that the last release would have read, if it would have read fewer.
    earlier_lists: WordLists | None = None
    lacks_lists: bool = False
    _phrases: dict[tuple[str, str], "Phrases"] = field(default_factory=dict, compare=False)

    def null_signals(self, language: str) -> list[str]:
        return [*NOT_COMPUTED, *(name for name in LIST_SIGNALS if language not in self.lists[name])]

    @property
    def manifest_fields(self) -> dict[str, Any]:
        lists = {signal: list(by_language) for signal, by_language in self.lists.items()}
        return {"computed_signals": {"mode": self.mode, "word_lists": lists}}

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        has_lists = any(self.lists.values())
        return {
            "compute": [_VERSION, self.mode],
            "word_lists": digest_of(self.lists) if has_lists else None,
        }

    @property
    def outdated(self) -> str | None:
        if not self.lacks_lists:
            return None
        return (
            "This work was begun with only the word lists that end in .txt, and continues with "
            "those. Start afresh to use the others too."
        )

    def as_in_version_1(self) -> Step:
        if self.earlier_lists is None:
            return self
        return ComputeSignals(self.mode, self.earlier_lists, lacks_lists=True)

    def setup(self) -> None:
        from rp2_utils.text.phrases import phrases_of

        for signal, by_language in self.lists.items():
            for language, entries in by_language.items():
                self._phrases[signal, language] = phrases_of(entries)

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        from rp2_utils.text.measurements import Measurements

        names = [name for name in ALL_SIGNALS if name in rows.needed or WHOLE in rows.needed]
        if not names or rows.scores.present.all():
            return rows
        lacking, language = rows.where(~rows.scores.present), rows.shard.language
        tally.details["computed"]["signals"] += len(lacking)
        lists = (self._phrases.get((signal, language)) for signal in LIST_SIGNALS)
        measured = Measurements(lacking.column(TEXT), *lists)
        columns = {name: self._signal(name, lacking, measured) for name in names}
        everyone, path = np.ones(len(lacking), bool), rows.shard.path(SIGNALS)
        scores = ComputedScores(columns, np.arange(len(lacking)), everyone, path)
        if WHOLE in rows.needed:
            line_spans = (measured.lines.of_documents, measured.line_starts, measured.lines.ends)
            scores = replace(scores, lengths=measured.lengths, lines=line_spans)
        if lacking is rows:
            return replace(rows, scores=scores)
        return replace(rows, scores=filled_in(rows.scores, scores, WHOLE in rows.needed))

    def _signal(self, name: str, rows: Rows, measured: "Measurements") -> Floats | LineScores:
        from rp2_utils.text.signals import DEFINITIONS

        if name in FIELD_SIGNALS:
            return field_signal(rows, name)
        if name in self.null_signals(rows.shard.language):
            return np.full(len(rows), np.nan)
        values = DEFINITIONS[name](measured).astype(float)
        if name not in LINE_SIGNALS:
            return values
        offsets = measured.lines.of_documents
        if name == "rps_lines_start_with_bulletpoint":  # it gives an empty text one null span
            is_empty = np.diff(offsets) == 0
            values = np.insert(values, offsets[:-1][is_empty], np.nan)
            offsets = offsets + np.append(0, np.cumsum(is_empty))
        return LineScores(values, offsets, np.ones(len(rows), bool))


def refuse_rules_on_null(scope: Scope, lists: dict[str, Collection[str]]) -> None:
    """A signal that is null for want of computing would drop every row, or pass for clean."""
    for recipe in scope.recipes:
        for language in scope.selection.count_by("language"):
            for rule in recipe.rules[language]:
                for signal in rule.signals:
                    if signal in NOT_COMPUTED:
                        cause, cure = "cannot be computed from the text", "Turn"
                    elif signal in LIST_SIGNALS and language not in lists[signal]:
                        cause = (
                            f"is computed only with the list {LIST_SIGNALS[signal]}/{language}.txt"
                        )
                        cure = "Compute it with word_lists=FOLDER (--word-lists), or turn"
                    else:
                        continue
                    raise UsageError(
                        f"the rule {rule.name} of recipe {recipe.name} needs {signal}, which "
                        f"{cause}. {cure} the rule off: write a recipe with the lines "
                        f'`extends = "{recipe.name}"` and `rules.{rule.name}.enabled = false`.'
                    )


def _earlier_lists(
    scope: Scope, files: dict[tuple[str, str], Path], lists: WordLists
) -> WordLists | None:
    """The last release read only .txt files. None if that changes nothing, or it had refused."""
    earlier: WordLists = {signal: {} for signal in lists}
    for (signal, language), path in files.items():
        if path.suffix.lower() == ".txt":
            earlier[signal][language] = lists[signal][language]
    try:
        refuse_rules_on_null(scope, dict(earlier))
    except UsageError:
        return None
    return earlier if earlier != lists and any(earlier.values()) else None


def steps_for(scope: Scope) -> Iterator[Step]:
    options = scope.options
    if options.word_lists and not options.compute:
        raise UsageError('word_lists is for computing signals. Add compute="missing" or "all".')
    if (
        scope.export
        and (earlier := scope.export.head.get("computed_signals"))
        and options.compute != "all"
    ):
        refuse_rules_on_null(scope, earlier["word_lists"])
    if options.compute:
        importlib.import_module("rp2_utils.text.compiled")  # refuses if numba is absent
        files = list_files(options.word_lists)
        lists = read_word_lists(files)
        refuse_rules_on_null(scope, dict(lists))
        yield ComputeSignals(options.compute, lists, _earlier_lists(scope, files, lists))
