"""Fetching the next files while the current ones are being read."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Generic, Protocol, TypeVar

from rp2_utils.storage.retry import Watcher
from rp2_utils.timing import WAITING, spent

T = TypeVar("T")
Item = TypeVar("Item")


class FetchQueue(Generic[T]):
    """Fetches files in the order in which they were requested, `connections` at a time."""

    def __init__(self, connections: int, fetch: Callable[[str, Watcher], T]) -> None:
        self.watcher = Watcher()
        self._connections, self._fetch = connections, fetch
        self._lock, self._threads = threading.Lock(), 0
        self._waiting: deque[tuple[str, Future[T]]] = deque()
        self._futures: dict[str, Future[T]] = {}

    def request(self, paths: Sequence[str]) -> None:
        with self._lock:
            for path in paths:
                if path in self._futures:
                    continue
                self._futures[path] = Future()
                self._waiting.append((path, self._futures[path]))
                if self._threads < self._connections:
                    self._threads += 1
                    in_thread(self._work)

    def take(self, path: str) -> T:
        """Wait for the file, and hand it over. One that was not requested is fetched now."""
        with self._lock:
            future = self._futures.pop(path, None)
        with spent(WAITING):
            return future.result() if future else self._fetch(path, self.watcher)

    def discard(self, paths: Iterable[str]) -> None:
        """Forget these files. Their temporary copies are removed once nothing refers to them."""
        with self._lock:
            for path in paths:
                if future := self._futures.pop(path, None):
                    future.cancel()

    def close(self) -> None:
        self.watcher.cancelled.set()
        self.discard(list(self._futures))

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                path, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._fetch(path, self.watcher))
                except Exception as error:
                    future.set_exception(error)


class Prefetcher(Protocol):
    """Something that can start on an item's transfers before the item's turn has come."""

    @property
    def lookahead(self) -> int:
        """How many items to fetch beyond the one that is being worked on."""

    def prefetch(self, item: Any) -> None: ...

    def close(self) -> None:
        """Cancel all that was started and not used."""


def prefetched(items: Iterable[Item], prefetcher: Prefetcher | None) -> Iterator[Item]:
    """The items, each announced to the prefetcher `lookahead` turns early."""
    if prefetcher is None:
        yield from items
        return
    waiting: deque[Item] = deque()
    try:
        for item in items:
            prefetcher.prefetch(item)
            waiting.append(item)
            if len(waiting) > prefetcher.lookahead:
                yield waiting.popleft()
        yield from waiting
    finally:
        prefetcher.close()


def in_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """Call the function in a daemon thread.

    Python waits at exit for a ThreadPoolExecutor's threads, even for one whose read has stalled.
    """
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rp2", daemon=True).start()
    return future
