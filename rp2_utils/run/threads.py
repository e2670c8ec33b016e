"""Running tasks through futures: on threads, or on anything else that can submit a call."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any

from rp2_utils.storage.read_ahead import Prefetcher, in_thread


def as_they_finish(
    submit: Callable[[Any], Future[Any]],
    items: Iterable[Any],
    window: int,
    while_waiting: Callable[[], None],
    result_of: Callable[[Any, Future[Any]], Any] = lambda item, future: future.result(),
) -> Iterator[tuple[Any, Any]]:
    """Each item with its result. At most `window` are under way."""
    pending: dict[Future[Any], Any] = {}

    def finished() -> Iterator[tuple[Any, Any]]:
        while not (done := wait(pending, 0.5, FIRST_COMPLETED).done):
            while_waiting()
        # Failures last, so that finished work is recorded first.
        for future in sorted(done, key=lambda one: one.cancelled() or bool(one.exception())):
            item = pending.pop(future)
            yield item, result_of(item, future)

    for item in items:
        pending[submit(item)] = item
        if len(pending) >= window:
            yield from finished()
    while pending:
        yield from finished()


@dataclass(frozen=True)
class ThreadPool:
    """A thread for the item in hand, and one for each that the prefetcher looks ahead."""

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
        """The threads are daemons, and end by themselves once their transfers are cancelled."""
