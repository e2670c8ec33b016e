"""Connections that slow down together when the host throttles, and speed up when it stops."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rp2_utils.transfer.retry import Transient, Watcher


class Pace(Watcher):
    """Halves the connections on a 429 or 503, and adds one back for each round of successes."""

    def __init__(self, connections: int, longest_wait: float) -> None:
        super().__init__()
        self._most, self._longest_wait = connections, longest_wait
        self._allowed, self._active = float(connections), 0
        self._not_before = self._last_cut = 0.0
        self._changed = threading.Condition()
        self.bytes = 0

    @contextmanager
    def attempt(self) -> Iterator[None]:
        with self._changed:
            while self._active >= int(self._allowed) or time.monotonic() < self._not_before:
                self._changed.wait(0.05)
                self.pause()
            self._active += 1
        began = time.monotonic()
        try:
            yield
        except Transient as failure:
            if failure.throttled:
                self._slow_down(began, min(failure.wait, self._longest_wait))
            raise
        else:
            with self._changed:
                self._allowed = min(self._most, self._allowed + 1 / self._allowed)
        finally:
            with self._changed:
                self._active -= 1
                self._changed.notify()

    def _slow_down(self, began: float, wait: float) -> None:
        with self._changed:
            now = time.monotonic()
            self._not_before = max(self._not_before, now + wait)
            # Requests that were already under way report the same overload.
            if began > self._last_cut:
                self._allowed, self._last_cut = max(1.0, self._allowed / 2), now

    def received(self, count: int) -> None:
        with self._changed:
            self.bytes += count
