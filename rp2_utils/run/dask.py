"""Running tasks on a Dask cluster. Importing this needs the `dask` extra."""

import logging
import math
import operator
import os
import pickle
import socket
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from itertools import count, islice
from queue import Empty, SimpleQueue
from typing import Any

import cloudpickle
import dask
import distributed
from dask.task_spec import Task

from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.run import dask_worker
from rp2_utils.run.allocation import SLURM
from rp2_utils.run.processes import lost_worker
from rp2_utils.run.slurm import SlurmCluster
from rp2_utils.run.worker_checks import (
    Landmark,
    landmarks_of_source,
    new_landmark,
    other_package,
    package_digest,
)
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.read_ahead import Prefetcher, in_thread
from rp2_utils.storage.retry import hold_back
from rp2_utils.storage.source import Source

# Items go to Dask in batches, since a Dask task costs the driver several milliseconds, and since a
# worker can fetch ahead only within its batch. A kill costs the batches that are under way.
_BATCH_ITEMS = 8
# How many batches to keep under way for each of the cluster's threads, and at least.
_BATCHES_A_THREAD, _LEAST_BATCHES = 2, 8
# Seconds between looks at whether the cluster still runs, and between counts of its threads.
_LOOK_EVERY, _COUNT_EVERY = 0.5, 5.0
# A ban is passed on with this many seconds added, which cover the same ban as others report it.
_BAN_MARGIN = 0.5
# A task may hold a large index. Dask would tell the user to send it once, as we already do.
_NO_ADVICE = {"distributed.admin.large-graph-warning-threshold": "1TB"}

# What a worker's function returns, or its refusal to call it, or an error of Dask's own.
_Reply = bytes | dict[str, str] | Exception
_Finished = tuple[list[Any], _Reply]

log = logging.getLogger("rp2_utils")


