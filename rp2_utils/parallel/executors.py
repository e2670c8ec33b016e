"""One way to run tasks: in this process, in a process pool, or on Dask."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from rp2_utils.errors import Rp2Error, UsageError

Item = TypeVar("Item")
Result = TypeVar("Result")


def in_thread(function: Callable[..., Result], *args: Any) -> Future[Result]:
    """Run in a daemon thread. Exit would wait for a ThreadPoolExecutor's stalled read."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rp2", daemon=True).start()
    return future


@dataclass(frozen=True)
class Runner:
    """With no `submit`, tasks run in the calling thread."""

    submit: Callable[..., Future[Any]] | None = None
    window: int = 1
    while_waiting: Callable[[], None] = lambda: None

    def run(
        self, task: Callable[[Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Each item with its result, as they finish. At most `window` are under way."""
        if self.submit is None:
            yield from ((item, task(item)) for item in items)
            return
        pending: dict[Future[Result], Item] = {}
        for item in items:
            pending[self.submit(task, item)] = item
            if len(pending) >= self.window:
                yield from self._finished(pending)
        while pending:
            yield from self._finished(pending)

    def _finished(self, pending: dict[Future[Result], Item]) -> Iterator[tuple[Item, Result]]:
        while not (done := wait(pending, 0.5, FIRST_COMPLETED).done):
            self.while_waiting()
        # Failures last, so that finished work is recorded first.
        for future in sorted(done, key=lambda future: future.exception() is not None):
            yield pending.pop(future), future.result()


@contextmanager
def runner_for(workers: int | None, scheduler: str | None = None) -> Iterator[Runner]:
    if scheduler:
        with _dask(scheduler) as runner:
            yield runner
    elif workers and workers > 1:
        with _processes(workers) as runner:
            yield runner
    else:
        yield Runner()


@contextmanager
def _processes(workers: int) -> Iterator[Runner]:
    # loky neither forks our threads nor imports the user's script again.
    import loky

    pool = loky.ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),))
    try:
        yield Runner(pool.submit, 2 * workers)
        pool.shutdown()
    except BrokenExecutor as error:
        raise _lost_worker(error) from None
    finally:
        pool.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it does, even by `kill -9`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    in_thread(watch)


@contextmanager
def _dask(address: str) -> Iterator[Runner]:
    try:
        import distributed
    except ImportError as error:
        raise UsageError(f'scheduler: {error}. Run: pip install "rp2_utils[dask]"') from None
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"scheduler {address}: {error}. Check the address.") from None
    with client:
        # Room for workers that join later, and still a bound on what the driver holds.
        window = max(64, 2 * sum(client.nthreads().values()))
        try:
            yield Runner(client.get_executor(pure=False).submit, window)
        except distributed.KilledWorker as error:
            raise _lost_worker(error) from None


def _lost_worker(error: Exception) -> Rp2Error:
    return Rp2Error(
        f"a worker died ({str(error).splitlines()[0]}). If it ran out of memory, use fewer "
        "workers. Run the same command again to continue."
    )
