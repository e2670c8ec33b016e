"""The interfaces of all places that hold files: `Source`, `Store` and `Bucket`.

A source can be read, a store can also be listed and written, and a bucket is a store in the cloud.
Subclasses make single attempts, which `Source.retry` repeats. Fingerprints and temporary files,
which all of them share, are at the end.
"""

import hashlib
import io
import re
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import IO, Any, NamedTuple, Protocol, TypeVar

from rp2_utils.corpus.shard import COMPONENTS, PUBLIC_HOST
from rp2_utils.errors import AccessError, MissingFileError, StorageError, storage_errors
from rp2_utils.storage import clients
from rp2_utils.storage.holds import refuse_abandoned_task
from rp2_utils.storage.retry import Throttle, Watcher, retry

MAX_FILE_BYTES = 4 << 30  # as transferred, and again once inflated
MAX_LINE_BYTES = 64 << 20
MAX_ROWS = 2_000_000
# MAX_FILE_BYTES does not apply in these folders: a build's files are as large as its user asks, and
# are fetched only to be hashed.
BUILD_FOLDERS = ("train", "validation", "ids")
# Where a token build keeps its tokenizer's files.
TOKENIZER_FOLDER = "tokenizer"
# A larger file goes to a bucket in parts. S3 wants 5 MiB or more, and GCS a multiple of 256 KiB.
PART_BYTES = 16 << 20
# How many of a file's last bytes a fingerprint covers. A gzip file ends in the CRC of all its
# content. Parquet ends in its footer, and a duplicates file usually fits whole.
_GZIP_END, _OTHER_END = 8, 1 << 18
_COMPONENT = "|".join(COMPONENTS)

T = TypeVar("T")
# What identifies a file's content. For a mirror's file it is the size and a checksum of the end,
# and for an export's file it is the SHA-256.
# Each object's key, size and ETag, and the token of the next page.
Page = tuple[list[tuple[str, int, str]], str | None]
# Repeats an attempt until it works, and returns its result.
Retried = Callable[[Callable[[], Any]], Any]


class Version(NamedTuple):
    """What a reply says about which version of a file it carries."""

    etag: str
    modified: str
    size: int | None
    encoding: str = ""

    @property
    def is_strong(self) -> bool:
        return bool(self.etag) and not self.etag.startswith("W/")


@dataclass(frozen=True)
class Body:
    """A reply's content, from byte `start` of the file."""

    start: int
    version: Version
    chunks: Iterator[bytes]


class Changed(Exception):
    """A transfer cannot be resumed: the file has changed, or the source refuses the range."""


@dataclass(frozen=True)
class Source(ABC):
    """A place from which files can be read.

    It holds only settings, so that it can be pickled and forked. Connections live in `clients`.
    """

    label: str  # the address as it is shown and stored, with no password or query
    retry_for: float
    timeout: float
    connections: int = field(default=1, kw_only=True)
    # See `new_wait_file`. The name is unique to the job, so it also keeps jobs' throttles apart.
    wait_file: str = field(default="", kw_only=True, compare=False)

    @property
    def throttle(self) -> Throttle:
        settings = (self.connections, self.retry_for, self.wait_file)
        throttle: Throttle = clients.client(("throttle", settings), lambda: Throttle(*settings))
        return throttle

    def retry(
        self,
        what: str,
        attempt: Callable[[], T],
        watcher: Watcher | None = None,
        progress: Callable[[], int] = lambda: 0,
    ) -> T:
        """Repeat `attempt` until it works. Every request comes here, so that all are throttled."""
        return retry(what, attempt, self.retry_for, watcher, progress, self.throttle.connection)

    def holds(self, path: str) -> bool:
        """Whether the source is known to have the file, without a request for it."""
        return False

    @abstractmethod
    def open(self, path: str, offset: int, version: Version | None) -> AbstractContextManager[Body]:
        """Ask for the file from `offset`. The body may start at 0 instead."""

    def hint(self) -> str:
        """A sentence to add to a "not found" error if the source looks misspelt, or else ""."""
        return ""


@dataclass(frozen=True)
class Store(Source):
    """A source that can also be listed and written: a folder or a bucket."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[str]:
        """The paths of all files under the folder."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """The file's size in bytes, or None if there is no such file."""

    def holds(self, path: str) -> bool:
        with suppress(AccessError):  # a bucket may allow reading, and no listing
            return self.size(path) is not None
        return False

    def is_unchanged(self, path: str, fingerprint: list[int]) -> bool | None:
        """Whether the file still has this fingerprint, or None if there is no such file."""
        size, checksum = fingerprint
        start = end_of(path, size)

        def attempt() -> bool:
            with self.open(path, start, None) as body:
                if body.version.size != size:
                    return False
                return zlib.crc32(b"".join(body.chunks)[start - body.start :]) == checksum

        try:
            return self.retry(path, attempt)
        except Changed:  # the file has become too short for the range
            return False
        except MissingFileError:
            return None

    def stamp(self, path: str) -> list[int] | None:
        """The size and, in a folder, the time of the last change. None if there is no such file."""
        size = self.size(path)
        return None if size is None else [size]

    @abstractmethod
    def put(self, path: str, file: IO[bytes]) -> None:
        """Give `path` this content, whole or not at all."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove the file if it is there."""

    def scratch(self) -> AbstractContextManager[IO[bytes]]:
        """A temporary file to fill and `put`."""
        return temporary_file()

    @abstractmethod
    def check_held(self) -> None:
        """Raise if the run that locked this store has ended, or has lost it. See `holds`."""


