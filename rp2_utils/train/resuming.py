"""Loaded checkpoints, which the next pass starts from, and no pass after it."""

import ctypes
import multiprocessing
from multiprocessing.context import get_spawning_popen
from typing import Any

from rp2_utils.train.checkpoint import Checkpoint
from rp2_utils.train.world import Slot

_MOST_WORKERS = 4096


class LoadedState:
    """A DataLoader gives each pass's workers new copies of this, so its marks are in shared memory.

    Worker n leaves the number of workers in mark n when it starts.
    """

    def __init__(self, checkpoints: list[Checkpoint], marks: Any = None) -> None:
        self._checkpoints = checkpoints
        if marks is None or isinstance(marks, list):
            marks = multiprocessing.RawArray(ctypes.c_uint16, marks or _MOST_WORKERS)
        self._marks = marks

    def for_worker(self, slot: Slot) -> list[Checkpoint]:
        """The checkpoints, or none if an earlier pass has used them."""
        other_layouts = set(self._marks) - {0, slot.workers}
        return [] if other_layouts or self._marks[slot.worker] else self._checkpoints

    def mark_used(self, slot: Slot) -> None:
        self._marks[slot.worker] = slot.workers

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be passed on only to a process that is being started.
        is_for_worker = get_spawning_popen() is not None
        return LoadedState, (self._checkpoints, self._marks if is_for_worker else list(self._marks))
