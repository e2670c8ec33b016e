"""A Dask cluster for one job: a scheduler in this process, and workers in the Slurm tasks."""

import ipaddress
import logging
import os
import pickle
import re
import resource
import socket
import subprocess
import time
from collections import deque
from contextlib import ExitStack, suppress
from typing import IO, Any, Self

import dask
import distributed

from rp2_utils.errors import Rp2Error, UsageError, missing_extra
from rp2_utils.reports import advise
from rp2_utils.run.allocation import Allocation, not_on_path
from rp2_utils.run.slurm_task import DASK_SETTINGS, Invitation, python_calling
from rp2_utils.run.worker import kill_when_closed
from rp2_utils.storage.read_ahead import in_thread

_SRUN = (
    "srun",
    "--job-name=rp2-workers",
    # The other workers go on after a node is lost or a task ends, whatever the site's defaults.
    *("--no-kill", "--kill-on-bad-exit=0", "--wait=0"),
    # The command itself may be running in a step that holds the allocation's CPUs.
    "--overlap",
    # Workers need our environment for their credentials, even after `sbatch --export=NONE`.
    "--export=ALL",
    "--input=all",
    "--mpi=none",
    "--mem=0",  # all of the job's
    "--distribution=cyclic",
)
# srun takes most of Slurm's variables as options. They may be those of the job that submitted this
# one, or count nodes that are lost. So it gets only those that say which job this is, and how to
# reach and run things at this site. A step has all of its job's GPUs without asking.
_KEPT = re.compile(
    r"SLURM_(JOBID|JOB_(?!NUM_NODES).*|ARRAY_.*|SUBMIT_.*|CONF.*|CLUSTERS|CLUSTER_NAME"
    r"|WORKING_CLUSTER|NODE_ALIASES|JWT|SACK_.*|SPANK_.*|CONTAINER.*|NETWORK|UMASK|DEBUG.*)"
    r"|SRUN_CONTAINER.*"
)
# These say which task gets which GPU, so they are kept if the job has asked for such a thing.
_FOR_GPUS = ("SLURM_GPU_BIND", "SLURM_GPU_FREQ", "SLURM_TRES_BIND", "SLURM_NTASKS_PER_GPU")
_FOR_GPUS_PER_TASK = ("SLURM_GPUS_PER_TASK", "SLURM_TRES_PER_TASK")
# What srun says of a node that is down before Slurm knows it. It then ends the tasks of all nodes.
_UNREACHABLE = re.compile(r"Task launch for \S+ failed on node (\S+): ")
# What srun answers to --cpu-bind=none at a site that binds no task anyway.
_NO_BINDING = "lacks support for cpu binding"
_SCHEDULER_SETTINGS = {
    # A worker gets a batch only when it is free. No batch then waits behind a slow one, or takes
    # the blame when its neighbour kills the worker.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.work-stealing": False,
    # It would drop a worker's copy of the task between two batches.
    "distributed.scheduler.active-memory-manager.start": False,
}
# How many seconds to go on with no worker, and for srun to end by itself.
_START_SECONDS, _END_SECONDS = 600, 10
_LINES_KEPT = 10

log = logging.getLogger("rp2_utils")


