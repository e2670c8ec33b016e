"""Computed signals: writing them as the producer's JSON, and mixing them with stored ones."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np

from rp2_utils.corpus.signals import LINE_SIGNALS
from rp2_utils.read.arrays import Floats, Ints
from rp2_utils.read.column_scores import ColumnScores
from rp2_utils.read.scores import LineScores, Scores

# The producer writes these without a decimal point.
_WHOLE_NUMBERS = ("rps_doc_word_count", "rps_lines_num_words")


@dataclass(frozen=True)
class ComputedScores(ColumnScores):
    """The JSON is written only for the rows that are left when it is asked for."""

    lengths: Ints | None = None
    # Each document's first line, and where each line starts and ends in its text.
    lines: tuple[Ints, Ints, Ints] | None = None

    def json_maps(self) -> list[Any]:
        assert self.lengths is not None
        lengths = self.lengths[self.places].tolist()
        spans = [
            self._line_spans(name)
            if name in LINE_SIGNALS
            else [
                ((0, *pair),)
                for pair in zip(lengths, _listed(name, self.of_documents(name)), strict=True)
            ]
            for name in self.columns
        ]
        maps = (dict(zip(self.columns, row, strict=True)) for row in zip(*spans, strict=True))
        return list(map(msgspec.json.encode, maps))  # NaN becomes null

    def _line_spans(self, name: str) -> list[Any]:
        assert self.lines is not None
        firsts, starts, ends = self.lines
        found = self.of_lines(name)
        counts = np.diff(found.offsets)
        lines = np.arange(len(found.scores)) + np.repeat(
            firsts[self.places] - found.offsets[:-1], counts
        )
        # The one span of an empty text has no line.
        lines[np.repeat(np.diff(firsts)[self.places] == 0, counts)] = -1
        edges = (np.append(places, 0)[lines].tolist() for places in (starts, ends))
        spans = list(zip(*edges, _listed(name, found.scores), strict=True))
        return [spans[start:stop] for start, stop in pairwise(found.offsets.tolist())]


def _listed(name: str, values: Floats) -> list[Any]:
    return list((values.astype(np.int64) if name in _WHOLE_NUMBERS else values).tolist())


@dataclass(frozen=True)
class _MixedScores(ColumnScores):
    maps: tuple[Any, ...] = ()

    def json_maps(self) -> list[Any]:
        return [self.maps[place] for place in self.places.tolist()]


def filled_in(
    stored: Scores | ColumnScores, computed: ComputedScores, with_json: bool
) -> ColumnScores:
    """`computed` has a row for each that `stored` lacks."""
    columns: dict[str, Floats | LineScores] = {}
    present = stored.of(stored.present)
    for name in computed.columns:
        if not present.has(name):  # it is wanted only within the JSON
            continue
        if name in LINE_SIGNALS:
            one, other = present.of_lines(name), computed.of_lines(name)
            columns[name] = LineScores(
                np.append(one.scores, other.scores),
                np.append(one.offsets, other.offsets[1:] + one.offsets[-1]),
                np.append(one.present, other.present),
            )
        else:
            columns[name] = np.append(present.of_documents(name), computed.of_documents(name))
    places = np.argsort(np.argsort(~stored.present, kind="stable"))
    maps = (*present.json_maps(), *computed.json_maps()) if with_json else ()
    return _MixedScores(columns, places, np.ones(len(places), bool), stored.path, maps)
