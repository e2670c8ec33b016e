"""The one retry loop, and the throttle that slows a job down when its source says so."""

import atexit
import logging
import os
import random
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TypeVar

from rp2_utils.errors import (
    CorruptFileError,
    FileError,
    SourceError,
    TransferError,
    without_secrets,
)

T = TypeVar("T")
FIRST_DELAY, LONGEST_DELAY = 0.2, 30.0
# This many shards in a row that cannot be transferred mean that the source itself is failing.
MOST_FAILURES_IN_A_ROW = 5

log = logging.getLogger("rp2_utils")
# Unseeded and stateless, so that forked workers do not back off in step.
_jitter = random.SystemRandom()
# A ban is a Retry-After: a source's wait file, and the time until which no request may be sent.
# Each listener is told of the bans that this process gets, to pass them on to other machines.
ban_listeners: set[Callable[[str, float], None]] = set()
_bans_from_elsewhere: dict[str, float] = {}


class Transient(Exception):
    """A failure that may pass. `wait` is what the server asked for, if it did."""

    def __init__(self, cause: str, wait: float = 0.0, throttled: bool = False) -> None:
        super().__init__(cause)
        self.wait, self.throttled = wait, throttled


class Blocked(Transient):
    """The server turns this client away, whichever file it asks for."""


class Cancelled(Exception):
    """The transfer was stopped, because its result is no longer wanted."""


class Watcher:
    """Counts the bytes of some transfers, and can cancel them from another thread."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()
        self.bytes = 0
        self._counting = threading.Lock()

    def pause(self, seconds: float = 0.0) -> None:
        """Sleep for this long, but raise Cancelled as soon as the transfers are cancelled."""
        if self.cancelled.wait(seconds):
            raise Cancelled

    def received(self, count: int) -> None:
        with self._counting:
            self.bytes += count


def retry(
    what: str,
    attempt: Callable[[], T],
    retry_for: float,
    watcher: Watcher | None = None,
    progress: Callable[[], int] = lambda: 0,
    connection: Callable[[str, Watcher], AbstractContextManager[None]] = lambda *_: nullcontext(),
) -> T:
    """Try until it works, or until `progress` has not risen for `retry_for` seconds."""
    watcher = watcher or Watcher()
    furthest, delay = progress(), FIRST_DELAY
    deadline: float | None = None
    while True:
        watcher.pause()
        queued = time.monotonic()
        try:
            with connection(what, watcher):
                # Time spent waiting for a free connection does not count against the source.
                if deadline is not None:
                    deadline += time.monotonic() - queued
                return attempt()
        except Transient as failure:
            cause, asked = without_secrets(failure), failure.wait
            error_class = SourceError if isinstance(failure, Blocked) else TransferError
        if deadline is None or progress() > furthest:
            furthest = max(furthest, progress())
            deadline, delay = time.monotonic() + retry_for, FIRST_DELAY
        left = deadline - time.monotonic()
        if asked and left <= asked:
            raise told_to_wait(what, cause, asked, retry_for)
        if left <= 0:
            raise error_class.about(
                what,
                f"{cause}. Gave up with no progress within retry_for={retry_for:g} s. "
                "Check the source and run again, or raise retry_for (--retry-for).",
            )
        pause = min(left, asked + delay * _jitter.uniform(0.5, 1.0))
        log.warning("%s: %s. Retrying in %.1f s.", what, cause, pause)
        watcher.pause(pause)
        delay = min(2 * delay, LONGEST_DELAY)


class Throttle:
    """Limits a process's connections to a source, and notices when the whole source is failing.

    A 429 or 503 halves the number allowed, and each round of successes adds one back.
    """

    def __init__(self, connections: int, retry_for: float, wait_file: str) -> None:
        self._most, self._retry_for, self._wait_file = connections, retry_for, wait_file
        self._allowed, self._active = float(connections), 0
        self._not_before = self._last_cut = 0.0
        self._failures_in_a_row = 0
        self._changed = threading.Condition()

    @contextmanager
    def connection(self, what: str, watcher: Watcher) -> Iterator[None]:
        """Wait until a request may be sent, and hold a connection for it."""
        with self._changed:
            while (wait := self._wait_left()) > 0 or self._active >= int(self._allowed):
                if wait > self._retry_for:
                    raise told_to_wait(what, "not requested", wait, self._retry_for)
                self._changed.wait(0.05)
                watcher.pause()
            self._active += 1
        began = time.monotonic()
        try:
            yield
        except Transient as failure:
            self._slow_down(failure, began)
            raise
        else:
            with self._changed:
                self._allowed = min(self._most, self._allowed + 1 / self._allowed)
        finally:
            with self._changed:
                self._active -= 1
                self._changed.notify()

    def _wait_left(self) -> float:
        with suppress(OSError):
            self._not_before = max(self._not_before, os.stat(self._wait_file).st_mtime)
        return max(self._not_before, _bans_from_elsewhere.get(self._wait_file, 0.0)) - time.time()

    def _slow_down(self, failure: Transient, began: float) -> None:
        with self._changed:
            if failure.wait > max(0.0, self._wait_left()):
                self._not_before = time.time() + failure.wait
                self._tell_other_workers()
            # Requests that began before the last cut report the same overload, so ignore them.
            if failure.throttled and began > self._last_cut:
                self._allowed, self._last_cut = max(1.0, self._allowed / 2), time.monotonic()

    def _tell_other_workers(self) -> None:
        for listener in list(ban_listeners):
            listener(self._wait_file, self._not_before)
        # If this fails, each worker still obeys the Retry-After that it gets itself.
        with suppress(OSError, OverflowError):
            Path(self._wait_file).touch()
            os.utime(self._wait_file, (self._not_before, self._not_before))

    def count_shard(self, error: FileError | None) -> None:
        """Note how a shard ended. Raises SourceError if the source as a whole is failing."""
        if isinstance(error, SourceError):
            raise error
        # A web page in place of every file comes from a proxy or a login portal.
        is_web_page = isinstance(error, CorruptFileError) and error.is_web_page
        failed = isinstance(error, TransferError) or is_web_page
        with self._changed:
            self._failures_in_a_row = self._failures_in_a_row + 1 if failed else 0
            if error and self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
                raise SourceError.about(
                    error.path,
                    f"{error.cause} That makes {MOST_FAILURES_IN_A_ROW} shards in a row, so the "
                    "source itself is failing, and the job stops.",
                )


def hold_back(wait_file: str, until: float) -> None:
    """Obey a ban that a worker on another machine was told of."""
    _bans_from_elsewhere[wait_file] = max(until, _bans_from_elsewhere.get(wait_file, 0.0))


def new_wait_file() -> str:
    """A path through which a job's workers on one machine share a Retry-After.

    The file's modification time is when they may send again. It exists only once the host has sent
    a Retry-After.
    """
    path = Path(tempfile.gettempdir(), f"rp2-wait-{uuid.uuid4().hex}")
    atexit.register(path.unlink, missing_ok=True)
    return str(path)


def told_to_wait(what: str, cause: str, seconds: float, retry_for: float) -> SourceError:
    """The error for a Retry-After that is longer than the user is willing to wait."""
    return SourceError.about(
        what,
        f"{cause}, and the server asks for {seconds:g} s more, which is beyond "
        f"retry_for={retry_for:g} s. The job stops. Run it again after that time, or raise "
        "retry_for (--retry-for).",
    )
