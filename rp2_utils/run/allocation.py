"""The Slurm allocation that this process is in, and the workers that fit in it.

Slurm is asked, since the environment misleads: it keeps the variables of the job that submitted
this one, and still counts nodes that have been lost.
"""

import math
import os
import re
import subprocess
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

from rp2_utils.errors import Rp2Error, UsageError

# The value of `scheduler` that asks for a cluster in the allocation.
SLURM = "slurm"
# How much of its share of the memory a worker takes by default. Dask and the driver need the rest.
_SHARE_OF_MEMORY = 0.75
# Without --memory, a task starts no more workers than can have this much each.
_SHARE_BYTES = 10**9
# What the default leaves the command on its own node, or half of the node's memory if that is less.
_COMMAND_BYTES = 2 * 10**9


@dataclass(frozen=True)
class Node:
    name: str
    cpus: int
    bytes: int  # 0 if Slurm sets no limit
    tasks: int = 1


@dataclass(frozen=True)
class Allocation:
    nodes: tuple[Node, ...]
    cpus_per_task: int
    has_gpus: bool
    has_gpus_per_task: bool
    # If so, `nodes` are those of one component.
    is_heterogeneous: bool

    @classmethod
    def current(cls, without: Collection[str] = ()) -> Self:
        """The nodes that the job has now, apart from those named in `without`."""
        check_environment()
        job = _description(os.environ["SLURM_JOB_ID"])
        nodes = [node for node in _nodes_in(job) if node.name not in without]
        cpus_per_task = _number_in(job, r"^ +NumNodes=.* CPUs/Task=(\d+)") or 1
        has_gpus = bool(re.search(r"^ +Nodes=.* GRES\w*=\S*gpu", job, re.M))
        has_gpus_per_task = bool(re.search(r"^ +TresPerTask=\S*gpu", job, re.M))
        is_heterogeneous = bool(re.search(r"^ +HetJobIdSet=", job, re.M))
        placed = _with_tasks(nodes, job, cpus_per_task)
        return cls(placed, cpus_per_task, has_gpus, has_gpus_per_task, is_heterogeneous)

    @property
    def tasks(self) -> int:
        return sum(node.tasks for node in self.nodes)

    @property
    def is_one_machine(self) -> bool:
        """Whether this process and all tasks are on one machine."""
        return [node.name for node in self.nodes] == [os.environ.get("SLURMD_NODENAME")]

    @property
    def fills_nodes(self) -> bool:
        """Whether each task has a node to itself, and so starts a worker for each of its CPUs.

        Not with GPUs, since a step's model would be loaded onto the same one many times.
        """
        return self.tasks == len(self.nodes) and not self.has_gpus

    def workers_on(self, node: Node, memory: int | None) -> int:
        """How many workers the node's tasks start in all, if each is to have this much memory."""
        if not self.fills_nodes:
            return node.tasks
        share = memory / _SHARE_OF_MEMORY if memory else _SHARE_BYTES
        return max(1, min(node.cpus, int(node.bytes / share))) if node.bytes else node.cpus

    def worker_bytes(self, memory: int | None) -> int | None:
        """The smallest share of a node's memory that a worker has. None if there is no limit."""
        shares = (node.bytes // self.workers_on(node, memory) for node in self.nodes)
        return min(shares) or None

    def default_worker_bytes(self) -> int:
        """What each worker may take without --memory, if there is a limit."""

        def for_workers(node: Node) -> float:
            has_command = node.name == os.environ.get("SLURMD_NODENAME")
            left = max(node.bytes - _COMMAND_BYTES, node.bytes / 2) if has_command else node.bytes
            return min(left, node.bytes * _SHARE_OF_MEMORY)

        return int(min(for_workers(node) / self.workers_on(node, None) for node in self.nodes))


def check_environment() -> None:
    """Refuse a process that cannot start a cluster of its own."""
    if "SLURM_JOB_ID" not in os.environ:
        raise UsageError(
            "scheduler slurm works inside a Slurm allocation, and SLURM_JOB_ID is not set. "
            "Run the command under sbatch or salloc, or use --workers on one machine."
        )
    if os.environ.get("SLURM_PROCID", "0") != "0":
        raise UsageError(
            "scheduler slurm starts its own workers, but srun has started the command once in "
            "each task. Run it with no srun before it."
        )


def _description(job_id: str) -> str:
    # The id of an array's last task also names the whole array.
    records = re.split(r"^(?=JobId=)", _scontrol("--details", "show", "job", job_id), flags=re.M)
    job = next((one for one in records if one.startswith(f"JobId={job_id} ")), "")
    if not re.search(r"^ +Nodes=\S+ CPU_IDs=", job, re.M):
        raise UsageError(
            f"scheduler slurm: Slurm lists no nodes for job {job_id}, which SLURM_JOB_ID names. "
            "Run the command in a job that is running."
        )
    return job


def _nodes_in(job: str) -> list[Node]:
    nodes = []
    for names, ids, mebibytes in re.findall(r"^ +Nodes=(\S+) CPU_IDs=(\S+) Mem=(\d+)", job, re.M):
        spans = re.findall(r"(\d+)(?:-(\d+))?", ids)
        cpus = sum(int(last or first) - int(first) + 1 for first, last in spans)
        # A site that does not schedule memory allocates none, so what was asked for counts.
        size = int(mebibytes) << 20 or _asked(job, "Node") or _asked(job, "CPU") * cpus
        nodes += [Node(name, cpus, size) for name in _scontrol("show", "hostnames", names).split()]
    return nodes


def _asked(job: str, each: str) -> int:
    """The bytes that the job asked for, for each "Node" or "CPU", or 0."""
    found = re.search(rf"^ +MinCPUsNode=.* MinMemory{each}=([\d.]+)([MGT])", job, re.M)
    return int(float(found[1]) * 1024 ** (2 + "MGT".index(found[2]))) if found else 0


def _with_tasks(nodes: list[Node], job: str, cpus_per_task: int) -> tuple[Node, ...]:
    """Deal the job's tasks to the nodes in turn, as srun's cyclic distribution does."""
    # This variable reads like "64(x19),32", and tells what the job had before it lost any node.
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
    cpus = [node.cpus for node in nodes]
    at_start = [int(number) for number, times in found for _ in range(int(times or 1))] or cpus
    on_each = _number_in(job, r"^ +Socks/Node=.* NtasksPerN:B:S:C=(\d+)")
    asked = _number_in(job, r"^ +NumNodes=.* NumTasks=(\d+)")
    if asked > len(at_start):
        total = math.ceil(asked * min(1, sum(cpus) / sum(at_start)))
    else:
        total = len(nodes) * (on_each or 1)
    room = [max(1, min(count // cpus_per_task, on_each or count)) for count in cpus]
    turns = sorted((turn, place) for place, most in enumerate(room) for turn in range(most))
    tasks = Counter(place for _, place in turns[: max(total, len(nodes))])
    return tuple(replace(node, tasks=tasks[place]) for place, node in enumerate(nodes))


def _number_in(job: str, pattern: str) -> int:
    found = re.search(pattern, job, re.M)
    return int(found[1]) if found else 0


def _scontrol(*words: str) -> str:
    try:
        done = subprocess.run(["scontrol", *words], capture_output=True, errors="replace")
    except OSError as error:
        raise not_on_path("scontrol", error) from None
    if done.returncode:
        raise Rp2Error(
            f"scheduler slurm: `scontrol {' '.join(words)}` failed: {done.stderr.strip()}. Run the "
            "same command again in a running job, once Slurm answers."
        )
    return done.stdout


def not_on_path(program: str, error: OSError) -> UsageError:
    return UsageError(f"scheduler slurm cannot run {program}: {error.strerror}. Put Slurm on PATH.")
