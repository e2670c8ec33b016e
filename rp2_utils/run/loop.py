"""The one job loop: skip what is done, run the rest, record it, and show progress."""

import logging
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Protocol, TypeVar, runtime_checkable

from tqdm import tqdm

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import Rp2Error, missing_extra
from rp2_utils.options.groups import Running
from rp2_utils.read.rows import Outcome
from rp2_utils.storage.read_ahead import Prefetcher, in_thread, prefetched
from rp2_utils.storage.source import Source
from rp2_utils.timing import (
    IDLE,
    OTHER,
    READING,
    Part,
    TimedTask,
    Times,
    add_to_job,
    charged,
    seconds_of,
    spent,
)

# Seconds between progress lines, when stderr is not a terminal.
LOG_EVERY = 60.0
# A line's rate is taken over this many lines, so work that was reused at the start drops out of it.
_LINES_FOR_RATE = 10

Item = TypeVar("Item")
Result = TypeVar("Result")
log = logging.getLogger("rp2_utils")


class Pool(Protocol):
    """Where tasks run. A task is sent once to each worker, and results come as they finish."""

    def run(
        self, task: Callable[[Any], Any], items: Iterable[Any], prefetcher: Prefetcher | None
    ) -> Iterator[tuple[Any, Any]]: ...

    def close(self) -> None: ...


@runtime_checkable
class ClusterPool(Pool, Protocol):
    """A Pool whose workers may be on other machines."""

    def check_workers_see(
        self, source: Source | None, written: dict[str, Source | None]
    ) -> None: ...


def _tag_of(item: object) -> str | None:
    return item.tag if isinstance(item, Shard) else None


@dataclass(frozen=True)
class JobLoop:
    pool: Pool
    shows_progress: bool = False

    def check_workers_see(
        self, source: Source | None = None, dest: Source | None = None, work: Source | None = None
    ) -> None:
        """Refuse a worker, now or when it joins, for which these paths lead to other folders."""
        if isinstance(self.pool, ClusterPool):
            self.pool.check_workers_see(source, {"DEST": dest, "the work folder": work})

    def progress(self, title: str, total: int | None, unit: str = "shard") -> "Progress":
        return Progress(title, total, unit, self.shows_progress)

    def run(
        self,
        task: Callable[[Item], Result],
        items: Iterable[Item],
        record: Callable[[Item, Result], object],
        progress: "Progress | None" = None,
        is_done: Callable[[Item], bool] = lambda _: False,
        prefetcher: Prefetcher | None = None,
        part: Part = READING,
        name_of: Callable[[Item], str | None] = _tag_of,
    ) -> None:
        """Run `task` in the pool on each item that is not done. `record` runs in this thread.

        The task's time is charged to `part`, unless it says otherwise. An item with a name is
        logged as it finishes.
        """

        def advance() -> None:
            if progress:
                progress.advance()

        def left_to_do() -> Iterator[Item]:
            for item in charged(OTHER, items):
                with spent(OTHER):
                    was_done = is_done(item)
                if was_done:
                    advance()
                else:
                    yield item

        # Sending a task takes the hold on its bucket, and a run with nothing to do writes nothing.
        left = left_to_do()
        if not (first := list(islice(left, 1))):
            return
        results: Any = self.pool.run(TimedTask(task, part), chain(first, left), prefetcher)
        total, started = defaultdict[Part, float](float), time.monotonic()
        try:
            for item, (result, times) in charged(IDLE, results):
                for one, seconds in times.items():
                    total[one] += seconds
                if log.isEnabledFor(logging.INFO) and (name := name_of(item)):
                    _log_item(f"{progress.title if progress else 'read'} {name}", result, times)
                record(item, result)
                advance()
        finally:
            results.close()
            # A ThreadPool is one worker, whose threads mostly wait side by side.
            elapsed, summed = time.monotonic() - started, sum(total.values())
            overlaps = isinstance(self.pool, ThreadPool) and summed > elapsed
            add_to_job(total, elapsed / summed if overlaps else 1.0)


def _log_item(name: str, result: object, times: Times) -> None:
    what = ""
    if isinstance(result, Rp2Error):
        what = "failed, "
    elif isinstance(result, Outcome):
        rows = f"kept {result.tally.rows_kept:,} of {result.tally.rows_read:,} rows, "
        what = "skipped, " if result.error else rows
    with tqdm.external_write_mode(sys.stderr, nolock=True):  # a bar makes way for the line
        log.info("%s: %s%s", name, what, str(seconds_of(times, sum(times.values()))))


