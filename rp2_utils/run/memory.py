"""The memory that each worker may use."""

from rp2_utils.errors import UsageError
from rp2_utils.options.groups import Running
from rp2_utils.run.allocation import SLURM, Allocation

# The memory of a process with its libraries loaded, and the least that leaves it room to work.
BASE_BYTES, _LEAST_BYTES = 250 * 10**6, 300 * 10**6
_DEFAULT_BYTES, _DEFAULT_WORKER_BYTES = 2 * 10**9, 500 * 10**6


def spare_bytes(running: Running) -> int:
    """How much memory each worker may use for rows."""
    # A cluster's workers come and go, and do not share a machine, so there it is for each.
    workers = 1 if running.scheduler else running.workers or 1
    memory = _within_allocation(running.memory) if running.scheduler == SLURM else running.memory
    if memory is None:
        memory = max(_DEFAULT_BYTES, _DEFAULT_WORKER_BYTES * workers)
    if memory < _LEAST_BYTES * workers:
        raise UsageError(
            f"memory: {memory / 1e6:.0f} MB is too little for {workers} worker(s), which need "
            f"{_LEAST_BYTES // 10**6} MB each. Raise --memory"
            + (", or lower --workers." if workers > 1 and memory >= _LEAST_BYTES else ".")
        )
    return memory // workers - BASE_BYTES


def _within_allocation(memory: int | None) -> int | None:
    """A worker's memory under Slurm, which kills a job that takes more than it asked for."""
    allocation = Allocation.current()
    if not (given := allocation.worker_bytes(memory)):
        return memory
    if (needed := memory or _LEAST_BYTES) > given:
        raise UsageError(
            f"memory: each worker is to have {needed / 1e6:,.0f} MB, and Slurm gives each task "
            f"{given / 1e6:,.0f} MB. Raise Slurm's --mem or --mem-per-cpu"
            + (", or lower --memory, which on a cluster is for one worker." if memory else ".")
        )
    return memory or max(_LEAST_BYTES, min(_DEFAULT_BYTES, allocation.default_worker_bytes()))
