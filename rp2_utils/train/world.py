"""Which of all ranks' workers this process is."""

import os
import sys
from types import FrameType

from msgspec import Struct

from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options


class Slot(Struct, frozen=True, order=True):
    rank: int
    world_size: int
    worker: int
    workers: int

    @property
    def index(self) -> int:
        # Neighbours are on different ranks, so a remainder is spread evenly over them.
        return self.worker * self.world_size + self.rank

    @property
    def count(self) -> int:
        return self.world_size * self.workers


def process_group() -> tuple[int, int] | None:
    """The rank and world size of `torch.distributed`, if it is running."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None


def launcher() -> tuple[int, int]:
    """The rank and world size that torchrun and its like put in the environment."""
    given = {name: os.environ.get(name.upper()) or None for name in ("rank", "world_size")}
    try:
        options = Options.parse(given, given)
    except UsageError as error:
        raise UsageError(f"in the environment's RANK and WORLD_SIZE: {error}") from None
    return options.rank or 0, options.world_size or 1


def loader_worker() -> tuple[int, int] | None:
    """This DataLoader worker's number and their count, or None outside one."""
    data = sys.modules.get("torch.utils.data")
    info = data.get_worker_info() if data else None
    return (info.id, info.num_workers) if info else None


def is_divided_by_accelerate() -> bool:
    """Whether the caller is a loader that Accelerate prepared, and which divides rows by rank.

    Such a loader reads on the first rank and hands batches out, or else reads everything on every
    rank and keeps a share. It tells the dataset nothing, so the call stack is the only evidence.
    A forked worker has its parent's stack.
    """
    module = sys.modules.get("accelerate.data_loader")
    frame: FrameType | None = sys._getframe()
    while module and frame:
        if frame.f_globals is vars(module):
            caller = frame.f_locals.get("self")
            if issubclass(type(caller), (module.DataLoaderDispatcher, module.IterableDatasetShard)):
                return True
        frame = frame.f_back
    return False
