"""One rank's share of a job, and the lock that tells a second process who holds a folder."""

import errno
import fcntl
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Self, TypeVar, cast

import filelock

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import StorageError, storage_errors
from rp2_utils.options.parsed import Options
from rp2_utils.run.allocation import SLURM, Allocation
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.source import Store

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)

S = TypeVar("S", bound=Store)


@dataclass(frozen=True)
class RankShare:
    """The shards of one rank: every `world_size`th, so that the large ones are spread evenly."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def of(cls, options: Options) -> Self:
        if options.scheduler == SLURM:
            Allocation.current()  # refuses srun's copies of the command, before they fight for DEST
        return cls(options.rank or 0, options.world_size or 1)

    def __str__(self) -> str:
        return f"{self.rank}-of-{self.world_size}"

    def shards(self, selection: Selection) -> Iterator[Shard]:
        return islice(selection, self.rank, None, self.world_size)

    def has(self, shard: Shard, selection: Selection) -> bool:
        return selection.position(shard) % self.world_size == self.rank

    def count(self, selection: Selection) -> int:
        return len(range(self.rank, len(selection), self.world_size))

    @contextmanager
    def lock(self, store: S) -> Iterator[S]:
        """Lock this rank's part of a folder, and give the rank its own temporary folder there.

        A bucket has no locks, and is yielded as it is.
        """
        if isinstance(store, Folder):
            with holding(store, f"{RECORDS}/ranks/{self}") as held:
                yield cast(S, held)
        else:
            yield store


@contextmanager
def holding(folder: Folder, place: str) -> Iterator[Folder]:
    """Lock the subfolder `place`. Yields the folder, set to keep its temporary files there."""
    own = folder.root / place
    with ExitStack() as stack:
        with storage_errors(folder.root):
            own.mkdir(parents=True, exist_ok=True)
            kind: type[filelock.BaseFileLock] = filelock.FileLock
            cure = "Wait for it to finish, or end it."
            if not _has_flock(own / "holder"):
                kind = filelock.SoftFileLock
                cure += (
                    " This file system has no flock, so a killed job leaves its lock behind. If "
                    f"that process is gone, delete {own / 'lock'} and run the same command again."
                )
            try:
                stack.enter_context(kind(own / "lock", timeout=0.5))
            except filelock.Timeout:
                holder = (own / "holder").read_text() or "another process"
                raise StorageError(f"{folder.label} is being written by {holder}. {cure}") from None
            (own / "holder").write_text(f"process {os.getpid()} on {socket.gethostname()}")
        # Remove what a killed run or worker left behind.
        shutil.rmtree(own / "tmp", ignore_errors=True)
        stack.callback(shutil.rmtree, own / "tmp", ignore_errors=True)
        yield replace(folder, temporary=f"{place}/tmp")


def _has_flock(path: Path) -> bool:
    """Whether the file system supports flock.

    We must ask, because without it some versions of filelock fail, some wait, and some quietly use
    a lock file.
    """
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True
