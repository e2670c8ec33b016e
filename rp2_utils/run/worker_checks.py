"""What a worker on another machine must have in common with the job: its code and its folders."""

import hashlib
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from rp2_utils.corpus.shard import COMPONENTS
from rp2_utils.errors import Rp2Error, StorageError, UsageError
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import BUILD_FOLDERS

PACKAGE = Path(__file__).parents[1]
# How often, and how many seconds apart, to look for a file that another machine has written.
_LOOKS, _PAUSE = 6, 0.3


@cache
def package_digest() -> str:
    """A digest of rp2_utils' Python files.

    It is kept, so that a worker that outlives an upgrade still answers for the code that it loaded.
    """
    digest = hashlib.sha256()
    for path in sorted(PACKAGE.rglob("[!.]*.py")):
        digest.update(b"%b\0%b\0" % (bytes(path.relative_to(PACKAGE)), path.read_bytes()))
    return digest.hexdigest()


def other_package(host: str, problem: str) -> UsageError:
    return UsageError(
        f"the worker on {host} does not have the rp2_utils of this command ({problem}). Install "
        "the same one there, start that worker again, and run the same command."
    )


@dataclass(frozen=True)
class Landmark:
    """A file by which a worker can tell that a path leads to the job's folder."""

    role: str  # what the user knows the folder as
    folder: Folder
    path: str
    fingerprint: list[int] | None

    def check(self) -> None:
        for _ in looks_for(self.folder, self.path):
            if self.folder.fingerprint(self.path) == self.fingerprint:
                return
        raise StorageError(
            f"the worker on {socket.gethostname()} does not see {self.role}, {self.folder.label}, "
            f"as this command does: {self.path} is absent or different there. Put it where all "
            "machines see it at that path, then run the same command again."
        )


def landmarks_of_source(folder: Folder) -> list[Landmark]:
    """The first file of each kind, since nothing may be written in a source."""
    found = []
    for name in (*COMPONENTS, "data", *BUILD_FOLDERS):
        with suppress(Rp2Error):  # the job may have no need of a file that it cannot read
            for path in islice(folder.walk(name), 1):
                found.append(Landmark("the source", folder, path, folder.fingerprint(path)))
    return found


@contextmanager
def new_landmark(role: str, folder: Folder) -> Iterator[Landmark]:
    """A temporary file with a random name, which no copy of the folder can have."""
    with folder.scratch() as file:
        file.close()
        path = os.path.relpath(file.name, folder.root)
        yield Landmark(role, folder, path, folder.fingerprint(path))


def looks_for(folder: Folder, path: str) -> Iterator[None]:
    """Yield a few times, with pauses, for the caller to look for another machine's file.

    NFS remembers that a name was absent until its folder is opened again, so each look does that.
    """
    for _ in range(_LOOKS):
        with suppress(OSError):  # the caller's own look gives the error
            for parent in reversed(Path(path).parents):
                os.scandir(folder.root / parent).close()
        yield
        time.sleep(_PAUSE)
