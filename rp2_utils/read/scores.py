"""Signals as columns of numbers. Only the named ones are decoded; NaN stands for null."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import msgspec
import numpy as np

from rp2_utils.read.arrays import Floats, Ints, Mask, offsets_of
from rp2_utils.read.records import INVALID, read_leniently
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
