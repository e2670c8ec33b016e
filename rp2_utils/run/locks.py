"""Holding a folder, so that a second process is told who has it."""

import errno
import fcntl
import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import filelock

from rp2_utils.errors import StorageError, storage_errors
from rp2_utils.storage.folder import Folder

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def _has_flock(path: Path) -> bool:
    """Versions of filelock differ without it: they fail, wait, or quietly use a lock file."""
    with path.open("a+") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True


@contextmanager
def holding(folder: Folder, place: str) -> Iterator[Folder]:
    """Lock `place` within the folder. The result keeps its temporary files there."""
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
        # What a killed run or worker left behind.
        shutil.rmtree(own / "tmp", ignore_errors=True)
        stack.callback(shutil.rmtree, own / "tmp", ignore_errors=True)
        yield replace(folder, temporary=f"{place}/tmp")
