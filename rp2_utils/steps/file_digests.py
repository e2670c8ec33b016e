"""Digests of files, remembered in the cache so that an unchanged model is read only once."""

import json
import os
import time
from contextlib import suppress

from rp2_utils.cache_folder import cache_folder
from rp2_utils.digests import digest_of
from rp2_utils.errors import Rp2Error, storage_errors
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import sha256_of

# The number is the format version of the files in this folder of the cache.
_FOLDER = "file-digests-2"
# Two writes within this many seconds may get the same time: on most disks, and on those that
# keep whole seconds.
_TICK, _COARSE_TICK = 0.02, 2.0


def stamp_of(path: str) -> list[int] | None:
    """What changes with any write. A program can set the mtime back, but not the ctime."""
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    return None


def digest_of_file(path: str) -> str:
    """The start of the file's SHA-256."""
    return (sha256_of_file(path) or "unreadable")[:16]


def sha256_of_file(path: str) -> str | None:
    stamp = stamp_of(path)
    if not stamp or not os.access(path, os.R_OK):
        return None
    folder = Folder.without_records(cache_folder().absolute() / _FOLDER)
    # Machines that share the cache may each have a file of their own at this path.
    name = f"{digest_of([os.path.realpath(path), stamp[0]])}.json"
    with suppress(OSError, ValueError, TypeError):
        digest, checksum = json.loads((folder.root / name).read_bytes())
        if checksum == digest_of([stamp, digest]):
            return str(digest)
    tick = _TICK if stamp[-1] % 10**9 else _COARSE_TICK
    time.sleep(min(tick, max(0, stamp[-1] / 1e9 + tick - time.time())))
    with storage_errors(path), open(path, "rb") as file:
        digest = sha256_of(file)
    if stamp_of(path) == stamp:
        with suppress(Rp2Error), folder.scratch() as entry:  # a read-only cache only costs time
            entry.write(json.dumps([digest, digest_of([stamp, digest])]).encode())
            folder.put(name, entry)
    return str(digest)
