"""Refusing a DataLoader that mixes the stages of a `TokenDataset`.

The loader is found in the call stack. `__getitems__` would show it too, but a wrapper around the
dataset would then either hide the loader or be passed over by it.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from rp2_utils.errors import UsageError
from rp2_utils.loading.loaders import current_pass

# A sampler that reads in order goes back only to pad its last batch, or to start again. One that
# has gone back to this many different items is shuffling.
_JUMPS_OF_A_SHUFFLE = 3


@dataclass
class _Pass:
    last: int = -1
    went_back_to: set[int] = field(default_factory=set)
    # An item, and the next one that was asked for, which is of an earlier stage.
    out_of_order: tuple[int, int] | None = None


class StageOrder:
    """Watches the items that each pass of a loader asks for in this process."""

    def __init__(self, stage_of: Callable[[int], int]) -> None:
        self._stage_of = stage_of
        self._passes = WeakKeyDictionary[Any, _Pass]()

    def __reduce__(self) -> tuple[Any, ...]:
        return StageOrder, (self._stage_of,)

    def check(self, item: int) -> None:
        if (key := current_pass()) is None:
            return
        seen = self._passes.get(key) or self._passes.setdefault(key, _Pass())
        last, seen.last = seen.last, item
        if item >= last:
            return
        if len(seen.went_back_to) < _JUMPS_OF_A_SHUFFLE:
            seen.went_back_to.add(item)
        if self._stage_of(item) < self._stage_of(last):
            seen.out_of_order = last, item
        if seen.out_of_order and len(seen.went_back_to) == _JUMPS_OF_A_SHUFFLE:
            first, second = (
                f"{one:,}, of stage {self._stage_of(one) + 1}" for one in seen.out_of_order
            )
            raise UsageError(
                f"a DataLoader asked for item {first}, and then for item {second}. Stages must be "
                'read in order: give Trainer train_sampling_strategy="sequential", or a DataLoader '
                "or DistributedSampler shuffle=False. Do so from a run's first step. A checkpoint "
                "of a shuffled run would then repeat some items and skip others."
            )
