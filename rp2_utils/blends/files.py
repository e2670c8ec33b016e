"""Reading pieces of a part's files: mapped from a folder, or by ranges from a bucket.

Each file is checked to be the one that was there when the part was opened.
"""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rp2_utils.errors import CorruptFileError, MissingFileError, TransferError, storage_errors
from rp2_utils.run.records import size_and_stamp
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.retry import Transient
from rp2_utils.storage.source import Bucket, Changed, Store, sha256_of

T = TypeVar("T")
# Each map holds a file descriptor, so a part keeps only so many.
_MOST_MAPS = 64
# A bucket's index files are searched in blocks of this many bytes, of which so many are kept.
_BLOCK, _MOST_BLOCKS = 1 << 16, 256
# How often to ask again when a reply is something else, such as a proxy's web page.
_TRIES = 3


class Expected(NamedTuple):
    size: int
    # None for another tool's file.
    sha256: str | None = None


class Recent(Generic[T]):
    """The values that were last used, up to a number. A pickled copy is empty."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._values: dict[Hashable, T] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        value = self._values.pop(key, None)
        self._values[key] = value = make() if value is None else value
        if len(self._values) > self._most:
            self._values.pop(next(iter(self._values)), None)
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._most,)


class Files(ABC):
    """Some files of one store. Opening them refuses any that is absent or of another size."""

    def __init__(self, store: Store, expected: Mapping[str, Expected]) -> None:
        self.store, self.expected = store, expected

    @staticmethod
    def open(store: Store, expected: Mapping[str, Expected]) -> "Files":
        if isinstance(store, Folder):
            return _MappedFiles(store, expected)
        assert isinstance(store, Bucket)
        return _BucketFiles(store, expected)

    @abstractmethod
    def read(self, path: str, start: int, stop: int) -> NDArray[np.uint8]:
        """The file's bytes from `start` up to `stop`, which must be within it."""

    @abstractmethod
    def table(self, path: str, start: int, count: int) -> Any:
        """A sequence of `count` 64-bit numbers in the file, of which only those used are read."""

    def as_file(self, path: str) -> io.RawIOBase:
        return _Seekable(self, path)

    def damaged(self, path: str, cause: str) -> CorruptFileError:
        is_ours = self.expected[path].sha256
        cure = "Run the same build again to restore it" if is_ours else "Copy or make it again"
        return CorruptFileError.about(f"{self.store.label}/{path}", f"{cause}. {cure}.")

    def _absent(self, path: str) -> CorruptFileError:
        if self.expected[path].sha256:
            return self.damaged(path, "absent, or not of the size in the manifest")
        return self._changed(path)

    def _changed(self, path: str) -> CorruptFileError:
        error = self.damaged(path, "it has changed since this TokenDataset was opened")
        return error.with_cure("open a new one if the change is meant")


class _MappedFiles(Files):
    def __init__(self, store: Folder, expected: Mapping[str, Expected]) -> None:
        super().__init__(store, expected)
        self._root, self._maps = str(store.root), Recent[NDArray[np.uint8]](_MOST_MAPS)
        # Each file's time, when it was last known to be the right one.
        self._times = {path: self._time_of(path) for path in expected}

    def read(self, path: str, start: int, stop: int) -> NDArray[np.uint8]:
        if (time := self._time_of(path)) != self._times[path]:
            # A file that was restored or copied has another time, and the same bytes.
            with storage_errors(self._root), open(f"{self._root}/{path}", "rb") as file:
                if not (checksum := self.expected[path].sha256) or sha256_of(file) != checksum:
                    raise self._changed(path)
            self._times[path] = time
        return self._maps.get((path, time), lambda: self._map(path))[start:stop]

    def table(self, path: str, start: int, count: int) -> Any:
        return self.read(path, start, start + 8 * count).view("<i8")

    def _map(self, path: str) -> NDArray[np.uint8]:
        with storage_errors(self._root):
            return np.asarray(np.memmap(f"{self._root}/{path}", np.uint8, "r"))

    def _time_of(self, path: str) -> int:
        with storage_errors(self._root), suppress(FileNotFoundError, NotADirectoryError):
            status = os.stat(f"{self._root}/{path}")
            if status.st_size == self.expected[path].size:
                return status.st_mtime_ns
        raise self._absent(path)


class _BucketFiles(Files):
    store: Bucket

    def __init__(self, store: Bucket, expected: Mapping[str, Expected]) -> None:
        super().__init__(store, expected)
        # Each file's size, and the ETag or checksum that a listing gives.
        objects = store.objects(os.path.commonprefix(list(expected)))  # noqa: RUF071
        self._listed = {path: (size, tag) for path, size, tag in objects if path in expected}
        for path, (size, _) in expected.items():
            if self._listed.get(path, (None,))[0] != size:
                raise self._absent(path)
        # For each file, the ETag of the replies that are known to be from the right one.
        self._etags: dict[str, str] = {}
        self._blocks = Recent[NDArray[np.uint8]](_MOST_BLOCKS)

    def read(self, path: str, start: int, stop: int) -> NDArray[np.uint8]:
        if start >= stop:
            return np.empty(0, np.uint8)
        name, attempt = f"{self.store.label}/{path}", partial(self._attempt, path, start, stop)
        for _ in range(_TRIES):
            try:
                etag, data = self.store.retry(name, attempt)
            except (MissingFileError, Changed):
                raise self._absent(path) from None
            # A listing and a reply may name one version differently, so a new name is looked up.
            if data is None or self._etags.get(path) != etag:
                if size_and_stamp(self.store, path) != self._listed[path]:
                    raise self._changed(path)
                self._etags[path] = etag
            if data is not None:
                return np.frombuffer(data, np.uint8)
        raise TransferError.about(name, "the replies are not of this file. Check any proxy.")

    def _attempt(self, path: str, start: int, stop: int) -> tuple[str, bytes | None]:
        """The reply's ETag, and its bytes unless they are not those of a file of the right size."""
        with self.store.open(path, start, None, stop) as body:
            if body.version.size != self.expected[path].size or body.start > start:
                return "", None
            data, position = bytearray(), body.start
            for chunk in body.chunks:  # a server may ignore the range, and send the whole file
                data += chunk[max(start - position, 0) : stop - position]
                if (position := position + len(chunk)) > stop:
                    break
        if len(data) < stop - start:
            raise Transient(f"cut after {len(data)} of {stop - start} bytes")
        return body.version.etag, bytes(data)

    def table(self, path: str, start: int, count: int) -> Any:
        def block(number: int) -> NDArray[Any]:
            first = start + number * _BLOCK
            stop = min(first + _BLOCK, start + 8 * count)
            return self._blocks.get((path, first, stop), lambda: self.read(path, first, stop))

        return _BlockTable(block, count)


class _BlockTable:
    """A sequence of 64-bit numbers, read a block at a time."""

    def __init__(self, block: Callable[[int], NDArray[Any]], count: int) -> None:
        self._block, self._count = block, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, place: int) -> int:
        number, within = divmod(range(self._count)[place], _BLOCK // 8)
        return int(self._block(number).view("<i8")[within])


class _Seekable(io.RawIOBase):
    """One of the files, for a library that wants a file object."""

    def __init__(self, files: Files, path: str) -> None:
        self._files, self._path, self._position = files, path, 0
        self._size = files.expected[path].size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._position + len(buffer), self._size)
        data = self._files.read(self._path, self._position, stop)
        buffer[: len(data)] = data.data
        self._position += len(data)
        return len(data)
