"""One rank's share of a job, and its hold on the destination."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from typing import Self, TypeVar

import filelock

from rp2_utils.corpus.options import Options
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import StorageError, storage_errors
from rp2_utils.transfer.folder import RECORDS, Folder
from rp2_utils.transfer.source import Store

S = TypeVar("S", bound=Store)


@dataclass(frozen=True)
class Share:
    """Every `world_size`th shard, so that each rank gets its part of the large English ones."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(options.rank or 0, options.world_size or 1)

    def __str__(self) -> str:
        return f"{self.rank}-of-{self.world_size}"

    def shards(self, selection: Selection) -> Iterator[Shard]:
        return islice(selection, self.rank, None, self.world_size)

    def count(self, selection: Selection) -> int:
        return len(range(self.rank, len(selection), self.world_size))

    @contextmanager
    def claim(self, store: S) -> Iterator[S]:
        """The store with a temporary folder of this rank's own. A bucket needs no lock."""
        if not isinstance(store, Folder):
            yield store
            return
        place = f"{RECORDS}/ranks/{self}"
        own = store.root / place
        with ExitStack() as stack:
            with storage_errors(store.root):
                own.mkdir(parents=True, exist_ok=True)
                (own / "holder").touch()
                try:
                    stack.enter_context(filelock.FileLock(own / "lock", timeout=0.5))
                except filelock.Timeout:
                    raise StorageError(
                        f"{store.label} is being written by {(own / 'holder').read_text()}. "
                        "Wait for it to finish, or end it."
                    ) from None
                (own / "holder").write_text(f"process {os.getpid()} on {socket.gethostname()}")
            # What a killed run or worker left behind.
            shutil.rmtree(own / "tmp", ignore_errors=True)
            stack.callback(shutil.rmtree, own / "tmp", ignore_errors=True)
            yield replace(store, temporary=f"{place}/tmp")
