"""The files that a step is seen to read, each with the digest that it had at the first read.

A worker learns of such a file only after the work's identity is fixed. So it notes the file in the
cache, under that identity, where other workers and later runs find it.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rp2_utils.cache_folder import cache_folder
from rp2_utils.digests import digest_of
from rp2_utils.errors import storage_errors
from rp2_utils.steps.user_modules import is_users_file
from rp2_utils.storage.folder import Folder
from rp2_utils.stored.settings import InputDigests

# The number is the format version of the files in this folder of the cache.
_FOLDER = "read-files-1"
_SYSTEM = ("/proc", "/sys", "/dev", "/etc", "/run/secrets", "/usr/lib", "/usr/share")
_LIBRARY_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "RP2_CACHE", "CONDA_PREFIX")


class ReadFiles:
    """What has been read under one identity of a step, by the labels of `Project`."""

    def __init__(self, inputs: InputDigests, recorded: Mapping[str, str]) -> None:
        """`recorded` is what DEST has on record, which outlasts the cache."""
        self._notes = cache_folder().absolute() / _FOLDER / inputs.digest
        self._recorded = dict(recorded)

    def digests(self) -> dict[str, str]:
        noted = (pair for file in self._notes.glob("*.json") for pair in _noted_in(file).items())
        return dict(sorted(noted)) | self._recorded

    def first_digest(self, label: str) -> str | None:
        noted = _noted_in(self._notes / f"{digest_of(label)}.json")
        return (noted | self._recorded).get(label)

    def note(self, label: str, digest: str) -> None:
        folder = Folder.without_records(self._notes)
        with storage_errors(str(self._notes)), folder.scratch() as entry:
            entry.write(json.dumps({label: digest}).encode())
            folder.put(f"{digest_of(label)}.json", entry)


def _noted_in(file: Path) -> dict[str, str]:
    with suppress(FileNotFoundError, NotADirectoryError, ValueError):
        return dict(json.loads(file.read_bytes()))
    return {}


def is_users_data(path: str, label: str) -> bool:
    """Whether it is no code, and no file of the system, of a library or of a tool's settings."""
    others = [*_SYSTEM, *filter(None, map(os.environ.get, _LIBRARY_FOLDERS))]
    return (
        not path.endswith((".py", ".pyc"))
        and not any(part.startswith(".") or part.endswith("-info") for part in Path(label).parts)
        and not any(map(Path(path).is_relative_to, others))
        and is_users_file(Path(path))
    )
