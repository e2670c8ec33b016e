"""The program of each Slurm task: it keeps one Dask worker running until its input ends.

Dask's own nanny would also replace a dead worker. But it opens a port, takes as much memory as an
idle worker, and leaves behind the processes that a step has started.
"""

import asyncio
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from rp2_utils.run.worker import ending, kill_when_closed
from rp2_utils.storage.read_ahead import in_thread

DASK_SETTINGS: dict[str, object] = {
    # These take CPU time, for a dashboard that is not there.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
}
# How many seconds a worker may take to reach the scheduler.
_JOIN_SECONDS = 120


def python_calling(function: str) -> list[str]:
    """The command that calls a function of this module, with the module path of this process."""
    code = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as task; task.{function}()"
    return [sys.executable, "-P", "-c", code, *sys.path]


def supervise() -> None:
    """Start a worker, and another whenever one dies. Give up if one cannot join the cluster."""
    try:
        invitation = pickle.load(sys.stdin.buffer)
    except EOFError:  # the job ended before this task began
        return
    in_thread(_exit_at_end_of_input)
    while True:
        has_joined, status = _run_worker(invitation)
        news = f"a worker on {socket.gethostname()} ended {ending(status)}"
        if not has_joined:
            sys.exit(f"{news} before it had joined the job")
        print(f"{news}, and is being replaced", file=sys.stderr, flush=True)


def _exit_at_end_of_input() -> None:
    while os.read(0, 1):
        pass
    os._exit(0)


def _run_worker(invitation: bytes) -> tuple[bool, int]:
    """Wait for a new worker to end. Returns whether it had joined, and its exit status."""
    # Left alone, each of a node's workers would start a thread for each of its CPUs.
    threads = {
        "OPENBLAS_NUM_THREADS": "1",
        "POLARS_MAX_THREADS": os.environ.get("SLURM_CPUS_PER_TASK", "1"),
    }
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            ours.sendall(pickle.dumps(invitation))
            worker = subprocess.Popen(
                python_calling("work"),
                stdin=theirs.fileno(),
                env={**threads, **os.environ},
                process_group=0,
            )
            kill_when_closed(theirs.fileno(), -worker.pid)
        # It is not reaped yet, so that its id stays taken until its group has ended.
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        os.killpg(worker.pid, signal.SIGKILL)
        has_joined = False
        with suppress(OSError):
            has_joined = bool(ours.recv(1, socket.MSG_DONTWAIT))
    return has_joined, worker.wait()


def work() -> None:
    """Be a Dask worker. Standard input is a socket to `supervise`, with whose end we are killed."""
    import dask
    import distributed
    from distributed.comm import get_address_host
    from distributed.utils import get_ip

    address, security = pickle.loads(pickle.load(sys.stdin.buffer))
    supervisor = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # so that a step that reads it does not hang
    dask.config.set(DASK_SETTINGS)
    # The driver reports what matters, and a thousand workers would each report every lost peer.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)

    class Worker(distributed.Worker):
        def start_http_server(self, *_: object, **__: object) -> None:
            """Start none. Dask has no setting for this, and its HTTP pages ask for no key."""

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
            os.write(supervisor, b"!")
            await worker.finished()
        os._exit(1)  # a task that is still running must not keep us

    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]  # as we end by a kill
    asyncio.run(serve())
