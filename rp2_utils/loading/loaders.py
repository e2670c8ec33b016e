"""The DataLoader that is reading a dataset, as the call stack shows it.

A forked worker has its parent's stack. A spawned one has none, so its parent looks for it.
"""

import gc
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_PLAIN = "torch.utils.data.dataloader"
_FETCH = "torch.utils.data._utils.fetch"
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


def calls_in(module: str) -> Iterator[tuple[Any, str]]:
    """The `self` and the name of each running function of this module, innermost first."""
    found = sys.modules.get(module)
    frame: FrameType | None = sys._getframe()
    while found and frame:
        if frame.f_globals is vars(found):
            yield frame.f_locals.get("self"), frame.f_code.co_name
        frame = frame.f_back


def current_pass() -> object | None:
    """The calling loader's fetcher, of which each pass has its own in each worker. Else None."""
    for fetcher, method in calls_in(_FETCH):
        if method == "fetch":
            return fetcher  # type: ignore[no-any-return]
    return None


def rows_of_a_look() -> int:
    """The most rows that a look at the calling loader's first batch takes from a worker, or 0."""
    for loader, method in (*calls_in(_PLAIN), *calls_in(_STATEFUL)):
        if method == "_get_iterator":
            # The batch itself, those that are prefetched, and the one that Accelerate reads ahead.
            return int((loader.batch_size or 1) * (2 + (loader.prefetch_factor or 0)))
    return 0


def early_loader() -> int | None:
    """The `id` of the StatefulDataLoader that is starting a pass only to answer `state_dict()`.

    It is 0 if that pass resumes from the loader's state, and None for any other pass.
    """
    for loader, method in calls_in(_STATEFUL):
        if method == "state_dict" and hasattr(loader, "next_iter_state"):
            return id(loader) if loader.next_iter_state is None else 0
    return None


def stateful_loader_with(identity: int) -> Any:
    """The loader with this `id`, which is all that a worker can tell its parent, or None."""
    found = next((one for one in gc.get_objects() if id(one) == identity), None)
    return found if hasattr(found, "_initial_iter_for_state_dict") else None


def drop_early_iterator(loader: Any) -> bool:
    """Drop the iterator that a StatefulDataLoader made for `state_dict()`. Says if it had one.

    It would serve the first pass, and knows of no epoch or state that was set since.
    """
    if has_one := bool(loader._initial_iter_for_state_dict):
        loader.load_state_dict({})
    return has_one
