"""A Dask cluster for one job: a scheduler in this process, and a worker in each Slurm task."""

import ipaddress
import logging
import pickle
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
from rp2_utils.run.allocation import Allocation
from rp2_utils.run.slurm_task import DASK_SETTINGS, python_calling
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
)
_SCHEDULER_SETTINGS = {
    # A worker gets a batch only when it is free. No batch then waits behind a slow one, or takes
    # the blame when its neighbour kills the worker.
    "distributed.scheduler.worker-saturation": 1.0,
    "distributed.scheduler.work-stealing": False,
    # It would drop a worker's copy of the task between two batches.
    "distributed.scheduler.active-memory-manager.start": False,
}
# How many seconds to wait for the first worker, and for srun to end by itself.
_START_SECONDS, _END_SECONDS = 600, 10
_LINES_KEPT = 10

log = logging.getLogger("rp2_utils")


class _Scheduler(distributed.Scheduler):
    def start_http_server(self, *_: object, **__: object) -> None:
        """Start none. Dask has no setting for this, and its HTTP pages ask for no key."""


class SlurmCluster:
    """Entering it starts the cluster, and waits for the first worker. The rest join as they can."""

    def __init__(self) -> None:
        self.allocation = Allocation.current()
        try:
            self._security = distributed.Security.temporary()
        except ImportError as error:
            raise missing_extra("scheduler slurm", "dask", error) from None
        self._said: deque[str] = deque(maxlen=_LINES_KEPT)
        self._is_ending = False
        # Slurm counts each hardware thread as a CPU, so a task on one core may have two.
        if (cpus := self.allocation.cpus) > 2 * (tasks := self.allocation.tasks):
            log.warning(
                f"Each Slurm task becomes one worker, and this allocation has {tasks:,} task(s) "
                f"for its {cpus:,} CPUs. To use them all, ask for a task for each core with "
                "--ntasks-per-node, and put no srun before the command."
            )

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._cluster = stack.enter_context(self._start_scheduler())
            self._start_workers(stack)
            deadline = time.monotonic() + _START_SECONDS
            while not self._cluster.scheduler.workers:
                if self._srun.poll() is not None or time.monotonic() > deadline:
                    raise self._failure("no worker started", "Fix that, then submit the job again")
                time.sleep(0.05)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def connect(self) -> Any:
        address = self._cluster.scheduler_address
        return distributed.Client(address, security=self._security, set_as_default=False)

    def check_running(self) -> None:
        if self._srun.poll() is not None:
            raise self._failure("all workers have ended", "Submit the job again to continue")

    def _start_scheduler(self) -> Any:
        # Each worker keeps several connections open, and the usual limit is 1,024 files.
        with suppress(ValueError, OSError):
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        host = "127.0.0.1" if self.allocation.is_one_machine else _own_address()
        options = {"host": host, "port": 0, "protocol": "tls", "security": self._security}
        with dask.config.set(DASK_SETTINGS | _SCHEDULER_SETTINGS):
            return distributed.SpecCluster(
                scheduler={"cls": _Scheduler, "options": options | {"dashboard": False}},
                security=self._security,
                silence_logs=logging.CRITICAL,
            )

    def _start_workers(self, stack: ExitStack) -> None:
        # Nothing is ever sent on this pair. If we are killed, the kernel kills srun, and Slurm
        # then kills its tasks.
        lifeline, theirs = socket.socketpair()
        stack.enter_context(lifeline)
        with theirs:
            try:
                self._srun = subprocess.Popen(
                    [*_SRUN, *python_calling("supervise")],
                    stdin=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    pass_fds=[theirs.fileno()],
                    process_group=0,  # Ctrl-C is for us, and we then end srun
                )
            except OSError as error:
                raise UsageError(
                    f"scheduler slurm cannot run srun: {error.strerror}. Put Slurm on PATH."
                ) from None
            kill_when_closed(theirs.fileno(), self._srun.pid)
        assert self._srun.stdin
        self._listening = in_thread(self._pass_on, self._srun.stderr)
        stack.callback(self._end_workers, self._srun.stdin)
        # The keys go to the tasks' standard input. Unlike arguments and variables, that shows in no
        # listing, and unlike a file, it needs no shared folder and leaves nothing behind.
        invitation = pickle.dumps((self._cluster.scheduler_address, self._security))
        with suppress(BrokenPipeError):  # srun has failed already, and its message follows
            # Pickled twice, so that a task needs no Dask to pass it on.
            pickle.dump(invitation, self._srun.stdin)
            self._srun.stdin.flush()

    def _pass_on(self, errors: IO[bytes]) -> None:
        with errors:
            for line in errors:
                if not self._is_ending and (text := line.decode(errors="replace").rstrip()):
                    self._said.append(text)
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