class _Scheduler(distributed.Scheduler):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Start none. Dask has no setting for this, and its HTTP pages ask for no key."""


class SlurmCluster:
    """Entering it starts the cluster, and waits for the first worker. The rest join as they can."""

    def __init__(self, memory: int | None) -> None:
        self._allocation, self._memory = Allocation.current(), memory
        if self._allocation.is_heterogeneous:
            raise UsageError(
                "scheduler slurm: this job is heterogeneous, and all its components but one would "
                "lie idle. Submit it as one component, with no ':' or hetjob line."
            )
        try:
            self._security = distributed.Security.temporary()
        except ImportError as error:
            raise missing_extra("scheduler slurm", "dask", error) from None
        self._said: deque[str] = deque(maxlen=_LINES_KEPT)
        self._unreachable: set[str] = set()
        self._is_ending = False
        # Slurm counts each hardware thread as a CPU, so a worker on one core may have two.
        if (cpus := sum(node.cpus for node in self._allocation.nodes)) > 2 * self.workers:
            cure = "more memory" if self._allocation.fills_nodes else "a task for each core"
            advise(
                f"This allocation has {self.workers:,} worker(s) for its {cpus:,} CPUs. Unless "
                f"your steps use the rest, ask Slurm for {cure}."
            )

    @property
    def workers(self) -> int:
        """How many there will be, once Slurm has started them."""
        allocation = self._allocation
        return sum(allocation.workers_on(node, self._memory) for node in allocation.nodes)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._cluster = stack.enter_context(self._start_scheduler())
            self._step = stack.enter_context(ExitStack())
            self._start_workers(self._step)
            while not self._cluster.scheduler.workers:
                self._check("no worker started", "Fix that, then submit the job again")
                time.sleep(0.05)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def connect(self) -> Any:
        address = self._cluster.scheduler_address
        return distributed.Client(address, security=self._security, set_as_default=False)

    def check_running(self) -> None:
        self._check("all workers have ended", "Submit the job again to continue")

    def _check(self, what: str, cure: str) -> None:
        if self._cluster.scheduler.workers:
            self._deadline = time.monotonic() + _START_SECONDS
        has_ended = self._srun.poll() is not None
        if (has_ended and not self._restart_on_fewer_nodes()) or time.monotonic() > self._deadline:
            raise self._failure(what, cure)

    def _restart_on_fewer_nodes(self) -> bool:
        """Start the workers again if srun has ended and a node is lost. Returns whether it did."""
        with suppress(TimeoutError):
            self._listening.result(_END_SECONDS)
        try:
            left = Allocation.current(without=self._unreachable)
        except Rp2Error:  # the job itself has ended, and srun has said why
            return False
        if not 0 < len(left.nodes) < len(self._allocation.nodes):
            return False
        log.warning("A node is lost, so the workers start again on the %d left.", len(left.nodes))
        self._step.close()
        self._allocation, self._is_ending = left, False
        self._start_workers(self._step)
        return True

    def _start_scheduler(self) -> Any:
        # Each worker keeps several connections open, and the usual limit is 1,024 files.
        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        host = "127.0.0.1" if self._allocation.is_one_machine else _own_address()
        options = {"host": host, "port": 0, "protocol": "tls", "security": self._security}
        try:
            with dask.config.set(DASK_SETTINGS | _SCHEDULER_SETTINGS):
                return distributed.SpecCluster(
                    scheduler={"cls": _Scheduler, "options": options | {"dashboard": False}},
                    security=self._security,
                    silence_logs=logging.CRITICAL,
                )
        except RuntimeError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            name = socket.gethostname()
            raise Rp2Error(
                f"scheduler slurm: the scheduler cannot start on {host or name}: {cause}. Check "
                f"that the name {name} leads to an address of this machine, and that it may open "
                "a port there. Then submit the job again."
            ) from None

    def _srun_command(self) -> tuple[list[str], dict[str, str]]:
        """The words and the environment that start the tasks, on the nodes that are left."""
        allocation = self._allocation
        words = [*_SRUN, f"--nodes={len(allocation.nodes)}", f"--ntasks={allocation.tasks}"]
        env = {name: value for name, value in os.environ.items() if self._is_for_srun(name)}
        if self._unreachable:
            words.append(f"--exclude={','.join(self._unreachable)}")
        if allocation.fills_nodes:  # the task's workers need all of the node's CPUs
            words.append("--cpu-bind=none")
        elif allocation.cpus_per_task > 1:
            words.append(f"--cpus-per-task={allocation.cpus_per_task}")
        return [*words, *python_calling("supervise")], env

    def _is_for_srun(self, variable: str) -> bool:
        if variable in _FOR_GPUS:
            return self._allocation.has_gpus
        if variable in _FOR_GPUS_PER_TASK:
            return self._allocation.has_gpus_per_task
        return not variable.startswith(("SLURM_", "SRUN_")) or bool(_KEPT.fullmatch(variable))

    def _invitation(self) -> Invitation:
        shares = {}
        for node in self._allocation.nodes:
            workers = self._allocation.workers_on(node, self._memory)
            shares[node.name] = workers // node.tasks, node.cpus // workers
        access = pickle.dumps((self._cluster.scheduler_address, self._security))
        return Invitation(access, shares, self._cluster.scheduler.worker_ttl)

    def _start_workers(self, stack: ExitStack) -> None:
        # Nothing is ever sent on this pair. If we are killed, the kernel kills srun, and Slurm
        # then kills its tasks.
        lifeline, theirs = socket.socketpair()
        stack.enter_context(lifeline)
        words, env = self._srun_command()
        self._deadline = time.monotonic() + _START_SECONDS
        with theirs:
            try:
                self._srun = subprocess.Popen(
                    words,
                    env=env,
                    stdin=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C is for us, and we then end srun
                )
            except OSError as error:
                raise not_on_path("srun", error) from None
            kill_when_closed(theirs.fileno(), self._srun.pid)
        assert self._srun.stdin
        self._listening = in_thread(self._pass_on, self._srun.stderr)
        stack.callback(self._end_workers, self._srun.stdin)
        # The keys go to the tasks' standard input. Unlike arguments and variables, that shows in no
        # listing, and unlike a file, it needs no shared folder and leaves nothing behind.
        with suppress(BrokenPipeError):  # srun has failed already, and its message follows
            pickle.dump(self._invitation(), self._srun.stdin)
            self._srun.stdin.flush()

    def _pass_on(self, errors: IO[bytes]) -> None:
        with errors:
            for line in errors:
                text = line.decode(errors="replace").rstrip()
                if text and not self._is_ending and not text.endswith(_NO_BINDING):
                    self._said.append(text)
                    self._unreachable.update(_UNREACHABLE.findall(text))
                    log.warning("%s", text)

    def _failure(self, what: str, cure: str) -> Rp2Error:
        with suppress(TimeoutError):
            self._listening.result(_END_SECONDS)
        status = self._srun.poll()
        how = f"has waited {_START_SECONDS} s" if status is None else f"ended with status {status}"
        said = "".join(f"\n  {line}" for line in list(self._said)) or " nothing."
        return Rp2Error(f"scheduler slurm: {what}. srun {how}, and said:{said}\n{cure}.")

    def _end_workers(self, to_tasks: IO[bytes]) -> None:
        """A task ends when its input does. One on a node that hangs is left for Slurm to kill."""
        self._is_ending = True
        with suppress(BrokenPipeError):
            to_tasks.close()
        with suppress(subprocess.TimeoutExpired):
            self._srun.wait(_END_SECONDS)
        self._srun.kill()
        self._srun.wait()


def _own_address() -> str | None:
    """The address of this machine's name. None, which leaves it to Dask, if that is of no use."""
    with suppress(OSError):
        address = socket.gethostbyname(socket.gethostname())
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return None
