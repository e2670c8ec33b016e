"""What every source offers. A source makes single attempts; `retry.persist` repeats them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import IO, NamedTuple

from rp2_utils.transfer.levels import level_hint
from rp2_utils.transfer.retry import persist
from rp2_utils.transfer.scratch import temporary_file


class Version(NamedTuple):
    """What a reply says about which version of a file it carries."""

    etag: str
    modified: str
    size: int | None

    @property
    def is_strong(self) -> bool:
        return bool(self.etag) and not self.etag.startswith("W/")


@dataclass(frozen=True)
class Body:
    start: int
    version: Version
    chunks: Iterator[bytes]


class Changed(Exception):
    """The source cannot continue the version that was begun."""


@dataclass(frozen=True)
class Source(ABC):
    """Holds settings alone, so that it can be pickled and forked. Clients live in `clients`."""

    label: str  # never holds a secret
    retry_for: float
    timeout: float

    @abstractmethod
    def open(self, path: str, offset: int, version: Version | None) -> AbstractContextManager[Body]:
        """Ask for the file from `offset`. The body may start at 0 instead."""

    def hint(self) -> str:
        """A sentence for when files are not found, if the source looks misspelt."""
        return ""


@dataclass(frozen=True)
class Store(Source):
    """A source that can also be listed and written: a folder or a bucket."""

    @abstractmethod
    def walk(self, folder: str) -> Iterator[str]:
        """The paths of all files under the folder."""

    @abstractmethod
    def size(self, path: str) -> int | None:
        """None if there is no such file."""

    @abstractmethod
    def put(self, path: str, file: IO[bytes]) -> None:
        """Give `path` this content, whole or not at all."""

    @abstractmethod
    def delete(self, path: str) -> None:
        """Remove the file if it is there."""

    def scratch(self) -> AbstractContextManager[IO[bytes]]:
        """A temporary file to fill and `put`."""
        return temporary_file()


Page = tuple[list[tuple[str, int]], str | None]


@dataclass(frozen=True)
class Bucket(Store):
    bucket: str
    prefix: str  # empty, or ends in a slash
    anonymous: bool

    @abstractmethod
    def _page(self, prefix: str, token: str | None) -> Page:
        """One page of keys with their sizes, and the token of the next."""

    @abstractmethod
    def _upload(self, key: str, file: IO[bytes]) -> None: ...

    @abstractmethod
    def _remove(self, key: str) -> None: ...

    def _list(self, start: str) -> Iterator[tuple[str, int]]:
        token = None
        while True:
            attempt = partial(self._page, self.prefix + start, token)
            page, token = persist(f"listing {self.label}/{start}", attempt, self.retry_for)
            yield from ((key.removeprefix(self.prefix), size) for key, size in page)
            if token is None:
                return

    def walk(self, folder: str) -> Iterator[str]:
        return (path for path, _ in self._list(f"{folder}/".lstrip("/")))

    def size(self, path: str) -> int | None:
        return dict(self._list(path)).get(path)

    def put(self, path: str, file: IO[bytes]) -> None:
        def attempt() -> None:
            file.seek(0)
            self._upload(self.prefix + path, file)

        persist(f"{self.label}/{path}", attempt, self.retry_for)

    def delete(self, path: str) -> None:
        persist(f"{self.label}/{path}", partial(self._remove, self.prefix + path), self.retry_for)

    def hint(self) -> str:
        return level_hint(self.label, islice(self.walk(""), 1000))
