"""Learning which files a step reads and writes, by watching it run.

A file that it writes, such as its log, is no input. Each is marked in the cache before it is
written, so that other workers, a rerun after a kill, and later jobs with the same step all know.
A file that it only creates, as a download does, gets no mark, so it counts for later work.
"""

import fcntl
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from rp2_utils.cache_folder import cache_folder
from rp2_utils.digests import digest_of
from rp2_utils.steps.file_digests import stamp_of
from rp2_utils.steps.named_files import NamedFiles, Project, joined

# The number is the format version of the files in this folder of the cache.
_FOLDER = "written-files-1"
_LOG = re.compile(r".*\.log(\.\d+)?|log|log\.txt", re.IGNORECASE)
# Calls that write a file from compiled code or another process, where Python does not see it.
_UNSEEN_WRITERS = frozenset(
    {"save", "save_file", "save_model", "write_table", "write_feather", "write_parquet"}
    | {"write_csv", "write_ipc", "write_ndjson", "to_parquet", "ParquetWriter", "OSFile"}
    | {"dbm", "shelve", "lmdb", "duckdb", "h5py", "subprocess"}
)
_running = threading.local()


class WrittenFiles:
    """What one step writes, by the labels of `NamedFiles`."""

    def __init__(
        self, step_key: str, project: Project, named: NamedFiles, calls: Collection[str]
    ) -> None:
        """`calls` are the names in the step's code."""
        self._marks = cache_folder().absolute() / _FOLDER / step_key
        self._project, self._named = project, named
        self._labels = {
            os.path.realpath(path): label for label, paths in named.files.items() for path in paths
        }
        self.began = time.time()
        self._known: set[str] = set()
        # Files that the step may write unseen. One is marked if it changes while the step runs.
        # A model that changes then is more likely being trained again by another program.
        self.suspects = {
            path
            for path, label in self._labels.items()
            if not (_UNSEEN_WRITERS.isdisjoint(calls) or named.is_of_a_model(label))
        }

    def __contains__(self, label: str) -> bool:
        folder = self._named.found_in.get(label)
        return (
            bool(_LOG.fullmatch(os.path.basename(label)))
            or self._is_marked(label)
            or (folder is not None and self._is_marked(_kind_in(folder, label)))
        )

    def add(self, labels: Iterable[str]) -> None:
        """Take in what an earlier run has learnt, perhaps on another machine."""
        self._known.update(labels)

    def _is_marked(self, label: str) -> bool:
        return label in self._known or os.path.exists(self._marks / digest_of(label))

    @contextmanager
    def watching(self, on_read: Callable[[str], None]) -> Iterator[None]:
        """Note what this thread opens. Another one may be saving a model that the step reads."""
        _listen()
        states = {path: _state_of(path) for path in list(self.suspects)}
        _running.step, _running.states, _running.on_read = self, states, on_read
        try:
            yield
        finally:
            _running.step = None
            for path, before in states.items():
                if _state_of(path) != before:
                    self.note(path)

    def suspect(self, path: str) -> None:
        real = os.path.realpath(path)
        if real in self._labels:
            self.suspects.add(real)
            _running.states.setdefault(real, _state_of(real))

    def label_of(self, path: str) -> str | None:
        """None unless the step names the file."""
        return self._labels.get(os.path.realpath(path))

    def is_older(self, path: str) -> bool:
        """Whether the file was there, as it is now, when the job began."""
        stamp = stamp_of(path)
        return stamp is not None and stamp[-1] / 1e9 < self.began

    def note(self, path: str, appends: bool = False) -> None:
        for label in set(self._labels_of(os.path.abspath(path), appends)) - self._known:
            self._known.add(label)
            with suppress(OSError):  # without the mark, a rerun is refused and names the file
                self._marks.mkdir(parents=True, exist_ok=True)
                (self._marks / digest_of(label)).touch()

    def _labels_of(self, path: str, appends: bool) -> Iterator[str]:
        if label := self.label_of(path):
            yield label
        if is_rewritten := appends or self.is_older(path):
            yield self._project.label(path)
        for folder, label in (self._named.folders | {os.getcwd(): "."}).items():
            if Path(path).is_relative_to(folder):
                inner = joined(label, os.path.relpath(path, folder))
                if is_rewritten:
                    yield inner
                elif label not in (".", "..", "~", *self._named.models):
                    yield _kind_in(label, inner)  # there may be a file for each document


def _kind_in(folder: str, label: str) -> str:
    """What stands for all the folder's files with this one's suffix."""
    return f"{folder}/**/*{os.path.splitext(label)[1]}"


def _state_of(path: str) -> object:
    """SQLite may keep its changes in a second file for a while. A reader leaves that one empty."""
    stamp, journal = stamp_of(path), stamp_of(f"{path}-wal")
    return stamp and stamp[:3], journal[1] if journal else 0


@cache
def _listen() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in ("open", "os.rename", "sqlite3.connect"):
        return
    step, target = getattr(_running, "step", None), arguments[event == "os.rename"]
    if step is None or not isinstance(target, str | bytes | os.PathLike):
        return
    _running.step = None  # making a mark opens a file too
    try:
        flags = {"os.rename": os.O_WRONLY, "sqlite3.connect": os.O_RDWR}.get(event) or arguments[2]
        if flags & (os.O_WRONLY | os.O_TRUNC | os.O_APPEND):
            step.note(os.fsdecode(target), appends=bool(flags & os.O_APPEND))
        elif flags & os.O_RDWR:  # a database is opened so even to look things up
            step.suspect(os.fsdecode(target))
        else:
            _running.on_read(os.path.abspath(os.fsdecode(target)))
    finally:
        _running.step = step


def open_for_writing() -> set[tuple[int, int]]:
    """The device and inode of what this process is writing, such as a log opened on import."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_APPEND):
                status = os.fstat(descriptor)
                found.add((status.st_dev, status.st_ino))
    return found
