"""Reading pieces of a part's files, from a folder or a bucket.

Each file is checked to be the one that was there when the part was opened.
"""

import errno
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rp2_utils.dest.records import size_and_stamp
from rp2_utils.errors import CorruptFileError, MissingFileError, TransferError, storage_error
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.retry import Transient
from rp2_utils.storage.source import Bucket, Changed, Store, sha256_of

T = TypeVar("T")
# A table of 64-bit numbers in a file, as a function from a place in it to the number there.
Table = Callable[[int], int]
# Gives the table of a file that begins at some byte, and has so many numbers.
Tables = Callable[[int, int], Table]

# A bucket's index files are searched in blocks of this many bytes, of which so many are kept.
_BLOCK, _MOST_BLOCKS = 1 << 16, 256
# How often to read when a file's times keep changing, or a reply is something else, such as a
# proxy's web page.
_TRIES = 3
# What opening or reading a file fails with once it has been removed. The last is NFS's.
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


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
            return _FolderFiles(store, expected)
        assert isinstance(store, Bucket)
        return _BucketFiles(store, expected)

    @abstractmethod
    def read(self, path: str, start: int, stop: int) -> NDArray[np.uint8]:
        """The file's bytes from `start` up to `stop`, which must be within it."""

    @abstractmethod
    def search(self, path: str, use: Callable[[Tables], T]) -> T:
        """What `use` finds in the file's tables. Only the parts that it looks at are read.

        `use` may be called more than once, and must not keep the tables.
        """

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


class _Status(NamedTuple):
    """What is kept of a file's `os.stat`, which is too large to keep for each of many files."""

    written_at: int
    changed_at: int
    inode: int

    @staticmethod
    def of(found: os.stat_result) -> "_Status":
        return _Status(found.st_mtime_ns, found.st_ctime_ns, found.st_ino)

    def is_unwritten_since(self, known: "_Status") -> bool:
        """A chmod, chown or link sets `changed_at`, and some mounts give a file a new inode."""
        is_same_file = self.inode == known.inode or self.changed_at == known.changed_at
        return is_same_file and self.written_at == known.written_at


class _FolderFiles(Files):
    """Each read opens its file and closes it again, so a blend may have any number of files.

    Nothing is memory-mapped: a map holds a descriptor, and kills the process if its file is cut.
    """

    def __init__(self, store: Folder, expected: Mapping[str, Expected]) -> None:
        super().__init__(store, expected)
        self._root = str(store.root)
        # Each file's status, when it was last known to be the right one.
        self._known: dict[str, _Status] = {}
        for path, (size, _) in expected.items():
            try:
                found = os.stat(f"{self._root}/{path}")
            except OSError as error:
                raise self._failed(path, error) from None
            if found.st_size != size:
                raise self._absent(path)
            self._known[path] = _Status.of(found)

    def read(self, path: str, start: int, stop: int) -> NDArray[np.uint8]:
        count = max(stop - start, 0)
        data = self._checked(path, lambda descriptor: os.pread(descriptor, count, start))
        if len(data) < count:
            raise self.damaged(path, f"only {len(data):,} of {count:,} bytes could be read")
        return np.frombuffer(data, np.uint8)

    def search(self, path: str, use: Callable[[Tables], T]) -> T:
        return self._checked(path, lambda descriptor: use(partial(_table_in, descriptor)))

    def _checked(self, path: str, read: Callable[[int], T]) -> T:
        """What `read` gets from the file's descriptor, if the file is still the right one.

        The check comes after the read, so that it also finds a write that ran at the same time.
        """
        try:
            for _ in range(_TRIES):
                known = self._known[path]
                descriptor = os.open(f"{self._root}/{path}", os.O_RDONLY)
                try:
                    found, now = read(descriptor), os.fstat(descriptor)
                    if now.st_size != self.expected[path].size:
                        raise self._absent(path)
                    if _Status.of(now).is_unwritten_since(known):
                        return found
                    if not self._has_same_bytes(path, descriptor):
                        break
                    self._known[path] = _Status.of(now)
                finally:
                    os.close(descriptor)
        except OSError as error:
            raise self._failed(path, error) from None
        raise self._changed(path)

    def _has_same_bytes(self, path: str, descriptor: int) -> bool:
        """Whether a file with new times is sure to be the same, as one that was restored is."""
        if checksum := self.expected[path].sha256:
            with open(descriptor, "rb", closefd=False) as file:
                return sha256_of(file) == checksum
        return False

    def _failed(self, path: str, error: OSError) -> Exception:
        if error.errno in _GONE:
            return self._absent(path)
        return storage_error(f"{self._root}/{path}", error)


def _table_in(descriptor: int, start: int, count: int) -> Table:
    """A number past the end of a file that was cut is 0. The check after the read refuses it."""
    return lambda place: int.from_bytes(os.pread(descriptor, 8, start + 8 * place), "little")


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

    def search(self, path: str, use: Callable[[Tables], T]) -> T:
        return use(partial(self._table, path))

    def _table(self, path: str, start: int, count: int) -> Table:
        def number_at(place: int) -> int:
            number, within = divmod(range(count)[place], _BLOCK // 8)
            first = start + number * _BLOCK
            stop = min(first + _BLOCK, start + 8 * count)
            block = self._blocks.get((path, first, stop), lambda: self.read(path, first, stop))
            return int(block.view("<i8")[within])

        return number_at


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
