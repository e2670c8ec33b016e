"""A shard's signals file, as tables of JSON values that are still undecoded.

Every job comes to the same verdict on a line, whichever signals it needs:

- A line with an `id` and a `quality_signals` map holds signals. Any other is skipped and counted.
- A known signal that is neither a list nor null makes the file damaged.
- A list that cannot be read as spans is null, as is a number that is not finite.
"""

import re
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.read.arrays import Ints
from rp2_utils.read.documents import rows_of
from rp2_utils.read.json_lines import (
    LIST_OR_NULL,
    check_line_count,
    decode_lines,
    lines_of,
    read_leniently,
)
from rp2_utils.read.shortcuts import MAP_KEY, scan_signals
from rp2_utils.storage.damage import Damage, line_blocks

# A row for each line and a column for each field; a cell is JSON, as bytes or Raw.
Cells = NDArray[np.object_]
# Beside the names of signals, a field may be the whole map, or the document's domain.
WHOLE, DOMAIN = "quality_signals", "source_domain"
NULL = Raw(b"null")
_BRACE = ord("{")
_MEMBER = re.compile(rb'"([^"]*)":(\[[^"]*\])(?:,|\Z)')


class _Line(msgspec.Struct, gc=False):
    id: str
    quality_signals: Raw
    metadata: Raw = NULL


_LINE_DECODER = msgspec.json.Decoder(_Line)
_decode_known = msgspec.json.Decoder(
    msgspec.defstruct("Known", [(name, Raw, NULL) for name in ALL_SIGNALS], gc=False)
).decode


def cells_of(columns: Sequence[Sequence[Any]], count: int) -> Cells:
    cells = np.empty((count, len(columns)), object)
    for place, column in enumerate(columns):
        cells[:, place] = np.fromiter(column, object, count)
    return cells


def pick(maps: Sequence[Any], names: Sequence[str]) -> list[list[Raw]]:
    """For each name, its value in each of the JSON maps."""
    records = list(map(_decode_known, maps)) if names else []
    return [list(map(attrgetter(name), records)) for name in names]


class SignalLines:
    """Iterates over blocks of (rows, cells) in the file's order, and checks it as it goes."""

    def __init__(self, file: IO[bytes], shard: Shard, fields: tuple[str, ...]) -> None:
        self.file, self.shard, self.fields = file, shard, fields
        self.path = shard.path(SIGNALS)
        self.bad_lines, self.last_row = 0, -1
        self._names = tuple(name for name in fields if name not in (WHOLE, DOMAIN))

    def __iter__(self) -> Iterator[tuple[Ints, Cells]]:
        seen, count = [], 0
        for block in line_blocks(self.file, self.path):
            ids, columns = self._parse(block)
            check_line_count((count := count + len(ids)) + self.bad_lines, self.path)
            if ids:
                seen.append(rows_of(ids, self.shard, self.path))
                yield seen[-1], cells_of([columns[name] for name in self.fields], len(ids))
        if not seen:
            raise Damage("not one line holds quality signals", self.path)
        rows = np.sort(np.concatenate(seen))
        if len(repeated := rows[1:][rows[1:] == rows[:-1]]):
            raise Damage(f"has two lines for row {repeated[0]}", self.path)
        self.last_row = int(rows[-1])

    def _parse(self, block: bytes) -> tuple[list[str], dict[str, Sequence[Any]]]:
        columns: dict[str, Sequence[Any]] = {}
        lines: Sequence[Any]
        if scanned := scan_signals(block, self._names):
            lines = scanned[0]
            columns.update(zip(self._names, scanned[1], strict=True))
        # A map that is passed on whole must be known to be valid JSON, which the scan cannot say.
        if not scanned or WHOLE in self.fields:
            lines = self._parse_in_full(block)
            columns[WHOLE] = [line.quality_signals for line in lines]
        if not scanned:
            columns.update(zip(ALL_SIGNALS, pick(columns[WHOLE], ALL_SIGNALS), strict=True))
            self._check_lists(columns)
        if DOMAIN in self.fields:
            columns[DOMAIN] = [_domain_in(line.metadata) for line in lines]
        return [line.id for line in lines], columns

    def _parse_in_full(self, block: bytes) -> list[_Line]:
        decoded = decode_lines(_LINE_DECODER, block)
        if not all(decoded):
            pairs = zip(decoded, lines_of(block), strict=True)
            decoded = [line or _unusual_line(data) for line, data in pairs]
        lines = [one for one in decoded if one and _is_map(one.quality_signals)]
        self.bad_lines += len(decoded) - len(lines)
        return lines

    def _check_lists(self, columns: dict[str, Sequence[Any]]) -> None:
        for name in ALL_SIGNALS:
            if not {memoryview(value)[0] for value in columns[name]} <= LIST_OR_NULL:
                raise Damage(f"{name} is not a list of [start, end, score]", self.path)


def _unusual_line(data: bytes) -> _Line | None:
    """A line with NaN, a lone surrogate, or a signal's list that is not JSON."""
    if b"{" not in data:
        return None
    record = read_leniently(data)[0]
    head, found, rest = data.partition(MAP_KEY + b"{")
    if record is None and found and rest.endswith(b"]}}\n") and MAP_KEY not in rest:
        record = read_leniently(head + MAP_KEY + b"null}")[0]
        if isinstance(record, dict):
            record[WHOLE] = {
                name.decode(errors="replace"): read_leniently(value)[0]
                for name, value in _MEMBER.findall(rest.removesuffix(b"}}\n"))
            }
    return decode_lines(_LINE_DECODER, msgspec.json.encode(record))[0]


def _domain_in(metadata: Raw) -> bytes:
    fields = msgspec.json.decode(metadata, type=dict[str, Raw]) if _is_map(metadata) else {}
    return bytes(fields.get(DOMAIN, NULL))


def _is_map(value: Raw) -> bool:
    return memoryview(value)[0] == _BRACE
