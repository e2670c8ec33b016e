"""A shard's signals file, as tables of JSON values that are still undecoded.

Every job comes to the same verdict on a line, whichever signals it needs:

- A line with an `id` and a `quality_signals` map holds signals. Any other is skipped and counted,
  and too many of those make the file damaged.
- A known signal that is neither a list nor null makes the file damaged.
- A list that cannot be read as spans is null, as is a number that is not finite.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from operator import attrgetter
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.read import arrays, compiled
from rp2_utils.read.arrays import Ints
from rp2_utils.read.documents import rows_of
from rp2_utils.read.json_lines import (
    INVALID,
    AnyList,
    JsonValues,
    check_bad_lines,
    check_line_count,
    decode_line,
    decode_lines,
    lines_of,
    read_leniently,
)
from rp2_utils.storage.damage import Damage, line_blocks

# Beside the names of signals, a field may be the whole map of them, or a string of the metadata.
WHOLE, METADATA_FIELDS = "quality_signals", ("url", "source_domain")
_NULL = Raw(b"null")
_MAP_START = b'"quality_signals":{'
_MEMBER = re.compile(rb'"([^"\\]*)":(\[[^"]*\])(?:,|\Z)')


class _Line(msgspec.Struct, gc=False):
    id: str
    quality_signals: Raw
    metadata: Raw = _NULL


_LINE_DECODER = msgspec.json.Decoder(_Line)
_METADATA_DECODER, _TEXT_DECODER = msgspec.json.Decoder(dict[str, Raw]), msgspec.json.Decoder(str)


class SignalLines:
    """Iterates over blocks of (rows, values) in the file's order, and checks it as it goes."""

    def __init__(self, file: IO[bytes], shard: Shard, fields: tuple[str, ...]) -> None:
        self.file, self.shard, self.fields = file, shard, fields
        self.path = shard.path(SIGNALS)
        self.bad_lines, self.last_row = 0, -1
        # The signals in which some value was read as null, because it is not a list of spans.
        self.unreadable: set[str] = set()
        self._names = tuple(name for name in fields if name not in (WHOLE, *METADATA_FIELDS))

    def __iter__(self) -> Iterator[tuple[Ints, JsonValues]]:
        seen, count = [], 0
        for block in line_blocks(self.file, self.path):
            scanned = compiled.scan_signals(block, self.fields, self.shard.id_prefix)
            rows, values = scanned or self._read_plainly(block)
            check_line_count((count := count + len(rows)) + self.bad_lines, self.path)
            if len(rows):
                seen.append(rows)
                yield rows, values
        if not seen:
            raise Damage("not one line holds quality signals", self.path)
        check_bad_lines(self.bad_lines, count + self.bad_lines, "signals", self.path)
        rows = np.sort(np.concatenate(seen))
        if len(repeated := rows[1:][rows[1:] == rows[:-1]]):
            raise Damage(f"has two lines for row {repeated[0]}", self.path)
        self.last_row = int(rows[-1])

    def _read_plainly(self, block: bytes) -> tuple[Ints, JsonValues]:
        lines: Sequence[Any] | None = None
        if WHOLE not in self.fields:
            lines = decode_lines(_line_decoder(self._names), block)
        columns = (
            None
            if lines is None
            else _lists_in([one.quality_signals for one in lines], self._names)
        )
        if lines is None or columns is None:
            lines, columns = self._line_by_line(block)
        if WHOLE in self.fields:
            columns[WHOLE] = [line.quality_signals for line in lines]
        for name in set(METADATA_FIELDS).intersection(self.fields):
            columns[name] = [_string_in(bytes(line.metadata), name) for line in lines]
        rows = rows_of([line.id for line in lines], self.shard, self.path)
        return rows, JsonValues.of({name: columns[name] for name in self.fields}, len(lines))

    def _line_by_line(self, block: bytes) -> tuple[list[_Line], dict[str, list[Any]]]:
        """The lines that hold signals, and the JSON of each named signal in each."""
        lines: list[_Line] = []
        # By line and signal: the lists that are not JSON, as they are written.
        broken: dict[int, Mapping[str, bytes]] = {}
        for data in lines_of(block):
            line = decode_line(_LINE_DECODER, data) if b"{" in data else None
            if line is None and b"{" in data:
                line, broken[len(lines)] = _unusual_line(data)
            if line and memoryview(line.quality_signals)[0] == ord("{"):
                lines.append(line)
            else:
                self.bad_lines += 1
                broken.pop(len(lines), None)
        columns = picked([line.quality_signals for line in lines], self._names, self.path)
        for place, lists in broken.items():
            if WHOLE in self.fields:
                self.unreadable.update(lists)
            for name in lists.keys() & columns.keys():
                columns[name][place] = lists[name]
        return lines, columns


