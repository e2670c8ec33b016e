"""Shards read ahead in the background, and closed as soon as they are not wanted."""

import os
from collections.abc import Hashable, Mapping
from concurrent.futures import Future, wait

from rp2_utils.corpus.shard import Shard
from rp2_utils.request.journal import Journal
from rp2_utils.request.reader import Reader
from rp2_utils.request.spool import Spool
from rp2_utils.transfer.read_ahead import in_thread
from rp2_utils.transfer.retry import Watcher

# How long closing waits for threads to notice. One stalled on a socket is left to end by itself.
_GRACE = 2.0


class Prefetch:
    def __init__(self, reader: Reader, journal: Journal) -> None:
        self._journal = journal
        self._reader, self._watcher, self._pid = reader, Watcher(), os.getpid()
        self._spools: dict[Hashable, Future[Spool]] = {}

    def hold(self, wanted: Mapping[Hashable, Shard]) -> None:
        for key in self._spools.keys() - wanted.keys():
            self._spools.pop(key).add_done_callback(_close)
        for key, shard in wanted.items():
            if key not in self._spools:
                self._spools[key] = in_thread(
                    Spool, self._reader, shard, self._journal, self._watcher
                )

    def get(self, key: Hashable) -> Spool:
        """After an error, the next `hold` fetches the shard afresh."""
        future = self._spools[key]
        if future.exception():
            del self._spools[key]
        return future.result()

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked copy has no threads to wait for
            self._watcher.cancelled.set()
            futures = list(self._spools.values())
            self.hold({})
            wait(futures, _GRACE)


def _close(future: Future[Spool]) -> None:
    if not future.exception():
        future.result().close()
