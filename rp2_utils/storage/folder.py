"""A folder on this machine, or on a shared file system."""

import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, TypeVar

from rp2_utils.corpus.shard import COMPONENTS
from rp2_utils.errors import AccessError, MissingFileError, storage_errors
from rp2_utils.storage.holds import lost_hold, refuse_abandoned_task
from rp2_utils.storage.retry import retry
from rp2_utils.storage.source import Body, Store, Version, fingerprint_of, level_hint

T = TypeVar("T")
# Where a mirror or an export keeps our own records.
RECORDS = ".rp2"


@dataclass(frozen=True)
class Folder(Store):
    root: Path
    # Where `scratch` makes its files, relative to the root.
    temporary: str = f"{RECORDS}/tmp"
    # Whether a run has locked the folder. `temporary` is then that run's own, and is its mark: as
    # each file is renamed from there, none can get its name once that folder is gone.
    is_held: bool = False

    @classmethod
    def at(cls, root: Path) -> "Folder":
        return cls(str(root), 0.0, 0.0, root)

    @classmethod
    def without_records(cls, root: Path) -> "Folder":
        """A folder such as the cache, whose scratch files lie beside the files that they become."""
        return replace(cls.at(root), temporary=".")

    def open_in_place(self, path: str) -> IO[bytes]:
        """Open the file itself for reading, with no copy."""
        with storage_errors(self.root / path):
            try:
                return (self.root / path).open("rb")
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                raise MissingFileError.about(path, f"no such file in {self.label}") from None
            except PermissionError:
                raise AccessError(f"{self.root / path}: permission denied. Fix its mode.") from None

    @contextmanager
    def open(self, path: str, offset: int, version: Version | None) -> Iterator[Body]:
        with self.open_in_place(path) as file:
            status = os.fstat(file.fileno())
            found = Version(str(status.st_mtime_ns), "", status.st_size)
            yield Body(file.seek(offset), found, iter(lambda: file.read(1 << 20), b""))

    def walk(self, folder: str) -> Iterator[str]:
        # os.walk would silently skip a folder that it cannot read.
        with storage_errors(self.root / folder):
            if not (self.root / folder).is_dir():
                return
            with os.scandir(self.root / folder) as entries:
                found = sorted((one.name, one.is_dir() and not _leads_up(one)) for one in entries)
        for name, is_folder in found:
            path = f"{folder}/{name}".lstrip("/")
            yield from self.walk(path) if is_folder else [path]

    def stamp(self, path: str) -> list[int] | None:
        with storage_errors(self.root / path), suppress(FileNotFoundError, NotADirectoryError):
            status = (self.root / path).stat()
            return [status.st_size, status.st_mtime_ns]
        return None

    def fingerprint(self, path: str) -> list[int] | None:
        with (
            storage_errors(self.root / path),
            suppress(MissingFileError),
            self.open_in_place(path) as file,
        ):
            return fingerprint_of(file, path)
        return None

    def retry(self, what: str, attempt: Callable[[], T], *_: Any, **__: Any) -> T:
        """Try once, with no throttle: a folder's faults do not pass with time."""
        return retry(what, attempt, 0.0)

    def size(self, path: str) -> int | None:
        stamp = self.stamp(path)
        return stamp[0] if stamp else None

    @contextmanager
    def scratch(self) -> Iterator[IO[bytes]]:
        path = self.root / self.temporary / f".{uuid.uuid4().hex}.tmp"
        self.check_held()
        with storage_errors(self.root):
            if not self.is_held:
                path.parent.mkdir(parents=True, exist_ok=True)
            try:
                with path.open("w+b") as file:
                    yield file
            finally:
                path.unlink(missing_ok=True)

    def put(self, path: str, file: IO[bytes]) -> None:
        """Rename `file` to `path`. It must be a named file on the same disk, as from `scratch`."""
        with storage_errors(self.root / path):
            file.flush()
            os.fsync(file.fileno())
            self.check_held()
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(file.name, self.root / path)

    def delete(self, path: str) -> None:
        self.check_held()
        with storage_errors(self.root / path):
            (self.root / path).unlink(missing_ok=True)

    def check_held(self) -> None:
        refuse_abandoned_task(self.label)
        if self.is_held and self.stamp(self.temporary) is None:
            raise lost_hold(
                self.label,
                "it was removed, another run has taken it over, or the workers have a disk of "
                "their own at that path",
            )

    def holds_corpus(self) -> bool:
        """Whether it is a mirror or an export, even an unfinished one."""
        names = (*COMPONENTS, RECORDS, "manifest.json")
        return any(os.path.exists(self.root / name) for name in names)

    def hint(self) -> str:
        # wget -x puts the corpus three folders down.
        below = (
            path.relative_to(self.root).as_posix() + "/"
            for depth in range(4)
            for path in self.root.glob("*/" * depth + "documents/20??-??")
        )
        return level_hint(self.label, below)


def _leads_up(entry: os.DirEntry[str]) -> bool:
    """Whether the entry is a link to one of its own parents, which would make a walk endless."""
    path = Path(entry.path)
    return entry.is_symlink() and path.parent.resolve().is_relative_to(path.resolve())
