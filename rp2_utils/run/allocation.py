"""The Slurm allocation that this process is in, as its environment describes it."""

import os
import re
from dataclasses import dataclass
from typing import Self

from rp2_utils.errors import UsageError

# The value of `scheduler` that asks for a cluster in the allocation.
SLURM = "slurm"


@dataclass(frozen=True)
class Allocation:
    tasks: int
    cpus: int
    # Whether this process and all tasks are on one machine.
    is_one_machine: bool
    # One task's share of the fullest node's memory. None if Slurm sets no limit.
    task_bytes: int | None

    @classmethod
    def current(cls) -> Self:
        if "SLURM_JOB_ID" not in os.environ:
            raise UsageError(
                "scheduler slurm works inside a Slurm allocation, and SLURM_JOB_ID is not set. "
                "Run the command under sbatch or salloc, or use --workers on one machine."
            )
        if _number("SLURM_PROCID"):
            raise UsageError(
                "scheduler slurm starts its own workers, but srun has started the command once in "
                "each task. Run it with no srun before it."
            )
        nodes = _number("SLURM_JOB_NUM_NODES") or 1
        # Without a number of tasks, srun starts one on each node.
        tasks = _number("SLURM_NTASKS") or nodes * (_number("SLURM_NTASKS_PER_NODE") or 1)
        cpus = sum(_by_node("SLURM_JOB_CPUS_PER_NODE")) or tasks
        on_a_node = max(_by_node("SLURM_TASKS_PER_NODE"), default=1)
        of_cpus = _number("SLURM_MEM_PER_CPU") * (_number("SLURM_CPUS_PER_TASK") or 1)
        of_node = _number("SLURM_MEM_PER_NODE") // min(tasks, on_a_node)
        is_on_a_node = "SLURMD_NODENAME" in os.environ
        return cls(tasks, cpus, nodes == 1 and is_on_a_node, (of_cpus or of_node) << 20 or None)


def _number(name: str) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else 0


def _by_node(name: str) -> list[int]:
    """A number for each node, from a variable that reads like "64(x19),32"."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, ""))
    return [int(number) for number, nodes in found for _ in range(int(nodes or 1))]