@contextmanager
def job_loop(running: Running) -> Iterator[JobLoop]:
    """A loop on the Dask cluster, the processes or the one thread that the options ask for."""
    pool: Pool = ThisThread()
    if running.scheduler:
        try:
            from rp2_utils.run.dask import DaskPool
        except ImportError as error:
            raise missing_extra("scheduler", "dask", error) from None
        pool = DaskPool(running.scheduler, running.memory)
    elif running.workers and running.workers > 1:
        from rp2_utils.run.processes import ProcessPool

        pool = ProcessPool(running.workers)
    try:
        yield JobLoop(pool, running.progress)
    finally:
        pool.close()


class ThisThread:
    """A Pool that runs each task in the calling thread."""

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
class ThreadPool:
    """A Pool with a thread for the current item, and one for each item that is fetched ahead."""

    while_waiting: Callable[[], None]

    def run(
        self, task: Callable[[Any], Any], items: Iterable[Any], prefetcher: Prefetcher | None
    ) -> Iterator[tuple[Any, Any]]:
        assert prefetcher

        def submit(item: Any) -> Future[Any]:
            prefetcher.prefetch(item)
            return in_thread(task, item)

        try:
            yield from as_they_finish(submit, items, 1 + prefetcher.lookahead, self.while_waiting)
        finally:
            prefetcher.close()

    def close(self) -> None:
        """Nothing to do: the threads are daemons, and end once their transfers are cancelled."""


def as_they_finish(
    submit: Callable[[Any], Future[Any]],
    items: Iterable[Any],
    window: int,
    while_waiting: Callable[[], None],
) -> Iterator[tuple[Any, Any]]:
    """Submit the items, at most `window` at a time, and yield each with its result as it ends."""
    pending: dict[Future[Any], Any] = {}

    def finished() -> Iterator[tuple[Any, Any]]:
        while not (done := wait(pending, 0.5, FIRST_COMPLETED).done):
            while_waiting()
        # Failures last, so that finished work is recorded first.
        for future in sorted(done, key=lambda one: bool(one.exception())):
            yield pending.pop(future), future.result()

    for item in items:
        pending[submit(item)] = item
        if len(pending) >= window:
            yield from finished()
    while pending:
        yield from finished()


class Progress:
    """A progress bar on a terminal, and otherwise a line on stderr every `every` seconds."""

    def __init__(
        self, title: str, total: int | None, unit: str, is_shown: bool, every: float = LOG_EVERY
    ) -> None:
        self.title, self.total, self.unit, self.is_shown = title, total, unit, is_shown
        self.done, self.note, self.leaves_a_line = 0, "", True
        self.started, self._every, self._ended = time.monotonic(), every, threading.Event()
        self.bar = None
        if is_shown and sys.stderr.isatty():
            scaled = unit == "token"
            self.bar = tqdm(desc=title, total=total, unit=unit, unit_scale=scaled, miniters=0)

    @property
    def elapsed(self) -> float:
        return max(time.monotonic() - self.started, 1e-6)

    def advance(self, count: int = 1) -> None:
        self.done += count
        if self.bar is not None:
            self.bar.set_postfix_str(self.note, refresh=False)
            self.bar.update(count)

    def _print_until_ended(self) -> None:
        """Runs in a thread, so that lines come even while nothing finishes."""
        earlier: deque[tuple[float, int]] = deque(maxlen=_LINES_FOR_RATE)
        while not self._ended.wait(self._every):
            (then, done_then), now = earlier[0] if earlier else (0.0, 0), self.elapsed
            self._print((self.done - done_then) / (now - then))
            earlier.append((now, self.done))

    def _print(self, rate: float | None = None) -> None:
        line = tqdm.format_meter(
            self.done,
            self.total or 0,
            self.elapsed,
            ncols=0,
            prefix=self.title,
            unit=self.unit,
            unit_scale=self.unit == "token",
            rate=rate,
            postfix=self.note,
        )
        print(f"{line}\n", end="", file=sys.stderr, flush=True)  # one write, as warnings may come

    def __enter__(self) -> "Progress":
        if self.is_shown and self.bar is None:
            in_thread(self._print_until_ended)
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        if self.bar is not None:
            self.bar.leave = self.leaves_a_line
            self.bar.close()
        elif self.is_shown and self.leaves_a_line:
            self._print()
