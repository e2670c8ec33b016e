"""Shards read ahead in the background, and closed as soon as they are not wanted."""

import os
from collections.abc import Hashable, Mapping
from concurrent.futures import Future, wait

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.reader import Reader
from rp2_utils.request.journal import Journal
from rp2_utils.request.spool import Spool
from rp2_utils.storage.read_ahead import in_thread
from rp2_utils.storage.retry import Watcher

# How long closing waits for threads to notice. One stalled on a socket is left to end by itself.
_GRACE = 2.0


class Prefetch:
    def __init__(self, reader: Reader, journal: Journal) -> None:
        self._reader, self._journal = reader, journal
        self._watcher, self._pid = Watcher(), os.getpid()
        self._wanted: Mapping[Hashable, Shard] = {}
        self._spools: dict[Hashable, Future[Spool]] = {}
        # The first shard is read alone, so that the first row does not wait for all the others.
        self._has_given_one = False

    def hold(self, wanted: Mapping[Hashable, Shard]) -> None:
        self._wanted = wanted
        for key in self._spools.keys() - wanted.keys():
            self._spools.pop(key).add_done_callback(_close)
        for key in wanted if self._has_given_one else ():
            self._start(key)

    def get(self, key: Hashable) -> Spool:
        """After an error, the shard is fetched afresh when it is next wanted."""
        if (future := self._start(key)).exception():
            del self._spools[key]
        elif not self._has_given_one:
            self._has_given_one = True
            self.hold(self._wanted)
        return future.result()

    def _start(self, key: Hashable) -> Future[Spool]:
        if key not in self._spools:
            arguments = (self._reader, self._wanted[key], self._journal, self._watcher)
            self._spools[key] = in_thread(Spool, *arguments)
        return self._spools[key]

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked copy has no threads to wait for
            self._watcher.cancelled.set()
            futures = list(self._spools.values())
            self.hold({})
            wait(futures, _GRACE)


def _close(future: Future[Spool]) -> None:
    if not future.exception():
        future.result().close()
