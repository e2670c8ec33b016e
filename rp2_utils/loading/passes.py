"""What a training stream and its DataLoader workers know of each other's passes."""

import ctypes
import multiprocessing
import os
from multiprocessing.context import get_spawning_popen
from typing import Any

from rp2_utils.loading.world import MOST_WORKERS

# An endless stream may start again from one position until a worker has taken this many rows.
MOST_REPEATED_ROWS = 2048


class Taken(ctypes.Structure):
    """How many rows a worker has taken in all its passes from the position with this key."""

    _fields_ = (("position", ctypes.c_uint64), ("rows", ctypes.c_uint64))


class _Shared(ctypes.Structure):
    _fields_ = (
        ("epoch", ctypes.c_uint64),
        ("loads", ctypes.c_uint64),
        ("restarts_at_checkpoint", ctypes.c_bool),
        ("early_loader", ctypes.c_uint64),
        ("taken", Taken * MOST_WORKERS),
        ("resuming", ctypes.c_uint64 * MOST_WORKERS),
    )


class Passes:
    """Values in shared memory, since workers have copies of the stream, and may outlive a pass.

    `shared` has:
        epoch: The epoch of the next pass.
        loads: How often a state was loaded outside the workers.
        restarts_at_checkpoint: Whether a pass from the loaded state, if cut short, starts again.
        early_loader: The `id` of a loader that began a pass for its `state_dict()`, or 0.
        taken: A `Taken` for each worker.
        resuming: For each worker in an unfinished pass from its loader's state, 1 + the epoch that
            was set. For any other, 0.
    """

    def __init__(self, shared: Any = None, owner: int | None = None) -> None:
        if not isinstance(shared, _Shared):
            content, shared = shared or b"", multiprocessing.RawValue(_Shared)
            ctypes.memmove(ctypes.byref(shared), content, len(content))
        self.shared, self._owner = shared, owner or os.getpid()

    def make_own(self) -> None:
        """Stop sharing with the parent process, whose other children may be other ranks."""
        if self._owner != os.getpid():
            self.shared, self._owner = Passes(bytes(self.shared)).shared, os.getpid()

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.shared.epoch:
            self.shared.epoch, self.shared.restarts_at_checkpoint = epoch, False
            self.forget_resuming()

    def taken_from(self, position: int, worker: int) -> Taken:
        """The worker's count, which starts again if its last pass began at another position."""
        taken: Taken = self.shared.taken[worker]
        if taken.position != position:
            taken.position, taken.rows = position, 0
        return taken

    @property
    def is_resume_cut_short(self) -> bool:
        """Whether a pass from a loader's state was left unfinished, with this epoch set."""
        return self.shared.epoch + 1 in self.shared.resuming[:]

    def forget_resuming(self) -> None:
        ctypes.memset(self.shared.resuming, 0, ctypes.sizeof(self.shared.resuming))

    def forget_taken(self) -> None:
        ctypes.memset(self.shared.taken, 0, ctypes.sizeof(self.shared.taken))
        self.forget_resuming()

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be passed on only to a process that is being started.
        if get_spawning_popen() is None:
            return Passes, (bytes(self.shared),)
        return Passes, (self.shared, self._owner)
