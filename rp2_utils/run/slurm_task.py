"""The program of each Slurm task: it keeps its Dask workers running until its input ends.

Dask's own nanny would also replace a dead worker. But it opens a port, takes as much memory as an
idle worker, and leaves behind the processes that a step has started.
"""

import asyncio
import logging
import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from rp2_utils.run.cores import environment_with_threads, usable_cores
from rp2_utils.run.worker import end_group_after, ending, kill_when_closed
from rp2_utils.storage.read_ahead import in_thread

DASK_SETTINGS: dict[str, object] = {
    # These take CPU time, for a dashboard that is not there.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}
# How many seconds a worker may take to reach the scheduler.
_JOIN_SECONDS = 120
# How many signs of life a worker gives within the time after which the scheduler drops it.
_SIGNS = 10


class Invitation(NamedTuple):
    """What the driver tells each task."""

    # The scheduler's address and keys. They are pickled, so that a task needs no Dask to pass them.
    access: bytes
    # For each node, the workers of one task, and the CPUs of one worker.
    shares: dict[str, tuple[int, int]]
    # The scheduler drops a worker that is silent for this many seconds. None means never.
    patience: float | None


def python_calling(function: str) -> list[str]:
    """The command that calls a function of this module, with the module path of this process."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as task; task.{function}()"
    return [sys.executable, "-P", "-c", code, *sys.path]


def supervise() -> None:
    """Start the workers, and replace each that dies. Give up on one that cannot join the job."""
    try:
        invitation: Invitation = pickle.load(sys.stdin.buffer)
    except EOFError:  # the job ended before this task began
        return
    in_thread(_exit_at_end_of_input)
    workers, cpus = invitation.shares[os.environ["SLURMD_NODENAME"]]
    threads = min(cpus, usable_cores() // workers)
    for keeper in [in_thread(_keep_worker, invitation, threads) for _ in range(workers)]:
        keeper.result()
    sys.exit(1)


def _exit_at_end_of_input() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


def _keep_worker(invitation: Invitation, threads: int) -> None:
    has_joined = True
    while has_joined:
        has_joined, fate = _run_worker(invitation, threads)
        then = ", and is being replaced" if has_joined else " before it had joined the job"
        sys.stderr.write(f"a worker on {socket.gethostname()} {fate}{then}\n")
        sys.stderr.flush()


def _run_worker(invitation: Invitation, threads: int) -> tuple[bool, str]:
    """Wait for a new worker to end. Returns whether it had joined, and what became of it."""
    ours, theirs = socket.socketpair()
    signs, their_signs = socket.socketpair()
    with ours, signs:
        with theirs, their_signs:
            ours.sendall(pickle.dumps((invitation, their_signs.fileno())))
            worker = subprocess.Popen(
                python_calling("work"),
                stdin=theirs.fileno(),
                pass_fds=[their_signs.fileno()],
                env=environment_with_threads(threads),
                process_group=0,
            )
            kill_when_closed(theirs.fileno(), -worker.pid)
        status = in_thread(end_group_after, worker)
        has_joined = bool(signs.recv(1))
        if _falls_silent(signs, invitation.patience):
            worker.kill()
            status.result()
            return has_joined, f"was frozen or cut off for {invitation.patience:g} s"
        return has_joined, f"ended {ending(status.result())}"


def _falls_silent(signs: socket.socket, patience: float | None) -> bool:
    """Listen until the worker ends, or until its signs of life stop."""
    signs.settimeout(patience and patience / _SIGNS)
    # Waits are counted, and not seconds, since Slurm may suspend the whole job for hours.
    missed = 0
    while missed < _SIGNS:
        try:
            if not signs.recv(1024):
                return False
            missed = 0
        except TimeoutError:
            missed += 1
    return True


def work() -> None:
    """Be a Dask worker. Standard input is a socket to `supervise`, with whose end we are killed."""
    import dask
    import distributed
    from distributed.comm import get_address_host
    from distributed.utils import get_ip

    invitation, signs = pickle.load(sys.stdin.buffer)
    address, security = pickle.loads(invitation.access)
    os.set_inheritable(signs, False)
    os.dup(0)  # keeps the socket open
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a step that reads it does not hang
    dask.config.set(DASK_SETTINGS)
    # The driver reports what matters, and a thousand workers would each report every lost peer.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)

    class Worker(distributed.Worker):
        def start_http_server(self, *_: object, **__: object) -> None:
            """Start none. Dask has no setting for this, and its HTTP pages ask for no key."""

    async def give_signs(worker: Worker) -> None:
        """Tell the supervisor each time that the scheduler has answered."""
        while invitation.patience:
            await asyncio.sleep(invitation.patience / _SIGNS)
            with suppress(OSError):
                await worker.scheduler.echo()
                os.write(signs, b"!")

    async def serve() -> None:
        worker = Worker(
            address,
            security=security,
            host=get_ip(get_address_host(address)),  # only the side that faces the scheduler
            nthreads=1,
            memory_limit=0,  # or Dask would pause a worker that nears it, and wait for ever
            death_timeout=_JOIN_SECONDS,
        )
        try:
            await worker
        except Exception as error:
            cause = error.__cause__ or error
            print(f"{socket.gethostname()} cannot join {address}: {cause}", file=sys.stderr)
        else:
            os.write(signs, b"!")
            signalling = asyncio.create_task(give_signs(worker))
            await worker.finished()
            signalling.cancel()
        os._exit(1)  # a task that is still running must not keep us

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # as we end by a kill
    asyncio.run(serve())
