"""Tables of uint64 on disk, as files that are each sorted by their first column's upper half.

That column is always a hash, so any even slice of its range is an even share of the table.
"""

import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from rp2_utils.errors import storage_errors
from rp2_utils.transfer.folder import Folder

# Shaped (columns, rows).
Table = NDArray[np.uint64]
# A range of the upper 32 bits of the first column.
Part = tuple[int, int]
EVERYTHING: Part = (0, 1 << 32)
_LOWER = np.uint64(0xFFFFFFFF)


def write_run(folder: Folder, path: str, table: Table) -> None:
    # Sorting positions packed under the keys' upper halves is several times faster than argsort.
    packed = np.sort(table[0] & ~_LOWER | np.arange(table.shape[1], dtype=np.uint64))
    order = (packed & _LOWER).view(np.int64)
    with folder.scratch() as file:
        for column in table:
            file.write(column.take(order).data)
        folder.put(path, file)


@dataclass(frozen=True)
class Pile:
    files: tuple[Path, ...]
    width: int

    def rows(self) -> int:
        with storage_errors("the work folder"):
            return sum(map(os.path.getsize, self.files)) // (8 * self.width)

    def parts(self, limit: int) -> list[Part]:
        """Parts that are each expected to have somewhat under `limit` rows."""
        count = self.rows() * 5 // (4 * limit) + 1
        return [((n << 32) // count, (n + 1 << 32) // count) for n in range(count)]

    def _slices(self, part: Part) -> Iterator[Table]:
        low, high = np.uint64(part[0] << 32), np.uint64((part[1] << 32) - 1)
        for path in self.files:
            with storage_errors(path), path.open("rb") as file:
                if not os.fstat(file.fileno()).st_size:
                    continue
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            run = np.frombuffer(mapped, np.uint64).reshape(self.width, -1)
            yield run[:, run[0].searchsorted(low) : run[0].searchsorted(high, "right")]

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
