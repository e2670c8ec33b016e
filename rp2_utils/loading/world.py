"""This process's place in a training run: its rank, and its number among a loader's workers."""

import os
import sys

from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options

MOST_WORKERS = 4096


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
