"""The quality signals of some rows, as columns of numbers. NaN stands for null."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, pairwise
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.signals import LINE_SIGNALS
from rp2_utils.read import arrays, compiled
from rp2_utils.read.arrays import Floats, Ints, Mask, as_floats, offsets_of
from rp2_utils.read.json_lines import INVALID, JsonValues, read_leniently
from rp2_utils.read.signals import WHOLE
from rp2_utils.storage.damage import Damage
from rp2_utils.storage.source import MAX_LINE_BYTES


class _Span(msgspec.Struct, array_like=True, gc=False):
    start: float | None
    end: float | None
    score: float | None


_SPANS = msgspec.json.Decoder(list[_Span] | None)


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
class Scores(ABC):
    """The signals of some rows, from the file `path`. A row that has none is not `present`."""

    present: Mask
    path: str

    @abstractmethod
    def of(self, chosen: Ints | Mask) -> "Scores":
        """The signals of some of the rows."""

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def of_documents(self, name: str) -> Floats: ...

    @abstractmethod
    def of_lines(self, name: str) -> LineScores: ...

    @abstractmethod
    def json_maps(self) -> list[bytes]:
        """Each row's map of all signals, as the producer writes it."""


@dataclass(frozen=True)
class JsonScores(Scores):
    """Signals as the producer's JSON. Only those that are asked for are decoded."""

    values: JsonValues
    # The names of signals in which some value was not a list of spans.
    unreadable: set[str] = field(default_factory=set)

    @classmethod
    def absent(cls, count: int, fields: tuple[str, ...], path: str) -> "JsonScores":
        return cls(np.zeros(count, bool), path, JsonValues.nulls(fields, count))

    def of(self, chosen: Ints | Mask) -> "Scores":
        return replace(self, values=self.values[chosen], present=self.present[chosen])

    def has(self, name: str) -> bool:
        return name in self.values.fields

    def json_maps(self) -> list[bytes]:
        return self.values.raw(WHOLE)

    def of_documents(self, name: str, part: str = "score") -> Floats:
        """That part of each row's first span."""
        lines = self.of_lines(name, part)
        firsts = lines.offsets[:-1]
        return np.where(lines.offsets[1:] > firsts, np.append(lines.scores, 0)[firsts], np.nan)

    def of_lines(self, name: str, part: str = "score") -> LineScores:
        if found := compiled.scores(self.values.block, self.values.spans_of(name)):
            numbers = found[0][:, _Span.__struct_fields__.index(part)].copy()
            return LineScores(numbers, found[1], self.values.is_there(name))
        values = self.values.raw(name)
        try:
            lists = list(map(_SPANS.decode, values))
        except INVALID:
            lists = [self._spans_in(value, name) for value in values]
        filled = [spans or () for spans in lists]
        numbers = np.array(list(map(attrgetter(part), chain.from_iterable(filled))), float)
        present = np.array([spans is not None for spans in lists], bool)
        return LineScores(numbers, offsets_of(filled), present)

    def text_lengths(self) -> Ints:
        """The span of a document's signal covers its whole text."""
        ends = self.of_documents("ccnet_length", "end")
        if (is_impossible := (ends < 0) | (ends > MAX_LINE_BYTES)).any():
            self.unreadable.add("ccnet_length")
        return np.where(is_impossible | np.isnan(ends), 0, ends).astype(np.int64)

    def line_spans(self, name: str) -> list[list[tuple[int, int]]]:
        """Where each row's lines start and end in its text. Raises Damage if one does not say."""
        starts, ends = self.of_lines(name, "start"), self.of_lines(name, "end")
        if np.isnan(starts.scores + ends.scores).any():
            raise Damage(f"a span of {name} has no start or no end", self.path, final=True)
        edges = (map(int, one.scores.tolist()) for one in (starts, ends))
        spans = list(zip(*edges, strict=True))
        return [spans[first:stop] for first, stop in pairwise(starts.offsets.tolist())]

    def _spans_in(self, value: bytes, name: str) -> Any:
        try:
            return _SPANS.decode(value)
        except INVALID:
            parsed = read_leniently(value)[0]  # it may hold NaN, which then becomes null
        with suppress(*INVALID):
            if parsed is not None:
                return _SPANS.decode(msgspec.json.encode(parsed))
        self.unreadable.add(name)
        return None


@dataclass(frozen=True)
class NumberScores(Scores):
    """Signals that are numbers already: those of a typed export, and those that are computed."""

    columns: Mapping[str, Floats | LineScores]
    # Where these rows are in the columns.
    places: Ints
    # Writes `json_maps`. Only computed signals are ever asked for them.
    write_json: Callable[["NumberScores"], list[bytes]] | None = None

    @classmethod
    def of_every_row(
        cls, columns: Mapping[str, Floats | LineScores], count: int, path: str
    ) -> "NumberScores":
        return cls(np.ones(count, bool), path, columns, np.arange(count))

    @classmethod
    def from_arrow(
        cls, columns: Mapping[str, pa.Array], present: Mask, path: str
    ) -> "NumberScores":
        converted = {
            name: _line_scores(column) if pa.types.is_list(column.type) else as_floats(column)
            for name, column in columns.items()
        }
        return cls(present, path, converted, np.arange(len(present)))

    def of(self, chosen: Ints | Mask) -> "NumberScores":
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

    def json_maps(self) -> list[bytes]:
        assert self.write_json
        return self.write_json(self)


def _line_scores(column: pa.Array) -> LineScores:
    offsets = arrays.as_numpy(column.offsets, np.int32).astype(np.int64)
    return LineScores(as_floats(column.values), offsets, arrays.is_valid(column))


@dataclass(frozen=True)
class TextLayout:
    """What the producer's JSON needs beside the scores: the span that each one covers."""

    lengths: Ints
    first_lines: Ints  # of each document, and then the number of all lines
    line_starts: Ints
    line_ends: Ints

    def write_json(self, scores: NumberScores) -> list[bytes]:
        lengths = self.lengths[scores.places].tolist()

        def spans_of(name: str) -> list[Any]:
            if name in LINE_SIGNALS:
                return self._line_spans(scores, name)
            values = scores.of_documents(name).tolist()
            return [((0, length, value),) for length, value in zip(lengths, values, strict=True)]

        rows = zip(*map(spans_of, scores.columns), strict=True)
        maps = (dict(zip(scores.columns, row, strict=True)) for row in rows)
        return list(map(msgspec.json.encode, maps))  # NaN becomes null

    def _line_spans(self, scores: NumberScores, name: str) -> list[Any]:
        found = scores.of_lines(name)
        counts, firsts = np.diff(found.offsets), self.first_lines[scores.places]
        lines = np.arange(len(found.scores)) + np.repeat(firsts - found.offsets[:-1], counts)
        # The one span of an empty text has no line.
        lines[np.repeat(np.diff(self.first_lines)[scores.places] == 0, counts)] = -1
        edges = (np.append(one, 0)[lines].tolist() for one in (self.line_starts, self.line_ends))
        spans = list(zip(*edges, found.scores.tolist(), strict=True))
        return [spans[start:stop] for start, stop in pairwise(found.offsets.tolist())]


def filled_in(stored: Scores, computed: NumberScores) -> NumberScores:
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
    maps = (*present.json_maps(), *computed.json_maps()) if computed.write_json else ()

    def write_json(scores: NumberScores) -> list[bytes]:
        return [maps[place] for place in scores.places.tolist()]

    return NumberScores(np.ones(len(places), bool), stored.path, columns, places, write_json)
