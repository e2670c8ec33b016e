"""A pool of worker processes, each on a socket of its own.

Pools with one shared queue hang when a worker is killed while it holds the queue's lock. They
also send the task with every item, and cannot tell a worker which items it will get next.
"""

import socket
import subprocess
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import Rp2Error, storage_errors
from rp2_utils.run.cores import environment_with_threads, usable_cores
from rp2_utils.run.packed_tasks import PackedTask, send_item
from rp2_utils.run.worker import end_group_after, ending
from rp2_utils.storage.read_ahead import Prefetcher, in_thread

# The worker neither inherits our threads nor imports the user's script again.
_START = "import sys; sys.path[:] = sys.argv[3:]; from rp2_utils.run.worker import serve; serve()"
# An item whose worker dies this often is taken to be the cause.
_MOST_DEATHS = 2


def lost_worker(item: object, cause: str) -> Rp2Error:
    """The error for an item on which workers keep dying."""
    if not isinstance(item, Shard):
        return Rp2Error(
            f"a worker died ({cause}). If it ran out of memory, use fewer workers or lower "
            "--memory. Then run the same command again to continue."
        )
    return Rp2Error(
        f"{item.tag}: a worker died on this shard ({cause}). Either it ran out of memory, or a "
        "step crashed the interpreter. Leave each worker more memory, or try your steps on that "
        "shard alone with PYTHONFAULTHANDLER=1, which shows where. Finished shards are kept."
    )


class _Worker:
    def __init__(self, threads: int) -> None:
        self.items: deque[tuple[int, Any]] = deque()
        self.has_task = False
        with storage_errors("starting a worker"):
            ours, theirs = socket.socketpair()
            # Nothing is ever sent on this pair. The worker ends when our end of it closes.
            self._lifeline, their_lifeline = socket.socketpair()
            with ours, theirs, their_lifeline:
                descriptors = [theirs.fileno(), their_lifeline.fileno()]
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, *map(str, [*descriptors, *sys.path])],
                    stdin=subprocess.DEVNULL,
                    pass_fds=descriptors,
                    env=environment_with_threads(threads),
                    process_group=0,  # Ctrl-C is for the parent, which then ends its workers
                )
                self.connection = Connection(ours.detach())
        # What a dead worker forked would hold the socket open, and so hide the death.
        self._watch = in_thread(end_group_after, self.process)

    def give(self, numbered: tuple[int, Any], task: PackedTask) -> None:
        self.items.append(numbered)
        with suppress(OSError):  # a dead worker is found when its result is read
            send_item(self.connection, numbered[1], None if self.has_task else task)
        self.has_task = True

    def end(self) -> int:
        self.process.kill()
        status = self._watch.result()
        self.connection.close()
        self._lifeline.close()
        return status


class ProcessPool:
    """Workers start when they are first needed, and one that dies is replaced."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._workers: list[_Worker] = []

    def run(
        self, task: Callable[[Any], Any], items: Iterable[Any], prefetcher: Prefetcher | None
    ) -> Iterator[tuple[Any, Any]]:
        pickled = PackedTask.of((task, prefetcher))
        depth = 1 + (prefetcher.lookahead if prefetcher else 0)
        fresh, again, deaths = enumerate(items), deque[tuple[int, Any]](), Counter[int]()
        for worker in self._workers:
            worker.has_task = False
        while True:
            while self._has_room(depth) and (
                one := again.popleft() if again else next(fresh, None)
            ):
                self._least_busy().give(one, pickled)
            if not (busy := {one.connection: one for one in self._workers if one.items}):
                return
            errors = []
            for connection in wait(list(busy)):
                worker = busy[connection]  # type: ignore[index]
                try:
                    result, error = worker.connection.recv()
                except (EOFError, OSError):
                    self._workers.remove(worker)
                    status = worker.end()
                    number, item = worker.items[0]
                    deaths[number] += 1
                    if deaths[number] >= _MOST_DEATHS:
                        errors.append(lost_worker(item, f"twice, {ending(status)}"))
                    again.extend(worker.items)
                    continue
                item = worker.items.popleft()[1]
                if error is None:
                    yield item, result
                else:
                    errors.append(error)
            # Raised last, so that finished work is recorded first.
            if errors:
                raise errors[0]

    def _has_room(self, depth: int) -> bool:
        return len(self._workers) < self._size or any(len(w.items) < depth for w in self._workers)

    def _least_busy(self) -> _Worker:
        if len(self._workers) < self._size and all(worker.items for worker in self._workers):
            self._workers.append(_Worker(usable_cores() // self._size))
        return min(self._workers, key=lambda worker: len(worker.items))

    def close(self) -> None:
        while self._workers:
            self._workers.pop().end()
