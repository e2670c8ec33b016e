"""A shard's signals file, as tables of JSON values that are still undecoded."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import IO, Any

import msgspec
import numpy as np
from msgspec import Raw
from numpy.typing import NDArray

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.read.arrays import Ints
from rp2_utils.read.ids import rows_of
from rp2_utils.read.records import check_line_count, decode_lines
from rp2_utils.read.scan import scan_signals
from rp2_utils.transfer.damage import Damage
from rp2_utils.transfer.inflate import line_blocks

# A row for each line and a column for each field; a cell is JSON, as bytes or Raw.
Cells = NDArray[np.object_]
# Beside the names of signals, a field may be the whole map, or the document's domain.
WHOLE, DOMAIN = "quality_signals", "source_domain"
NULL = Raw(b"null")
_BRACE = ord("{")


class _Metadata(msgspec.Struct, gc=False):
    source_domain: Raw = NULL


@cache
def _picked(names: tuple[str, ...]) -> Any:
    return msgspec.defstruct("Picked", [(name, Raw, NULL) for name in names], gc=False)


@cache
def _decoder(kind: Any) -> Callable[[Any], Any]:
    return msgspec.json.Decoder(kind).decode


@cache
def _line(signals: Any, domain: bool) -> Any:
    metadata = [("metadata", _Metadata, msgspec.field(default_factory=_Metadata))] * domain
    return msgspec.defstruct("Line", [("id", str), (WHOLE, signals), *metadata], gc=False)


def cells_of(columns: Sequence[Sequence[Any]], count: int) -> Cells:
    cells = np.empty((count, len(columns)), object)
    for place, column in enumerate(columns):
        cells[:, place] = np.fromiter(column, object, count)
    return cells


def pick(maps: Sequence[Any], names: tuple[str, ...]) -> list[list[Raw]]:
    """For each name, its value in each of the JSON maps."""
    records = list(map(_decoder(_picked(names)), maps)) if names else []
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
        names, whole = self._names, WHOLE in self.fields
        scanned = scan_signals(block, names) if names and DOMAIN not in self.fields else None
        if scanned and not whole:
            return scanned[0], dict(zip(names, scanned[1], strict=True))

        # What is passed on whole must be known to be valid JSON.
        kind = _line(Raw if whole else _picked(names), DOMAIN in self.fields)
        decoded = decode_lines(_decoder(kind), block)
        lines = [line for line in decoded if line is not None]
        if whole:
            lines = [line for line in lines if memoryview(line.quality_signals)[0] == _BRACE]
        self.bad_lines += len(decoded) - len(lines)
        ids, maps = [line.id for line in lines], [line.quality_signals for line in lines]
        values: Sequence[Sequence[Any]]
        if not whole:
            values = [list(map(attrgetter(name), maps)) for name in names]
        else:
            values = scanned[1] if scanned and scanned[0] == ids else pick(maps, names)
        columns: dict[str, Sequence[Any]] = {WHOLE: maps, **dict(zip(names, values, strict=True))}
        if DOMAIN in self.fields:
            columns[DOMAIN] = [line.metadata.source_domain for line in lines]
        return ids, columns
