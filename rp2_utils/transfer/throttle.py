"""One job's use of one source: it slows down when the host says so, and stops when it fails."""

import atexit
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rp2_utils.errors import SKIP_CURE, CorruptFileError, FileError, SourceError, TransferError
from rp2_utils.transfer.retry import Transient, Watcher, told_to_wait

# This many shards in a row that cannot be transferred mean that the source itself is failing.
MOST_FAILURES_IN_A_ROW = 5


def new_wait_file() -> str:
    """The name of a file whose time tells all workers on a machine when they may send again.

    It exists only once the host has sent a Retry-After.
    """
    path = Path(tempfile.gettempdir(), f"rp2-wait-{uuid.uuid4().hex}")
    atexit.register(path.unlink, missing_ok=True)
    return str(path)


class Throttle:
    """Halves the connections on a 429 or 503, and adds one back for each round of successes."""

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
        return self._not_before - time.time()

    def _slow_down(self, failure: Transient, began: float) -> None:
        with self._changed:
            if failure.wait > max(0.0, self._wait_left()):
                self._not_before = time.time() + failure.wait
                self._tell_other_workers()
            # Requests that were already under way report the same overload.
            if failure.throttled and began > self._last_cut:
                self._allowed, self._last_cut = max(1.0, self._allowed / 2), time.monotonic()

    def _tell_other_workers(self) -> None:
        # If this fails, each worker still obeys the Retry-After that it gets itself.
        with suppress(OSError, OverflowError):
            Path(self._wait_file).touch()
            os.utime(self._wait_file, (self._not_before, self._not_before))

    def count_shard(self, error: FileError | None) -> None:
        """Note how a shard ended. Raises SourceError when the fault is not that of one file."""
        if isinstance(error, SourceError):
            raise error
        # A page in place of every file is a proxy's or a portal's answer.
        is_web_page = isinstance(error, CorruptFileError) and error.is_web_page
        failed = isinstance(error, TransferError) or is_web_page
        with self._changed:
            self._failures_in_a_row = self._failures_in_a_row + 1 if failed else 0
            if error and self._failures_in_a_row >= MOST_FAILURES_IN_A_ROW:
                cause = str(error).removeprefix(f"{error.path}: ").replace(f", or {SKIP_CURE}", "")
                raise SourceError.about(
                    error.path,
                    f"{cause} That makes {MOST_FAILURES_IN_A_ROW} shards in a row, so the source "
                    "itself is failing, and the job stops.",
                )
