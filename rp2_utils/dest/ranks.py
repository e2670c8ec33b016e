"""One rank's share of a job, and the locks that let one run at a time write that share."""

import errno
import fcntl
import io
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path
from typing import Any, Self, TypeVar, cast

import filelock

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import MissingFileError, StorageError, storage_errors
from rp2_utils.options.groups import Running
from rp2_utils.reports import advise
from rp2_utils.run.allocation import SLURM, check_environment
from rp2_utils.storage.fetch import put_bytes
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.holds import lost_hold
from rp2_utils.storage.read_ahead import in_thread
from rp2_utils.storage.retry import Transient
from rp2_utils.storage.source import Bucket, Store
from rp2_utils.stored.codec import Damaged, decode, encode
from rp2_utils.stored.records import BucketHolder

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.ENOTSUP)
_RANKS = f"{RECORDS}/ranks"
# Without flock, a run shows that it lives by changing a file this often. After the longer time with
# no change it is taken to be dead.
_PULSE_SECONDS, _DEAD_SECONDS = 1.0, 30.0

S = TypeVar("S", bound=Store)


@dataclass(frozen=True)
class RankShare:
    """The shards of one rank: every `world_size`th, so that the large ones are spread evenly."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def of(cls, running: Running) -> Self:
        if running.scheduler == SLURM:
            check_environment()  # refuses srun's copies of the command, before they fight for DEST
        return cls(running.rank or 0, running.world_size or 1)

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

        A bucket cannot show whether an earlier run still lives, so there the later run takes over.
        """
        if isinstance(store, Folder):
            with holding(store, f"{_RANKS}/{self}") as held:
                yield cast(S, held)
        else:
            assert isinstance(store, Bucket)
            yield cast(S, replace(store, hold=_BucketHold(store, f"{_RANKS}/{self}/holder")))

    def stop_other_world_sizes(self, store: Store) -> None:
        """Take over from runs with another world size, whose locks have other names than ours."""
        for path in list(store.walk(_RANKS)):
            share, _, name = path.removeprefix(f"{_RANKS}/").partition("/")
            if name == "holder" and not share.endswith(f"-of-{self.world_size}"):
                if isinstance(store, Folder):
                    _remove_marks(store.root / _RANKS / share)
                else:
                    put_bytes(store, path, _new_bucket_mark())


class _BucketHold:
    """A run's hold on a bucket. Calling it is one attempt to check that the run still has it.

    It is taken only when the run is about to write, so that a refused command stops no other run.
    """

    def __init__(self, bucket: Bucket, path: str) -> None:
        self._bucket, self._path, self._mark = bucket, path, _new_bucket_mark()
        self.is_taken = False

    def __call__(self) -> None:
        bucket = self._bucket
        if not self.is_taken:
            bucket.try_upload(self._path, io.BytesIO(self._mark))
            self.is_taken = True
            return
        try:
            with bucket.open(self._path, 0, None) as body:
                mark = b"".join(body.chunks)
        except MissingFileError:
            cause = "it was removed, or the workers reach another store by that name"
            raise lost_hold(bucket.label, cause) from None
        if mark != self._mark:
            try:
                holder = decode(BucketHolder, mark, self._path).holder
            except Damaged:
                raise Transient(f"{self._path} came damaged") from None
            raise lost_hold(bucket.label, f"{holder} has taken it over")

    def __getstate__(self) -> dict[str, Any]:
        """Take the hold before a worker gets it. A worker must never take it: it may come late."""
        if not self.is_taken:
            self._bucket.retry(f"{self._bucket.label}/{self._path}", self)
        return vars(self)


def _this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _new_bucket_mark() -> bytes:
    return encode(BucketHolder(_this_process(), uuid.uuid4().hex))


@contextmanager
def holding(folder: Folder, place: str) -> Iterator[Folder]:
    """Lock the subfolder `place`. Yields the folder, set to keep its temporary files there."""
    own = folder.root / place
    mark = _new_mark(own)
    with ExitStack() as stack:
        with storage_errors(folder.root):
            own.mkdir(parents=True, exist_ok=True)
            has_flock = _has_flock(own / "holder")
            if not (_takes_flock(own, stack) if has_flock else _has_no_pulse(own)):
                holder = (own / "holder").read_text() or "another process"
                raise StorageError(
                    f"{folder.label} is being written by {holder}. "
                    "Wait for it to finish, or end it."
                )
            (own / "holder").write_text(_this_process())
            # Ours comes first, so that of two runs that get this far at once, at most one goes on.
            mark.mkdir()
            stack.callback(_remove_mark, mark)
            _remove_marks(own, but=mark)
        if not has_flock:
            stack.callback((ended := threading.Event()).set)
            in_thread(_beat, mark / "pulse", ended)
        yield replace(folder, temporary=f"{place}/{mark.name}", is_held=True)


def _new_mark(own: Path) -> Path:
    """A name for one run's temporary folder."""
    return own / f"tmp-{uuid.uuid4().hex}"


def _remove_marks(own: Path, but: Path | None = None) -> None:
    for mark in set(own.glob("tmp*")) - {but}:
        _remove_mark(mark)


def _remove_mark(mark: Path) -> None:
    # It is renamed first, since a task that still makes files in it would keep it from going.
    with suppress(OSError):
        shutil.rmtree(mark.rename(_new_mark(mark.parent)), ignore_errors=True)


def _takes_flock(own: Path, stack: ExitStack) -> bool:
    try:
        stack.enter_context(filelock.FileLock(own / "lock", timeout=0.5))
    except filelock.Timeout:
        return False
    return True


def _beat(pulse: Path, ended: threading.Event) -> None:
    for number in count():
        with suppress(OSError):  # a run that has lost its folder finds out when it next writes
            pulse.write_text(str(number))
        if ended.wait(_PULSE_SECONDS):
            return


def _has_no_pulse(own: Path) -> bool:
    """Watch for signs of life from an earlier run. This needs no agreement between clocks."""

    def pulses() -> set[str]:
        found = set()
        for path in own.glob("tmp-*/pulse"):
            with suppress(FileNotFoundError):
                found.add(path.read_text())
        return found

    began, first, is_told = time.monotonic(), pulses(), False
    while (now := pulses()) and (waited := time.monotonic() - began) < _DEAD_SECONDS:
        if now != first:
            return False
        if waited > 3 * _PULSE_SECONDS and not is_told:
            is_told = True
            advise(
                "%s is locked by a run that seems to have died. It is taken over after %g s.",
                *(own, _DEAD_SECONDS),
            )
        time.sleep(_PULSE_SECONDS / 4)
    return True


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