def picked(maps: Sequence[Any], names: tuple[str, ...], path: str) -> dict[str, list[Any]]:
    """The JSON of each named signal in each of the maps. All known signals are checked."""
    with suppress(*INVALID):
        records = list(map(msgspec.json.Decoder(_signals_type(names)).decode, maps))
        if (columns := _lists_in(records, names)) is not None:
            return columns
    records = [msgspec.json.decode(one, type=_signals_type(ALL_SIGNALS)) for one in maps]
    for name in ALL_SIGNALS:
        if _lists_in(records, [name]) is None:
            raise Damage(f"{name} is not a list of [start, end, score]", path)
    # The decoder had refused a signal which its map has twice. Only the second counts.
    return _lists_in(records, names) or {}


def _lists_in(records: Sequence[Any], names: Sequence[str]) -> dict[str, list[Any]] | None:
    """None if one of these signals is neither a list nor null."""
    columns = {name: list(map(attrgetter(name), records)) for name in names}
    first_bytes = {memoryview(value)[0] for column in columns.values() for value in column}
    return columns if first_bytes <= set(b"[n") else None


@cache
def _signals_type(names: tuple[str, ...]) -> Any:
    """It keeps the JSON of the named signals, and only checks that the others are lists or null."""
    fields: list[Any] = [
        (name, Raw, _NULL) if name in names else (name, AnyList | None, None)
        for name in ALL_SIGNALS
    ]
    return msgspec.defstruct("Signals", fields, gc=False)


@cache
def _line_decoder(names: tuple[str, ...]) -> "msgspec.json.Decoder[Any]":
    """Like that of `_Line`, but it reads the map in the same pass."""
    fields: list[Any] = [("id", str), (WHOLE, _signals_type(names)), ("metadata", Raw, _NULL)]
    return msgspec.json.Decoder(msgspec.defstruct("Line", fields, gc=False))


def _unusual_line(data: bytes) -> tuple[_Line | None, dict[str, bytes]]:
    """A line with NaN, a lone surrogate, or lists that are not JSON. Those are returned too."""
    record, broken = read_leniently(data)[0], {}
    head, found, rest = data.removesuffix(b"\n").rpartition(_MAP_START)
    members = rest.removesuffix(b"}}")
    if record is None and found and rest.endswith(b"]}}") and not _MEMBER.sub(b"", members):
        others = read_leniently(head + b'"":null}')[0]
        if isinstance(others, dict) and WHOLE not in others:
            lists = {name.decode(errors="replace"): one for name, one in _MEMBER.findall(members)}
            signals = {name: read_leniently(value)[0] for name, value in lists.items()}
            broken = {name: value for name, value in lists.items() if signals[name] is None}
            record = others | {WHOLE: signals}
    return decode_line(_LINE_DECODER, msgspec.json.encode(record)), broken


def _string_in(metadata: bytes, name: str) -> bytes:
    """The JSON of a field of the metadata. It is null unless that is a string."""
    fields = decode_line(_METADATA_DECODER, metadata) or {}
    return msgspec.json.encode(decode_line(_TEXT_DECODER, bytes(fields.get(name, _NULL))))


def strings_in(values: JsonValues, name: str) -> pa.Array:
    """The column of one of METADATA_FIELDS."""
    if not compiled.is_in_use():
        return arrays.strings(list(map(msgspec.json.decode, values.raw(name))))
    return arrays.utf8(*compiled.texts(values.block, values.spans_of(name)), values.is_there(name))
