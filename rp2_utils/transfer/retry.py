"""The one retry loop, for every source and every call."""

import logging
import random
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from rp2_utils.errors import TransferError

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


class Cancelled(Exception):
    """Whoever wanted the result has gone."""


class Watcher:
    """Follows transfers from another thread, and can cancel them. Subclasses fill in the hooks."""

    def __init__(self) -> None:
        self.cancelled = threading.Event()

    def pause(self, seconds: float = 0.0) -> None:
        if self.cancelled.wait(seconds):
            raise Cancelled

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Surrounds each try."""
        yield

    def received(self, count: int) -> None:
        """Called for each piece of a body."""


def without_secrets(text: object) -> str:
    """The text less the passwords and query strings of any URLs in it."""
    return re.sub(r"(?<=://)[^/\s]*@|\?[^\s'\")]+", "", str(text))


def persist(
    what: str,
    attempt: Callable[[], T],
    retry_for: float,
    watcher: Watcher | None = None,
    progress: Callable[[], int] = int,
) -> T:
    """Try until it works, or until `progress` has set no record for `retry_for` seconds."""
    watcher = watcher or Watcher()
    furthest, deadline, delay = progress(), 0.0, FIRST_DELAY
    while True:
        watcher.pause()
        queued = time.monotonic()
        try:
            with watcher.attempt():
                # Waiting behind other connections is no failure of the source.
                deadline = deadline and deadline + time.monotonic() - queued
                return attempt()
        except Transient as failure:
            cause, asked = without_secrets(failure), failure.wait
        if not deadline or progress() > furthest:
            furthest = max(furthest, progress())
            deadline, delay = time.monotonic() + retry_for, FIRST_DELAY
        left = deadline - time.monotonic()
        if left <= asked:
            refusal = f", and the server asks for {asked:g} s more" if asked else ""
            raise TransferError.about(
                what,
                f"{cause}. Gave up with no progress within retry_for={retry_for:g} s{refusal}. "
                "Check the source and run again, or raise retry_for (--retry-for).",
            )
        pause = min(left, asked + delay * _jitter.uniform(0.5, 1.0))
        log.warning("%s: %s. Retrying in %.1f s.", what, cause, pause)
        watcher.pause(pause)
        delay = min(2 * delay, LONGEST_DELAY)
