"""Holding a folder, so that a second process is told who has it."""

import os
import shutil
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import filelock

from rp2_utils.errors import StorageError, storage_errors
from rp2_utils.transfer.folder import Folder


@contextmanager
def holding(folder: Folder, place: str) -> Iterator[Folder]:
    """Lock `place` within the folder. The result keeps its temporary files there."""
    own = folder.root / place
    with ExitStack() as stack:
        with storage_errors(folder.root):
            own.mkdir(parents=True, exist_ok=True)
            (own / "holder").touch()
            try:
                stack.enter_context(filelock.FileLock(own / "lock", timeout=0.5))
            except filelock.Timeout:
                raise StorageError(
                    f"{folder.label} is being written by {(own / 'holder').read_text()}. "
                    "Wait for it to finish, or end it."
                ) from None
            (own / "holder").write_text(f"process {os.getpid()} on {socket.gethostname()}")
        # What a killed run or worker left behind.
        shutil.rmtree(own / "tmp", ignore_errors=True)
        stack.callback(shutil.rmtree, own / "tmp", ignore_errors=True)
        yield replace(folder, temporary=f"{place}/tmp")