class DaskPool:
    """A Pool on the Dask scheduler at `address`, or on a cluster of its own under Slurm."""

    def __init__(self, address: str, memory: int | None = None) -> None:
        self._address, self._job, self._runs = address, f"rp2-{uuid.uuid4().hex}", count()
        self._landmarks: list[Landmark] = []
        self._bans: dict[str, float] = {}
        # The latest call that tells all workers to stay away from a source for a while.
        self._telling: Future[Any] | None = None
        self._thread_count, self._counted = 1, -math.inf
        with ExitStack() as stack:
            stack.enter_context(dask.config.set(_NO_ADVICE))
            self._slurm = stack.enter_context(SlurmCluster(memory)) if address == SLURM else None
            self._client = self._slurm.connect() if self._slurm else _connect(address)
            stack.callback(self._disconnect)
            with self._errors_of_connection():
                self._client.subscribe_topic(self._job, self._on_event)
                self._client.subscribe_topic("all", _warn_of_lost_worker)
            self._stack = stack.pop_all()

    def check_workers_see(self, source: Source | None, written: dict[str, Source | None]) -> None:
        """Check the workers that are there now. One that joins later checks before its work."""
        if isinstance(source, Folder):
            self._landmarks += landmarks_of_source(source)
        for role, place in written.items():
            if isinstance(place, Folder):
                self._landmarks.append(self._stack.enter_context(new_landmark(role, place)))
        check = _if_same_package("check_folders", pickle.dumps(self._landmarks))
        with self._errors_of_connection():
            # A worker that has just died gives no reply, and gets no work.
            replies = self._client.run(check, on_error="ignore")
        for reply in replies.values():
            if error := _opened(reply)[1]:
                raise error

    def run(
        self, task: Callable[[Any], Any], items: Iterable[Any], prefetcher: Prefetcher | None
    ) -> Iterator[tuple[Any, Any]]:
        batches = _Batches(items, max(_BATCH_ITEMS, 2 * prefetcher.lookahead if prefetcher else 0))
        with self._errors_of_connection():
            yield from self._results(self._share(task, prefetcher), batches)

    def _share(self, task: Callable[[Any], Any], prefetcher: Prefetcher | None) -> Any:
        """A result that all batches depend on, so that Dask moves it once to each worker."""
        driver = socket.gethostname(), os.getpid()
        work = pickle.dumps(dask_worker.Work(self._job, driver, next(self._runs), self._landmarks))
        call = _if_same_package("run_batch", work, cloudpickle.dumps((task, prefetcher)))
        return self._client.submit(pickle.loads, cloudpickle.dumps(call), pure=False)

    def _results(self, shared: Any, batches: "_Batches") -> Iterator[tuple[Any, Any]]:
        pending, finished = 0, SimpleQueue[_Finished]()
        # Dask blames a worker's death on all that the worker held. So the items of a batch that it
        # has given up on are run alone, one after another, which shows the one that kills.
        suspects: deque[Any] = deque()
        while True:
            threads, is_alone = self._threads(), bool(suspects) and not pending
            if suspects:
                new = [[suspects.popleft()]] if is_alone else []
            else:
                room = max(_LEAST_BATCHES, _BATCHES_A_THREAD * threads) - pending
                new = list(islice(batches.cut(threads), max(0, room)))
            if new:
                self._submit(shared, new, finished)
                pending += len(new)
            if not pending:
                return
            errors = []
            for batch, reply in self._wait(finished, math.inf if is_alone else threads):
                pending -= 1
                results, error = _opened(reply)
                yield from zip(batch, results, strict=False)
                if not isinstance(error, distributed.KilledWorker | None):
                    errors.append(error)
                elif error and is_alone:
                    errors.append(lost_worker(batch[0], "as often as Dask allows"))
                else:
                    suspects += batch[len(results) :]
            # Raised last, so that finished work is recorded first.
            if errors:
                raise errors[0]

    def _wait(self, finished: SimpleQueue[_Finished], threads: float) -> list[_Finished]:
        """The next finished batches, or none once the cluster has grown past `threads`."""
        while self._threads() <= threads:
            with suppress(Empty):
                first = finished.get(timeout=_LOOK_EVERY)
                return [first, *(finished.get() for _ in range(finished.qsize()))]
            self._check_cluster()
        return []

    def _submit(
        self, shared: Any, batches: list[list[Any]], finished: SimpleQueue[_Finished]
    ) -> None:
        # Dask's own `as_completed` waits for ever if a finished result then cannot be fetched.
        async def collect(batch: list[Any], future: Any) -> None:
            try:
                finished.put((batch, await self._client.gather(future, asynchronous=True)))
            except Exception as error:
                finished.put((batch, error))

        # Dask queues a data producer for the next free worker. It would give any other task to the
        # few workers that already hold `shared`, and leave the rest of the cluster to steal.
        keys = [f"rp2-{uuid.uuid4().hex}" for _ in batches]
        graph = {
            key: Task(key, operator.call, shared, pickle.dumps(batch), _data_producer=True)
            for key, batch in zip(keys, batches, strict=True)
        }
        for batch, future in zip(batches, self._client.get(graph, keys, sync=False), strict=True):
            self._client.loop.add_callback(collect, batch, future)

    def _threads(self) -> int:
        """How many threads the cluster has, or will have once Slurm has started them."""
        if self._slurm:
            return self._slurm.workers
        if time.monotonic() - self._counted > _COUNT_EVERY:
            threads = sum(self._client.nthreads().values())
            if self._thread_count and not threads:
                log.warning("The Dask cluster at %s has no worker. Waiting for one.", self._address)
            self._thread_count, self._counted = threads, time.monotonic()
        return max(1, self._thread_count)

    def _on_event(self, event: tuple[float, Any]) -> None:
        """Runs in the thread of Dask's client, which must not be kept waiting.

        The event's time, and that of a ban, are by the scheduler's clock.
        """
        kind, subject, value = event[1]
        if kind == dask_worker.WARNING:
            log.warning("on %s: %s", subject, value)
        elif value > self._bans.get(subject, 0.0):
            self._bans[subject] = value + _BAN_MARGIN
            hold_back(subject, time.time() + value - event[0])
            plugin = dask_worker.Bans(dict(self._bans))
            self._telling = in_thread(self._client.register_plugin, plugin, self._job)

    @contextmanager
    def _errors_of_connection(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not isinstance(error, Rp2Error):
                self._check_cluster()
            if isinstance(error, CancelledError | distributed.comm.CommClosedError):
                raise self._lost_scheduler() from None
            raise

    def _check_cluster(self) -> None:
        if self._slurm:
            self._slurm.check_running()
        if self._client.status != "running":
            raise self._lost_scheduler() from None

    def _lost_scheduler(self) -> Rp2Error:
        cure = "Run" if self._slurm else "Start it again, then run"
        return Rp2Error(
            f"the connection to the Dask scheduler at {self._address} was lost. {cure} the same "
            "command to continue."
        )

    def _disconnect(self) -> None:
        # The scheduler would try to tell us that we have left, and log its failure.
        if self._client.status == "running":
            with suppress(OSError, ValueError):  # the second if we never subscribed
                self._client.unsubscribe_topic("all")
        # The user's cluster lives on, so it must not keep anything of this job.
        if self._client.status == "running" and not self._slurm:
            with suppress(OSError, TimeoutError):
                self._client.run(_if_same_package("forget", self._job), on_error="ignore")
            if self._telling:
                wait([self._telling], timeout=5)
                # The last two come from a scheduler or a worker that never got the plugin.
                with suppress(OSError, TimeoutError, ValueError, KeyError):
                    self._client.unregister_worker_plugin(self._job)
        with suppress(OSError, TimeoutError):
            self._client.close(timeout=5)

    def close(self) -> None:
        self._stack.close()


class _Batches:
    """Cuts items into batches. They shrink as the items run out, so that workers end together."""

    def __init__(self, items: Iterable[Any], most: int) -> None:
        self._items, self._most = iter(items), most
        self._waiting: deque[Any] = deque()

    def cut(self, threads: int) -> Iterator[list[Any]]:
        shares = _BATCHES_A_THREAD * threads
        while True:
            self._waiting += islice(self._items, max(0, shares * self._most - len(self._waiting)))
            if not self._waiting:
                return
            size = min(self._most, math.ceil(len(self._waiting) / shares))
            yield [self._waiting.popleft() for _ in range(size)]


def _warn_of_lost_worker(event: tuple[float, Any]) -> None:
    news = event[1]
    if (
        isinstance(news, dict)
        and news.get("action") == "remove-worker"
        and news["processing-tasks"]
    ):
        log.warning(
            "The worker at %s has died, frozen or been cut off. Its work goes to the others.",
            news["worker"],
        )


def _connect(address: str) -> Any:
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"scheduler {address}: {error}. Check the address.") from None


def _if_same_package(function: str, *arguments: object) -> Callable[..., Any]:
    """A call of a function of `dask_worker`, which a worker with other code refuses.

    The refusal is a dict. The inner function is pickled whole and needs only the standard library,
    so that even a worker with no rp2_utils can give it.
    """
    digest = package_digest()

    def call(*more: bytes) -> Any:
        try:
            from rp2_utils.run import dask_worker, worker_checks

            is_same = worker_checks.package_digest() == digest
            problem = "" if is_same else f"the files in {worker_checks.PACKAGE} differ"
        except Exception as error:
            problem = str(error)
        if problem:
            return {"host": socket.gethostname(), "problem": problem}
        return getattr(dask_worker, function)(*arguments, *more)

    return call


def _opened(reply: _Reply) -> tuple[list[Any], Exception | None]:
    """The results and any error in a reply."""
    if isinstance(reply, Exception):
        return [], reply
    if isinstance(reply, dict):
        return [], other_package(**reply)
    results, error = pickle.loads(reply)
    return results, error
