"""Stages that turn sorted runs into sorted runs, within a limit on rows in memory."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from rp2_utils.dedupe.sorted_runs import Part, Run, SortedRuns, Table, write_run
from rp2_utils.options.parsed import Options
from rp2_utils.run.records import FileEntry
from rp2_utils.run.stages import Stages
from rp2_utils.run.work_folder import spare_bytes
from rp2_utils.storage.folder import Folder

Item = TypeVar("Item")
# The most that any stage needs for one row.
_ROW_BYTES = 200
# Larger parts would only be slower: they fall out of the processor's cache.
_MOST_ROWS = 4_000_000
# Merging cannot promise less: the rows of a very common key fill several files.
_LOOKUP_DEPTH = 2


def rows_within(options: Options) -> int:
    """How many rows each worker may hold at once."""
    return min(_MOST_ROWS, spare_bytes(options) // _ROW_BYTES)


@dataclass(frozen=True)
class Workspace:
    stages: Stages
    limit: int
    # How many files a task may have to open for one part.
    most_files: int = 64

    def within(self, name: str) -> "Workspace":
        return replace(self, stages=self.stages.within(name))

    def runs_of(self, files: Iterable[FileEntry], width: int) -> SortedRuns:
        return SortedRuns(tuple(Run.of(self.stages.folder, one, width) for one in files), width)

    def step(
        self, name: str, task: Callable[[Item], Iterable[Table]], items: Iterable[Item], width: int
    ) -> SortedRuns:
        """The tables that the task yields, for all items."""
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
        """For runs in which each shard will look up its own keys."""
        return self.merged(f"{name}-lookups", runs, _LOOKUP_DEPTH)

    def _groups(self, runs: SortedRuns) -> Iterator[SortedRuns]:
        """Files to merge together: as many as make one part, or as one part may open."""
        group: list[Run] = []
        rows, depth = 0, 0.0
        for run in runs.files:
            rows, depth = rows + run.rows, depth + run.share_of_keys
            if group and rows * 5 >= 4 * self.limit and depth > self.most_files:
                yield SortedRuns(tuple(group), runs.width)
                group, rows, depth = [], run.rows, run.share_of_keys
            group.append(run)
        yield SortedRuns(tuple(group), runs.width)


def _chunks(limit: int, piece: tuple[SortedRuns, Part]) -> Iterator[Table]:
    return piece[0].chunks(piece[1], limit)


def _write_tables(
    folder: Folder, task: Callable[[Any], Iterable[Table]], item: Any, stem: str
) -> list[FileEntry]:
    tables = (table for table in task(item) if table.shape[1])
    return [write_run(folder, f"{stem}-{n}.u64", table) for n, table in enumerate(tables)]
