"""The errors that users can catch.

Each takes one string, because a torch DataLoader rebuilds a worker's error from its text alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self


class Rp2Error(Exception):
    """The base of every expected error. Its text gives the cause and the cure."""


class UsageError(Rp2Error, ValueError):
    """An option, recipe, listing or checkpoint that cannot be used as given."""


class AccessError(Rp2Error):
    """Credentials or a certificate were refused. Never retried, and never skipped."""


class StorageError(Rp2Error):
    """A disk is full or unusable, or another process holds the destination."""


class FileError(Rp2Error):
    """A file cannot be had. `on_error="skip"` turns these, and only these, into reported gaps."""

    path = ""

    @classmethod
    def about(cls, path: str, text: str) -> Self:
        """An error whose text starts with the file's path."""
        error = cls(f"{path}: {text}")
        error.path = path
        return error


class MissingFileError(FileError):
    """The source has no such file, and the index of missing files does not list it."""


class CorruptFileError(FileError):
    """A file is damaged, belongs to another shard, or is past a size limit."""


class TransferError(FileError):
    """The source did not deliver a file in time. The file may well exist."""


SKIP_CURE = 'pass on_error="skip" (--on-error skip) to leave this shard out'


@contextmanager
def storage_errors(place: object) -> Iterator[None]:
    """Report an operating-system error against the file it names, or else against `place`."""
    try:
        yield
    except OSError as error:
        raise StorageError(
            f"{error.filename or place}: {error.strerror or error}. "
            "Check its free space and permissions, then run the same command again."
        ) from None
