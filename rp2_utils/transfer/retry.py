"""The one retry loop, for every source and every call."""

import logging
import random
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from rp2_utils.errors import SourceError, TransferError, without_secrets

T = TypeVar("T")
FIRST_DELAY, LONGEST_DELAY = 0.2, 30.0

log = logging.getLogger("rp2_utils")
# Unseeded and stateless, so that forked workers do not back off in step.
_jitter = random.SystemRandom()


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
        """Sleep, or raise Cancelled."""
        if self.cancelled.wait(seconds):
            raise Cancelled

    def received(self, count: int) -> None:
        with self._counting:
            self.bytes += count


def told_to_wait(what: str, cause: str, seconds: float, retry_for: float) -> SourceError:
    return SourceError.about(
        what,
        f"{cause}, and the server asks for {seconds:g} s more, which is beyond "
        f"retry_for={retry_for:g} s. The job stops. Run it again after that time, or raise "
        "retry_for (--retry-for).",
    )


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
                # Waiting behind other connections is no failure of the source.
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
