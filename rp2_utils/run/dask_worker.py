"""The part of a job that runs in a Dask worker."""

import logging
import os
import pickle
import socket
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import distributed
from distributed.worker import WORKER_ANY_RUNNING

from rp2_utils.run.worker import portable
from rp2_utils.run.worker_checks import Landmark
from rp2_utils.storage import retry
from rp2_utils.storage.holds import is_task_abandoned
from rp2_utils.storage.read_ahead import Prefetcher

# The kinds of event that a worker sends to the driver.
WARNING, BAN = "warning", "ban"
# A driver that is killed never says that its job has ended, so only the latest jobs are kept.
_MOST_JOBS = 4

log = logging.getLogger("rp2_utils")


class Work(NamedTuple):
    """What goes with the task to each worker, for one run of the job loop."""

    job: str  # also the topic of the job's events
    driver: tuple[str, int]  # its host and process id
    run: int
    landmarks: list[Landmark]


class _Job(logging.Handler):
    """One job's state in this process. It passes warnings and bans on to the job's driver."""

    def __init__(self, name: str, worker: Any) -> None:
        super().__init__(logging.WARNING)
        self._topic, self._worker = name, worker
        self._run, self._loading = -1, threading.Lock()
        self._loaded: tuple[Any, Prefetcher | None] = None, None

    def load(
        self, work: Work, pickled_task: bytes
    ) -> tuple[Callable[[Any], Any], Prefetcher | None]:
        with self._loading:
            if self._run != work.run:
                for landmark in work.landmarks:
                    landmark.check()
                # The last task lives until this one is loaded, so steps need no second setup().
                self._loaded, self._run = pickle.loads(pickled_task), work.run
            return self._loaded

    def emit(self, record: logging.LogRecord) -> None:
        # Dask ends a worker that sends text with no UTF-8 form, as a file's name may have.
        text = record.getMessage().encode(errors="backslashreplace").decode()
        self._worker.log_event(self._topic, [WARNING, socket.gethostname(), text])

    def tell_of_ban(self, wait_file: str, until: float) -> None:
        by_scheduler = until + self._worker.scheduler_delay  # the machines' clocks may differ
        self._worker.log_event(self._topic, [BAN, wait_file, by_scheduler])

    def end_reports(self) -> None:
        log.removeHandler(self)
        retry.ban_listeners.discard(self.tell_of_ban)

    def end(self) -> None:
        self.end_reports()
        if prefetcher := self._loaded[1]:
            prefetcher.close()


_jobs: dict[str, _Job] = {}
_jobs_lock = threading.RLock()


def run_batch(pickled_work: bytes, pickled_task: bytes, pickled_items: bytes) -> bytes:
    """Run the task on the items in turn. Returns the results so far and any error, pickled."""
    results, worker = [], distributed.get_worker()
    is_abandoned = _abandonment_test(worker)
    earlier = is_task_abandoned.set(is_abandoned)
    try:
        work, items = pickle.loads(pickled_work), pickle.loads(pickled_items)
        task, prefetcher = _job_of(work, worker).load(work, pickled_task)
        for place, item in enumerate(items):
            if is_abandoned():
                break
            if prefetcher:
                for coming in items[place : place + 1 + prefetcher.lookahead]:
                    prefetcher.prefetch(coming)
            results.append(task(item))
    except Exception as error:
        # Dask may ask for an abandoned batch again, and the driver then runs what is left of it.
        if not is_abandoned():
            return pickle.dumps((results, portable(error)))
    finally:
        is_task_abandoned.reset(earlier)
    return pickle.dumps((results, None))


def check_folders(pickled_landmarks: bytes) -> bytes:
    """Replies as `run_batch` does, with no results."""
    try:
        for landmark in pickle.loads(pickled_landmarks):
            landmark.check()
    except Exception as error:
        return pickle.dumps(([], portable(error)))
    return pickle.dumps(([], None))


def _job_of(work: Work, worker: Any) -> _Job:
    with _jobs_lock:
        if work.job not in _jobs:
            if len(_jobs) >= _MOST_JOBS:
                _jobs.pop(next(iter(_jobs))).end_reports()
            job = _jobs[work.job] = _Job(work.job, worker)
            retry.ban_listeners.add(job.tell_of_ban)
            # A worker in the driver's process would be handed its own warnings for ever.
            if work.driver != (socket.gethostname(), os.getpid()):
                log.addHandler(job)
        return _jobs[work.job]


def _abandonment_test(worker: Any) -> Callable[[], bool]:
    """A test of whether the current batch was given up. Dask cannot stop a task that has begun.

    The scheduler cancels the batches of a driver that has died, and a worker that loses its
    scheduler closes.
    """
    key, was_abandoned = worker.get_current_task(), False

    def is_abandoned() -> bool:
        nonlocal was_abandoned
        state = worker.state.tasks.get(key)
        was_abandoned |= state is None or state.state == "cancelled"
        return was_abandoned or worker.status not in WORKER_ANY_RUNNING

    return is_abandoned


def forget(job: str) -> None:
    with _jobs_lock:
        if job in _jobs:
            _jobs.pop(job).end()


class Bans(distributed.WorkerPlugin):
    """Holds workers back. Dask gives a plugin to every worker, even to one that joins later."""

    def __init__(self, bans: dict[str, float]) -> None:
        self._bans = bans

    def setup(self, worker: Any) -> None:
        for wait_file, until in self._bans.items():
            retry.hold_back(wait_file, until - worker.scheduler_delay)
