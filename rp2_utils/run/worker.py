"""The program that each process of a pool runs."""

import fcntl
import os
import pickle
import signal
import subprocess
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from rp2_utils.errors import Rp2Error
from rp2_utils.run.packed_tasks import receive_item
from rp2_utils.storage.read_ahead import in_thread


def serve() -> None:
    """Run tasks from the parent for ever. The arguments are the descriptors of two sockets."""
    connection, inbox = Connection(int(sys.argv[1])), SimpleQueue[Any]()
    os.set_inheritable(connection.fileno(), False)
    # A step may fork. Its child must not keep the socket open, even if it leaves our process group.
    os.register_at_fork(after_in_child=connection.close)
    kill_when_closed(int(sys.argv[2]), -os.getpgrp())
    in_thread(_receive, connection, inbox)
    while True:
        task, item = inbox.get()
        try:
            reply = pickle.dumps((task(item), None))
        except Exception as error:
            reply = pickle.dumps((None, portable(error)))
        sys.stdout.flush()
        connection.send_bytes(reply)


def ending(status: int) -> str:
    """How a process ended, in words."""
    return f"with status {status}" if status >= 0 else f"by signal: {signal.strsignal(-status)}"


def end_group_after(leader: "subprocess.Popen[bytes]") -> int:
    """Wait for a process, kill what is left of its group, and return its exit status."""
    status = leader.wait()
    # Its id is given to no other process while its group has members.
    with suppress(ProcessLookupError, PermissionError):  # macOS gives the second for zombies
        os.killpg(leader.pid, signal.SIGKILL)
    return status


def kill_when_closed(lifeline: int, target: int) -> None:
    """Have the kernel kill a process when the socket's other end closes, or a group if negative.

    No thread of ours could do it while a step holds the GIL, as in a regular expression.
    """
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, target)
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _receive(connection: Connection, inbox: SimpleQueue[Any]) -> None:
    """Queue each item as it arrives, and start its transfers. Ends the process with its parent."""
    task = prefetcher = None
    while True:
        try:
            new_task, pickled_item = receive_item(connection)
        except (EOFError, OSError):
            os.killpg(0, signal.SIGKILL)
        try:
            if new_task:
                task, prefetcher = new_task.load()
            item = pickle.loads(pickled_item)
            if prefetcher:
                prefetcher.prefetch(item)
            inbox.put((task, item))
        except Exception as error:
            inbox.put((_raise, error))


def _raise(error: Exception) -> None:
    raise error


def portable(error: Exception) -> Exception:
    """The error with its traceback as a note, or a stand-in if it cannot be pickled."""
    trace = "".join(traceback.format_exception(error))
    if not isinstance(error, Rp2Error) or error.__cause__:
        error.add_note(f"In a worker:\n{trace}")
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(trace)
    return error
