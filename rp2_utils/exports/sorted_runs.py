"""Tables of uint64 on disk, and stages that turn some into others within a limit on memory.

A table is a set of files, called runs. Each is sorted by the upper half of its first column. That
column is always a hash, so cutting its range into equal parts cuts the table into about equal
shares.
"""

import mmap
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rp2_utils.dest.records import entry_of
from rp2_utils.errors import storage_errors
from rp2_utils.options.groups import Running
from rp2_utils.run.memory import spare_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.stored.records import FileEntry
from rp2_utils.work.staging import Stages

# An array of shape (columns, rows).
Table = NDArray[np.uint64]
# A range of the upper 32 bits of the first column.
Part = tuple[int, int]
EVERYTHING: Part = (0, 1 << 32)
_LOWER = np.uint64(0xFFFFFFFF)

Item = TypeVar("Item")
# The most memory that any stage needs for one row.
_ROW_BYTES = 200
# Larger parts would only be slower: they fall out of the processor's cache.
_MOST_ROWS = 4_000_000
# How many files one lookup may have to open. Merging cannot always bring this down to 1, because
# the rows of a very common key fill several files.
_LOOKUP_DEPTH = 2
# With AVX-512, numpy sorts over twice as fast as polars. Without, it can take three times as long.
# numpy's name for those instructions depends on its version.
_NUMPY_SORTS_FASTER = not {"AVX512_SKX", "X86_V4"}.isdisjoint(
    np.show_config("dicts").get("SIMD Extensions", {}).get("found", ())
)


class RunFile(NamedTuple):
    """One sorted file, whose keys lie within the part from `low` to `high`."""

    path: str
    rows: int
    low: int
    high: int

    @classmethod
    def of(cls, folder: Folder, entry: FileEntry, width: int) -> "RunFile":
        path, rows = str(folder.root / entry.path), entry.bytes // (8 * width)
        return cls(path, rows, *(entry.part or EVERYTHING))

    @property
    def share_of_keys(self) -> float:
        return (self.high - self.low) / EVERYTHING[1]


@dataclass(frozen=True)
class SortedRuns:
    """A table of `width` columns, held in runs whose ranges of keys may overlap."""

    files: tuple[RunFile, ...]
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
        """The part's rows, at most `limit` at a time.

        A part can be far larger than expected, if one of its keys is very common.
        """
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


@dataclass(frozen=True)
class Workspace:
    """Runs the stages of a comparison, in which no task holds more than `limit` rows at once."""

    stages: Stages
    limit: int
    # How many files a task may have to open for one part.
    most_files: int = 64

    def within(self, name: str) -> "Workspace":
        return replace(self, stages=self.stages.within(name))

    def runs_of(self, files: Iterable[FileEntry], width: int) -> SortedRuns:
        return SortedRuns(tuple(RunFile.of(self.stages.folder, one, width) for one in files), width)

    def step(
        self, name: str, task: Callable[[Item], Iterable[Table]], items: Iterable[Item], width: int
    ) -> SortedRuns:
        """Run the task on each item, and save every table that it yields as a run of the result."""
        writing = partial(_write_tables, self.stages.folder, task)
        return self.runs_of(self.stages.run(name, writing, items), width)

    def merged(self, name: str, runs: SortedRuns, depth: int | None = None) -> SortedRuns:
        """The same rows, in files so arranged that reading one part opens only a few.

        Without this, each part would open every file, and both grow with the job.
        """
        level = 0
        while runs.depth() > (depth or self.most_files):
            pieces = (
                (group.touching(part), part)
                for group in self._groups(runs)
                for part in group.parts(self.limit)
            )
            task = partial(_chunks, self.limit)
            runs, level = self.step(f"merge-{name}-{level}", task, pieces, runs.width), level + 1
        return runs

    def for_lookups(self, name: str, runs: SortedRuns) -> SortedRuns:
        """The same rows, merged further, so that each shard can look up its own keys cheaply."""
        return self.merged(f"{name}-lookups", runs, _LOOKUP_DEPTH)

    def _groups(self, runs: SortedRuns) -> Iterator[SortedRuns]:
        """The files to merge together.

        A group ends once it has both the rows to fill a part and as many files as a task may open.
        """
        group: list[RunFile] = []
        rows, depth = 0, 0.0
        for run in runs.files:
            rows, depth = rows + run.rows, depth + run.share_of_keys
            if group and rows * 5 >= 4 * self.limit and depth > self.most_files:
                yield SortedRuns(tuple(group), runs.width)
                group, rows, depth = [], run.rows, run.share_of_keys
            group.append(run)
        yield SortedRuns(tuple(group), runs.width)


def rows_within(running: Running) -> int:
    """How many rows each worker may hold at once."""
    return min(_MOST_ROWS, spare_bytes(running) // _ROW_BYTES)


def blocks(rows: int, size: int = 1 << 16) -> Iterator[slice]:
    """Short stretches of a table.

    The temporary arrays of each stay in the processor's cache, and reuse the memory of the last.
    Those of a whole table would be fresh memory, which the system must clear first.
    """
    return (slice(start, min(start + size, rows)) for start in range(0, rows, size))


def sorted_with_places(values: Table, bits: int) -> Table:
    """The values in order, each with its lowest `bits` bits replaced by the place that it had.

    This is several times faster than argsort.
    """
    packed = values & ~np.uint64((1 << bits) - 1)
    for block in blocks(len(values)):
        packed[block] |= np.arange(block.start, block.stop, dtype=np.uint64)
    if _NUMPY_SORTS_FASTER:
        packed.sort()
        return packed
    import polars as pl

    result: Table = pl.Series(packed).sort().to_numpy()
    return result


def write_run(folder: Folder, path: str, table: Table) -> FileEntry:
    """Sort a table, and write it one column after another."""
    packed = sorted_with_places(table[0], 32)
    places = (packed & _LOWER).view(np.int64)
    with folder.scratch() as file:
        # `take` would copy a column that is not contiguous, for each block.
        for column in map(np.ascontiguousarray, table):
            for block in blocks(len(packed)):
                file.write(column.take(places[block]).data)
        folder.put(path, file)
    part = (int(packed[0]) >> 32, (int(packed[-1]) >> 32) + 1) if len(packed) else (0, 0)
    return entry_of(folder, path, part=part)


def _chunks(limit: int, piece: tuple[SortedRuns, Part]) -> Iterator[Table]:
    return piece[0].chunks(piece[1], limit)


def _write_tables(
    folder: Folder, task: Callable[[Any], Iterable[Table]], item: Any, stem: str
) -> list[FileEntry]:
    tables = (table for table in task(item) if table.shape[1])
    return [write_run(folder, f"{stem}-{n}.u64", table) for n, table in enumerate(tables)]
