"""Tables of uint64 on disk, as files that are each sorted by their first column's upper half.

That column is always a hash, so any even slice of its range is an even share of the table.
"""

import mmap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rp2_utils.errors import storage_errors
from rp2_utils.run.records import FileEntry
from rp2_utils.storage.folder import Folder

# Shaped (columns, rows).
Table = NDArray[np.uint64]
# A range of the upper 32 bits of the first column.
Part = tuple[int, int]
EVERYTHING: Part = (0, 1 << 32)
_LOWER = np.uint64(0xFFFFFFFF)


def write_run(folder: Folder, path: str, table: Table) -> FileEntry:
    # Sorting positions packed under the keys' upper halves is several times faster than argsort.
    packed = np.sort(table[0] & ~_LOWER | np.arange(table.shape[1], dtype=np.uint64))
    order = (packed & _LOWER).view(np.int64)
    with folder.scratch() as file:
        for column in table:
            file.write(column.take(order).data)
        folder.put(path, file)
    part = (int(packed[0]) >> 32, (int(packed[-1]) >> 32) + 1) if len(packed) else (0, 0)
    return FileEntry.of(folder, path, part=part)


class Run(NamedTuple):
    """One sorted file, whose keys lie within the part from `low` to `high`."""

    path: str
    rows: int
    low: int
    high: int

    @classmethod
    def of(cls, folder: Folder, entry: FileEntry, width: int) -> "Run":
        path, rows = str(folder.root / entry.path), entry.bytes // (8 * width)
        return cls(path, rows, *(entry.part or EVERYTHING))

    @property
    def share_of_keys(self) -> float:
        return (self.high - self.low) / EVERYTHING[1]


@dataclass(frozen=True)
class SortedRuns:
    files: tuple[Run, ...]
    width: int

    def rows(self) -> int:
        return sum(run.rows for run in self.files)

    def depth(self) -> float:
        """How many files must be opened, on average, to look one key up."""
        return sum(run.share_of_keys for run in self.files)

    def parts(self, limit: int) -> list[Part]:
        """Parts that are each expected to have somewhat under `limit` rows."""
        count = self.rows() * 5 // (4 * limit) + 1
        return [((n << 32) // count, (n + 1 << 32) // count) for n in range(count)]

    @cached_property
    def _ranges(self) -> NDArray[np.int64]:
        return np.array([(run.low, run.high) for run in self.files], np.int64).reshape(-1, 2).T

    def touching(self, part: Part) -> "SortedRuns":
        """The files that can have keys in this part."""
        lows, highs = self._ranges
        found = np.flatnonzero((lows < part[1]) & (highs > part[0])).tolist()
        return SortedRuns(tuple(self.files[n] for n in found if self.files[n].rows), self.width)

    def _slices(self, part: Part) -> Iterator[Table]:
        low, high = np.uint64(part[0] << 32), np.uint64((part[1] << 32) - 1)
        for run in self.touching(part).files:
            with storage_errors(run.path), open(run.path, "rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            table = np.frombuffer(mapped, np.uint64).reshape(self.width, -1)
            yield table[:, table[0].searchsorted(low) : table[0].searchsorted(high, "right")]

    def chunks(self, part: Part, limit: int) -> Iterator[Table]:
        """The part's rows, at most `limit` at a time. One key may be far commoner than others."""
        chunk, filled = np.empty((self.width, limit), np.uint64), 0
        for rows in self._slices(part):
            while count := min(rows.shape[1], limit - filled):
                chunk[:, filled : filled + count] = rows[:, :count]
                rows, filled = rows[:, count:], filled + count
                if filled == limit:
                    yield chunk
                    chunk, filled = np.empty_like(chunk), 0
        if filled:
            yield chunk[:, :filled]

    def read(self, part: Part = EVERYTHING) -> Table:
        slices = (rows.copy() for rows in self._slices(part))
        return np.concatenate([np.empty((self.width, 0), np.uint64), *slices], axis=1)
