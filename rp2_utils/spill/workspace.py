"""Steps that turn piles into piles, in parallel, and resume after a kill."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from rp2_utils.errors import UsageError
from rp2_utils.parallel.executors import Runner
from rp2_utils.parallel.progress import Progress
from rp2_utils.spill.pile import Pile, Table, write_run
from rp2_utils.transfer.fetch import put_bytes
from rp2_utils.transfer.folder import Folder

Item = TypeVar("Item")
# A process with its libraries loaded, and the most that any step needs for one row.
_BASE_BYTES, _ROW_BYTES = 250 * 10**6, 200
_LEAST_BYTES = 300 * 10**6
# Larger parts would only be slower: they fall out of the processor's cache.
_MOST_ROWS = 4_000_000


def rows_within(memory: int, workers: int) -> int:
    """How many rows each worker may hold at once."""
    if memory < _LEAST_BYTES * workers:
        raise UsageError(
            f"memory: {memory / 1e6:.0f} MB is too little for {workers} worker(s), which need "
            f"{_LEAST_BYTES // 10**6} MB each. Raise --memory, or lower --workers."
        )
    return min(_MOST_ROWS, (memory // workers - _BASE_BYTES) // _ROW_BYTES)


@dataclass(frozen=True)
class Workspace:
    """`name` must change whenever the inputs or `limit` do: finished tasks are not redone."""

    folder: Folder
    name: str
    runner: Runner
    limit: int
    most_files: int = 2048

    def within(self, name: str) -> "Workspace":
        return replace(self, name=f"{self.name}/{name}")

    def step(
        self, name: str, task: Callable[[Item], Iterable[Table]], items: Iterable[Item], width: int
    ) -> Pile:
        """The tables that the task yields, for all items."""
        place = f"{self.name}/{name}"
        todo = (pair for pair in enumerate(items) if self.folder.size(f"{place}/{pair[0]}") is None)
        with Progress(name, None, "part", closing_line=False) as progress:
            for _ in self.runner.run(partial(_run, self.folder, place, task), todo):
                progress.advance()
        paths = (path for path in self.folder.walk(place) if path.endswith(".u64"))
        return Pile(tuple(self.folder.root / path for path in paths), width)

    def gather(self, files: Iterable[Path], width: int) -> Pile:
        """Every part reads every file, so many small files are first merged into fewer."""
        files = iter(files)
        first = tuple(islice(files, self.most_files + 1))
        if len(first) <= self.most_files:
            return Pile(first, width)
        return self.step("merge", _merged, self._groups(chain(first, files), width), width)

    def _groups(self, files: Iterable[Path], width: int) -> Iterator[Pile]:
        group: list[Path] = []
        rows = 0
        for file in files:
            size = Pile((file,), width).rows()
            if group and rows + size > self.limit:
                yield Pile(tuple(group), width)
                group, rows = [], 0
            group.append(file)
            rows += size
        yield Pile(tuple(group), width)


def _merged(group: Pile) -> list[Table]:
    return [group.read()]


def _run(
    folder: Folder, place: str, task: Callable[[Any], Iterable[Table]], numbered: tuple[int, Any]
) -> None:
    number, item = numbered
    for count, table in enumerate(task(item)):
        if table.shape[1]:
            write_run(folder, f"{place}/{number}-{count}.u64", table)
    put_bytes(folder, f"{place}/{number}", b"")
