"""Signals as columns of numbers. Only the named ones are decoded; NaN stands for null."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from rp2_utils.read.arrays import Floats, Ints, Mask, offsets_of
from rp2_utils.read.records import INVALID
from rp2_utils.read.signals import NULL, picked_type
from rp2_utils.transfer.damage import Damage


class Span(msgspec.Struct, array_like=True, gc=False):
    start: float
    end: float
    score: float | None


_decode_spans = msgspec.json.Decoder(list[list[Span] | None]).decode


@cache
def _picker(names: tuple[str, ...]) -> Callable[[Raw], Any]:
    return msgspec.json.Decoder(picked_type(names)).decode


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


class Scores:
    """The signals of some rows. An item is None, the raw map, or the picked signals."""

    def __init__(self, items: list[Any], names: tuple[str, ...], path: str) -> None:
        self.names, self.path = names, path
        self.items = [_picker(names)(item) if type(item) is Raw else item for item in items]

    def __len__(self) -> int:
        return len(self.items)

    def of(self, positions: Ints) -> "Scores":
        return Scores([self.items[n] for n in positions.tolist()], self.names, self.path)

    def _json(self, name: str) -> bytes:
        get = attrgetter(name)
        return b"[%b]" % b",".join([NULL if item is None else get(item) for item in self.items])

    def spans(self, name: str) -> list[list[Span] | None]:
        try:
            return _decode_spans(self._json(name))
        except INVALID as error:
            cause = f"{name} is not a list of [start, end, score] ({error})"
            raise Damage(cause, self.path) from None

    def of_documents(self, name: str) -> Floats:
        return np.array([spans[0].score if spans else None for spans in self.spans(name)], float)

    def of_lines(self, name: str) -> LineScores:
        found = self.spans(name)
        filled = [spans or () for spans in found]
        scores = np.array([span.score for spans in filled for span in spans], float)
        return LineScores(
            scores, offsets_of(filled), np.array([s is not None for s in found], bool)
        )