class Hold(Protocol):
    """A run's hold on a bucket. The first call takes it, and each later one checks it."""

    is_taken: bool

    def __call__(self) -> None: ...


@dataclass(frozen=True)
class Bucket(Store):
    """What S3 and GCS share. A subclass supplies the single requests."""

    bucket: str
    prefix: str  # empty, or ends in a slash
    anonymous: bool
    # One attempt to check that the run still holds the bucket. None if no run has locked it.
    hold: Hold | None = field(default=None, kw_only=True, compare=False)

    @abstractmethod
    def open(
        self, path: str, offset: int, version: Version | None, stop: int | None = None
    ) -> AbstractContextManager[Body]:
        """As `Source.open`, but a bucket can also be asked to stop before the byte `stop`."""

    @abstractmethod
    def _page(self, prefix: str, token: str | None) -> Page:
        """One page of a listing."""

    @abstractmethod
    def _upload(self, key: str, file: IO[bytes]) -> None: ...

    @abstractmethod
    def _upload_in_parts(self, key: str, file: IO[bytes], size: int, retried: Retried) -> None:
        """Upload a large file. Each request goes through `retried`, so a fault costs one part.

        Raises MissingFileError if the store has forgotten the upload.
        """

    @abstractmethod
    def _remove(self, key: str) -> None: ...

    def objects(self, start: str) -> Iterator[tuple[str, int, str]]:
        """Each path that begins with `start`, with its size and ETag."""
        token = None
        while True:
            attempt = partial(self._page, self.prefix + start, token)
            page, token = self.retry(f"listing {self.label}/{start}", attempt)
            yield from ((key.removeprefix(self.prefix), size, etag) for key, size, etag in page)
            if token is None:
                return

    def walk(self, folder: str) -> Iterator[str]:
        return (path for path, _, _ in self.objects(f"{folder}/".lstrip("/")))

    def size(self, path: str) -> int | None:
        return next((size for name, size, _ in self.objects(path) if name == path), None)

    def put(self, path: str, file: IO[bytes]) -> None:
        key, size = self.prefix + path, file.seek(0, io.SEEK_END)

        def retried(request: Callable[[], T]) -> T:
            # An upload can take long, so the run may end between two of its parts or tries.
            def if_held() -> T:
                self._try_hold()
                return request()

            return self.retry(f"{self.label}/{path}", if_held)

        if size <= PART_BYTES:
            return retried(partial(self.try_upload, path, file))
        # A store forgets an upload once it is complete. If the reply to that last request is lost,
        # the retry finds no upload, so we send the file once more.
        for _ in range(2):
            with suppress(MissingFileError):
                return self._upload_in_parts(key, file, size, retried)
        raise StorageError(
            f"{self.label}/{path}: the store twice lost the upload before its last part. Check "
            "that nothing aborts unfinished uploads so soon, then run the same command again."
        )

    def try_upload(self, path: str, file: IO[bytes]) -> None:
        """One attempt to upload a small file, with no check of the hold."""
        file.seek(0)
        self._upload(self.prefix + path, file)

    def delete(self, path: str) -> None:
        self.retry(f"{self.label}/{path}", partial(self._remove, self.prefix + path))

    def check_held(self) -> None:
        self.retry(self.label, self._try_hold)

    def _try_hold(self) -> None:
        if self.hold:
            self.hold()
        refuse_abandoned_task(self.label)

    def hint(self) -> str:
        return level_hint(self.label, islice(self.walk(""), 1000))


def end_of(path: str, size: int) -> int:
    """The offset from which a fingerprint's checksum covers the file."""
    return max(0, size - (_GZIP_END if path.endswith(".gz") else _OTHER_END))


def fingerprint_of(file: IO[bytes], path: str) -> list[int]:
    """The file's size and the CRC of its end: a cheap way to notice that it has changed."""
    size = file.seek(0, io.SEEK_END)
    file.seek(end_of(path, size))
    return [size, zlib.crc32(file.read())]


def sha256_of(file: Any) -> str:
    """The SHA-256 of the whole file, as manifests record it."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def temporary_file() -> IO[bytes]:
    """A file with no name, which the system removes even if the process is killed."""
    with scratch_errors():
        return _Scratch(tempfile.TemporaryFile(buffering=0, prefix="rp2-"))


def scratch_errors() -> AbstractContextManager[None]:
    return storage_errors(f"the temporary folder {tempfile.gettempdir()} (set by TMPDIR)")


class _Scratch(io.BufferedRandom):
    """A temporary file that ignores errors when it is closed."""

    # This may run while Python exits, when global names are gone, so OSError is an argument.
    def close(self, ignored: type[Exception] = OSError) -> None:
        try:
            super().close()
        except ignored:  # on a full disk, closing fails again and would hide the first error
            return


def level_hint(label: str, paths_below: Iterable[str] = ()) -> str:
    """Suggest the corpus's root when the source points above or below it, or else return "".

    `paths_below` are some paths under the source, in which to look for the root.
    """
    roots = (re.match(rf"(.*?)/?\b(?:{_COMPONENT})/\d{{4}}-\d\d/", path) for path in paths_below)
    if root := next(filter(None, roots), None):
        better = f"{label}/{root[1]}".rstrip("/")
    elif PUBLIC_HOST.startswith(label):
        better = PUBLIC_HOST
    else:
        better = re.sub(rf"(?<!/)/(?:{_COMPONENT})(?:/[\d-]+){{0,2}}$", "", label)
    return "" if better == label else f" Did you mean the source {better}?"
