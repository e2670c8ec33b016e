"""The one job loop: skip what is done, run the rest, record it, and show progress."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from rp2_utils.options.parsed import Options
from rp2_utils.run.progress import Progress
from rp2_utils.storage.read_ahead import Prefetcher, prefetched

Item = TypeVar("Item")
Result = TypeVar("Result")


class Pool(Protocol):
    """Where tasks run. A task is sent once to each worker, and results come as they finish."""

    def run(
        self, task: Callable[[Any], Any], items: Iterable[Any], prefetcher: Prefetcher | None
    ) -> Iterator[tuple[Any, Any]]: ...

    def close(self) -> None: ...


class ThisThread:
    def run(
        self, task: Callable[[Any], Any], items: Iterable[Any], prefetcher: Prefetcher | None
    ) -> Iterator[tuple[Any, Any]]:
        try:
            for item in prefetched(items, prefetcher):
                yield item, task(item)
        finally:
            if prefetcher:
                prefetcher.close()

    def close(self) -> None:
        """There is nothing to end."""


@dataclass(frozen=True)
class JobLoop:
    pool: Pool
    shows_progress: bool = False

    def progress(self, title: str, total: int | None, unit: str = "shard") -> Progress:
        return Progress(title, total, unit, self.shows_progress)

    def run(
        self,
        task: Callable[[Item], Result],
        items: Iterable[Item],
        record: Callable[[Item, Result], object],
        progress: Progress | None = None,
        is_done: Callable[[Item], bool] = lambda _: False,
        prefetcher: Prefetcher | None = None,
    ) -> None:
        """Run `task` in the pool on each item that is not done. `record` runs in this thread."""

        def advance() -> None:
            if progress:
                progress.advance()

        def left_to_do() -> Iterator[Item]:
            for item in items:
                if is_done(item):
                    advance()
                else:
                    yield item

        results: Any = self.pool.run(task, left_to_do(), prefetcher)
        try:
            for item, result in results:
                record(item, result)
                advance()
        finally:
            results.close()


@contextmanager
def job_loop(options: Options) -> Iterator[JobLoop]:
    """A loop on the Dask cluster, the processes or the one thread that the options ask for."""
    pool: Pool = ThisThread()
    if options.scheduler:
        from rp2_utils.run.dask import DaskPool

        pool = DaskPool(options.scheduler)
    elif options.workers and options.workers > 1:
        from rp2_utils.run.processes import ProcessPool

        pool = ProcessPool(options.workers)
    try:
        yield JobLoop(pool, options.progress)
    finally:
        pool.close()
