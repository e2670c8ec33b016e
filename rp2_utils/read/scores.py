"""The quality signals of some rows, as columns of numbers. NaN stands for null."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.signals import LINE_SIGNALS
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats, Ints, Mask, offsets_of
from rp2_utils.read.json_lines import INVALID, read_leniently
from rp2_utils.read.signals import WHOLE, Cells


class Span(msgspec.Struct, array_like=True, gc=False):
    start: float
    end: float
    score: float | None


_decode_spans = msgspec.json.Decoder(list[list[Span] | None]).decode
_ZERO, _ONE = (int.from_bytes(ending, "little") for ending in (b",0.0", b",1.0"))


@dataclass(frozen=True)
class LineScores:
    """Document n has `scores[offsets[n]:offsets[n + 1]]`."""

    scores: Floats
    offsets: Ints
    present: Mask

    def aggregate(self, how: str) -> Floats:
        """Null for a document with no lines, or with a null among them."""
        counts = np.diff(self.offsets)
        result, filled = np.full(len(counts), np.nan), counts > 0
        if how in ("sum", "mean"):
            # bincount adds in order, so that a sum on a bound is the one that Python gives.
            owners = np.repeat(np.arange(len(counts)), counts)
            sums = np.bincount(owners, self.scores, len(counts))[filled]
            result[filled] = sums / counts[filled] if how == "mean" else sums
        elif filled.any():
            extreme = np.minimum if how == "min" else np.maximum
            result[filled] = extreme.reduceat(self.scores, self.offsets[:-1][filled])
        return result


@dataclass(frozen=True)
class Scores:
    """The signals of some rows. One that has no line in the file is not `present`."""

    cells: Cells
    present: Mask
    fields: tuple[str, ...]
    path: str
    # The names of signals in which some value was not a list of spans.
    unreadable: set[str] = field(default_factory=set)

    @classmethod
    def absent(cls, count: int, fields: tuple[str, ...], path: str) -> "Scores":
        cells = np.empty((count, len(fields)), object)
        cells.fill(b"null")
        return cls(cells, np.zeros(count, bool), fields, path)

    def __len__(self) -> int:
        return len(self.present)

    def of(self, chosen: Ints | Mask) -> "Scores":
        return replace(self, cells=self.cells[chosen], present=self.present[chosen])

    def has(self, name: str) -> bool:
        return name in self.fields

    def raw(self, name: str) -> list[Any]:
        values: list[Any] = self.cells[:, self.fields.index(name)].tolist()
        return values

    def spans(self, name: str) -> list[list[Span] | None]:
        values = self.raw(name)
        with suppress(*INVALID):
            if len(found := _decode_spans(b"[%b]" % b",".join(values))) == len(values):
                return found
        return [self._unusual_spans(name, value) for value in values]

    def _unusual_spans(self, name: str, value: Any) -> list[Span] | None:
        try:
            parsed = read_leniently(bytes(value))[0]
            if parsed is not None or bytes(value) == b"null":
                return _decode_spans(msgspec.json.encode([parsed]))[0]
        except INVALID:
            pass
        self.unreadable.add(name)
        return None

    def json_maps(self) -> list[Any]:
        """Each row's map of all signals."""
        return self.raw(WHOLE)

    def line_spans(self, name: str) -> list[list[tuple[int, int]]]:
        """Where each row's lines start and end in its text."""
        return [[(int(s.start), int(s.end)) for s in spans or ()] for spans in self.spans(name)]

    def of_documents(self, name: str) -> Floats:
        found = self.spans(name)
        return np.array([spans[0].score if spans else None for spans in found], float)

    def of_lines(self, name: str) -> LineScores:
        if flags := _flags(self.raw(name)):
            return flags
        found = self.spans(name)
        filled = [spans or () for spans in found]
        scores = np.array([span.score for spans in filled for span in spans], float)
        present = np.array([spans is not None for spans in found], bool)
        return LineScores(scores, offsets_of(filled), present)


def _flags(values: list[Any]) -> LineScores | None:
    """Reads a signal whose scores are all 0.0 or 1.0 off the ends of its spans, with no parse."""
    data, offsets = b"".join(values), offsets_of(values)
    if len(data) < 4:
        return None
    closers = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("]"))
    endings = np.ndarray(len(data) - 3, "<u4", data, strides=(1,))[np.maximum(closers - 4, 0)]
    ones = endings == _ONE
    is_span = ones | (endings == _ZERO)
    # Any other bracket must be the one that ends a value.
    if not np.array_equal(closers[~is_span], offsets[1:] - 1):
        return None
    starts = closers.searchsorted(offsets) - np.arange(len(offsets))
    return LineScores(ones[is_span].astype(float), starts, np.ones(len(values), bool))


@dataclass(frozen=True)
class ColumnScores:
    """Offers what `Scores` does. `places` picks this batch's rows among those of the columns."""

    columns: Mapping[str, Floats | LineScores]
    places: Ints
    present: Mask
    path: str

    @classmethod
    def from_arrow(
        cls, columns: Mapping[str, pa.Array], present: Mask, path: str
    ) -> "ColumnScores":
        converted = {
            name: _line_scores(column) if pa.types.is_list(column.type) else _floats(column)
            for name, column in columns.items()
        }
        return cls(converted, np.arange(len(present)), present, path)

    def __len__(self) -> int:
        return len(self.places)

    def of(self, chosen: Ints | Mask) -> "ColumnScores":
        return replace(self, places=self.places[chosen], present=self.present[chosen])

    def has(self, name: str) -> bool:
        return name in self.columns

    def of_documents(self, name: str) -> Floats:
        column = self.columns[name]
        assert isinstance(column, np.ndarray)
        return column[self.places]

    def of_lines(self, name: str) -> LineScores:
        column = self.columns[name]
        assert isinstance(column, LineScores)
        starts, counts = column.offsets[self.places], np.diff(column.offsets)[self.places]
        offsets = np.append(0, np.cumsum(counts))
        lines = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
        return LineScores(column.scores[lines], offsets, column.present[self.places])

    def line_spans(self, name: str) -> None:
        """The columns do not say where the lines are, so those are found in the text."""

    def json_maps(self) -> list[Any]:
        raise NotImplementedError("an export offers quality_signals only if it holds that column")


def _floats(column: pa.Array) -> Floats:
    return np.where(arrays.is_valid(column), arrays.as_numpy(column, np.float64), np.nan)


def _line_scores(column: pa.Array) -> LineScores:
    offsets = arrays.as_numpy(column.offsets, np.int32).astype(np.int64)
    return LineScores(_floats(column.values), offsets, arrays.is_valid(column))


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
