"""Running tasks on a Dask cluster."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle

from rp2_utils.errors import Rp2Error, UsageError, missing_extra
from rp2_utils.run.loop import as_they_finish
from rp2_utils.run.processes import lost_worker
from rp2_utils.storage.read_ahead import Prefetcher

# The fewest tasks to keep under way. It leaves work for workers that join later, and still bounds
# what the driver holds.
_LEAST_WINDOW = 64

# On a worker, this keeps the latest task alive. Dask may drop its own copy and send another, and
# while the first copy lives, the steps of the new one need no second setup().
_latest: list[object] = []


class DaskPool:
    """A Pool whose workers are those of the Dask scheduler at `address`."""

    def __init__(self, address: str) -> None:
        try:
            import distributed
        except ImportError as error:
            raise missing_extra("scheduler", "dask", error) from None
        try:
            self._client = distributed.Client(address, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"scheduler {address}: {error}. Check the address.") from None
        self._address, self._killed_worker = address, distributed.KilledWorker

    def run(
        self, task: Callable[[Any], Any], items: Iterable[Any], prefetcher: Prefetcher | None
    ) -> Iterator[tuple[Any, Any]]:
        client = self._client
        try:
            # A result that all items depend on, so Dask moves it once to each worker.
            shared = client.submit(pickle.loads, cloudpickle.dumps((task, prefetcher)), pure=False)
            submit = partial(client.get_executor(pure=False).submit, _call, shared)
            window = max(_LEAST_WINDOW, 2 * sum(client.nthreads().values()))
            yield from as_they_finish(submit, items, window, self._check_connection, self._result)
        except CancelledError:
            raise self._lost_scheduler() from None
        except Exception as error:
            if not isinstance(error, Rp2Error):
                self._check_connection()
            raise

    def _result(self, item: Any, future: Future[Any]) -> Any:
        try:
            return future.result()
        except self._killed_worker:
            raise lost_worker(item, "as often as Dask allows") from None

    def _check_connection(self) -> None:
        if self._client.status != "running":
            raise self._lost_scheduler() from None

    def _lost_scheduler(self) -> Rp2Error:
        return Rp2Error(
            f"the connection to the Dask scheduler at {self._address} was lost. Start it again, "
            "then run the same command to continue."
        )

    def close(self) -> None:
        if self._client.status == "running":
            with suppress(OSError, TimeoutError):
                self._client.run(_forget_latest, on_error="ignore")
        with suppress(OSError, TimeoutError):
            self._client.close(timeout=5)


def _call(shared: tuple[Callable[[Any], Any], Prefetcher | None], item: Any) -> Any:
    # Dask does not say which item a worker gets next, so only this item's files overlap.
    task, prefetcher = shared
    _latest[:] = [shared]
    if prefetcher:
        prefetcher.prefetch(item)
    return task(item)


def _forget_latest() -> None:
    _latest.clear()
