"""Local copies of a source's files."""

import hashlib
import io
from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, Any, TypeVar, cast

from rp2_utils.storage.absent_files import explaining_absence
from rp2_utils.storage.fetch import Transfer, without_plain_encodings
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.retry import Watcher
from rp2_utils.storage.source import (
    Source,
    scratch_errors,
    sha256_of,
    temporary_file,
)
from rp2_utils.timing import WAITING, spent

T = TypeVar("T")


def local_copy(source: Source, path: str, watcher: Watcher | None = None) -> IO[bytes]:
    """The file itself if it is in a folder, or else a nameless copy. The caller closes it."""
    with explaining_absence(source, path), scratch_errors(), ExitStack() as on_error:
        if isinstance(source, Folder):
            return source.open_in_place(path)
        file = on_error.enter_context(temporary_file())
        with spent(WAITING):
            Transfer(source, path, file, watcher).run()
        on_error.pop_all()
        return file


def with_file(source: Source, path: str, use: Callable[[IO[bytes]], T]) -> T:
    """Call `use` on a local copy of the file."""
    with local_copy(source, path) as file:
        return use(file)


def sha256_at(source: Source, path: str) -> str:
    """A file's SHA-256. A remote one is hashed as it comes, since it may not fit in TMPDIR."""
    if not isinstance(source, Folder):
        transfer = Transfer(source, path, cast(IO[bytes], sink := _Hashing()))
        with explaining_absence(source, path), spent(WAITING):
            encoding = transfer.fetch()
        if not without_plain_encodings(encoding):
            return sink.hash.hexdigest()
    return with_file(source, path, sha256_of)


class _Hashing(io.RawIOBase):
    """Stands in for the file of a transfer, which only appends to it or empties it."""

    def __init__(self) -> None:
        self.hash, self._size = hashlib.sha256(), 0

    def write(self, data: Any) -> int:
        self.hash.update(data)
        self._size += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return offset if whence == io.SEEK_SET else self._size

    def truncate(self, size: int | None = None) -> int:
        self.hash, self._size = hashlib.sha256(), 0
        return 0
