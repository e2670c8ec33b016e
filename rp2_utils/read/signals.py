"""A shard's signals file, joined to its documents by id."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import Raw

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.read.arrays import Ints
from rp2_utils.read.ids import check_within, rows_of
from rp2_utils.read.records import decode_each
from rp2_utils.transfer.damage import Damage
from rp2_utils.transfer.inflate import gzip_lines
from rp2_utils.transfer.scratch import scratch_errors, temporary_file

NULL = Raw(b"null")
_BRACE = ord("{")
_SORTED_BLOCK = 64


class OutOfOrder(Exception):
    """The lines are not in row order, so the shard must be read again with `sort`."""


class _Metadata(msgspec.Struct, gc=False):
    source_domain: str | None = None


@cache
def picked_type(names: tuple[str, ...]) -> Any:
    """A struct of the named signals, each still undecoded."""
    return msgspec.defstruct("Picked", [(name, Raw, NULL) for name in names], gc=False)


@cache
def line_decoder(names: tuple[str, ...] | None, domain: bool = False) -> Callable[[bytes], Any]:
    """With no `names`, `quality_signals` is left as the JSON of the whole map."""
    fields: list[Any] = [
        ("id", str),
        ("quality_signals", Raw if names is None else picked_type(names)),
    ]
    fields += [("metadata", _Metadata, msgspec.field(default_factory=_Metadata))] * domain
    return msgspec.json.Decoder(msgspec.defstruct("Line", fields, gc=False)).decode


class SignalLines:
    """Iterates over blocks of (rows, decoded lines), and checks the file as it goes."""

    def __init__(self, file: IO[bytes], shard: Shard, decode: Callable[[bytes], Any]) -> None:
        self.file, self.shard, self.decode = file, shard, decode
        self.path = shard.path(SIGNALS)
        self.bad_lines, self.last_row = 0, -1

    def _blocks(self) -> Iterator[tuple[Ints, list[Any], list[bytes]]]:
        seen = []
        for lines in gzip_lines(self.file, self.path):
            records: list[Any] = decode_each(self.decode, lines)
            if not all(map(_is_valid, records)):
                good = [n for n, record in enumerate(records) if _is_valid(record)]
                self.bad_lines += len(lines) - len(good)
                records, lines = [records[n] for n in good], [lines[n] for n in good]
            if records:
                seen.append(rows_of([record.id for record in records], self.shard, self.path))
                yield seen[-1], records, lines
        if not seen:
            raise Damage("not one line holds quality signals", self.path)
        rows = np.sort(np.concatenate(seen))
        if len(repeated := rows[1:][rows[1:] == rows[:-1]]):
            raise Damage(f"has two lines for row {repeated[0]}", self.path)
        self.last_row = int(rows[-1])

    def __iter__(self) -> Iterator[tuple[Ints, list[Any]]]:
        return ((rows, records) for rows, records, _ in self._blocks())

    def sorted(self) -> Iterator[tuple[Ints, list[Any]]]:
        """The same in row order, by way of a temporary file."""
        with temporary_file() as spill, scratch_errors():
            places = []
            for rows, _, lines in self._blocks():
                for row, line in zip(rows.tolist(), lines, strict=True):
                    places.append((row, spill.tell(), spill.write(line)))
            places.sort()
            for start in range(0, len(places), _SORTED_BLOCK):
                block, records = places[start : start + _SORTED_BLOCK], []
                for _, offset, length in block:
                    spill.seek(offset)
                    records.append(self.decode(spill.read(length)))
                yield np.array([place[0] for place in block]), records


def _is_valid(record: Any) -> bool:
    if record is None:
        return False
    signals = record.quality_signals
    return type(signals) is not Raw or memoryview(signals)[0] == _BRACE


class SignalJoin:
    """Hands out the signals of rising rows, holding about one block of lines at a time."""

    def __init__(self, lines: SignalLines, sort: bool) -> None:
        self.lines = lines
        self._blocks = lines.sorted() if sort else iter(lines)
        self._held: dict[int, Any] = {}
        self._reached = -1

    def _advance(self) -> list[tuple[int, Any]]:
        for rows, records in self._blocks:
            if (np.diff(rows, prepend=self._reached) <= 0).any():
                raise OutOfOrder
            self._reached = int(rows[-1])
            return list(zip(rows.tolist(), records, strict=True))
        return []

    def take(self, rows: Ints, stop: int) -> list[Any]:
        """Each row's `quality_signals`, or None. All rows before `stop` are then forgotten."""
        while self._reached < stop - 1 and (more := self._advance()):
            self._held.update(more)
        held, self._held = (
            self._held,
            {row: line for row, line in self._held.items() if row >= stop},
        )
        return [line and line.quality_signals for line in map(held.get, rows.tolist())]

    def check_end(self, document_lines: int) -> None:
        while self._advance():
            pass
        check_within(self.lines.last_row, document_lines, self.lines.shard, SIGNALS)
