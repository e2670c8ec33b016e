"""The errors that users can catch, and the cleaning of their text.

Each error takes one string, because a torch DataLoader rebuilds a worker's error from its text
alone.
"""

import errno
import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

# A file that each of these leaves in the environment that it makes for a command. pip does not
# reach such an environment.
_TOOL_INSTALLERS = {"uv-receipt.toml": "uv tool", "pipx_metadata.json": "pipx"}

_SECRETS = re.compile(
    r"""
    (?<=://)[^/\s]*@                                  # a user or token after the scheme
    | (?<![^\s/'"(=])[^\s/:@'"(=]++:(?!/|\d+/)\S*@    # user:password@, even with no scheme
    | \?[^\s'")]*=[^\s'")]*                           # a query string
    | (?<=/)\?[^\s'")]+
    """,
    re.VERBOSE,
)
# The last two ranges change the direction of the text that follows.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Rp2Error(Exception):
    """The base of every expected error. Its text gives the cause and the cure."""

    def __init__(self, *texts: object) -> None:
        super().__init__(*(printable(without_secrets(text)) for text in texts))


class UsageError(Rp2Error, ValueError):
    """An option, recipe, listing or checkpoint that cannot be used as given."""


class AccessError(Rp2Error):
    """Credentials or a certificate were refused. Never skipped."""


class StorageError(Rp2Error):
    """A disk is full or unusable, or another process holds the destination."""


class StepError(Rp2Error):
    """A user's step raised an exception, or returned what it may not. Never skipped."""


class FileError(Rp2Error):
    """A file cannot be had. `on_error="skip"` turns these, and only these, into reported gaps."""

    path = ""
    # The text without the path, and without any cure that `with_cure` added.
    cause = ""

    @classmethod
    def about(cls, path: str, cause: str) -> Self:
        """An error whose text starts with the file's path."""
        error = cls(f"{path}: {cause}")
        error.path, error.cause = path, str(cls(cause))
        return error

    def with_cure(self, cure: str) -> Self:
        """A copy of the error that offers one more cure, which only the caller knows of."""
        error = type(self)(f"{str(self).removesuffix('.')}, or {cure}.")
        vars(error).update(vars(self))
        return error


class MissingFileError(FileError):
    """The source has no such file, and the index of missing files does not list it."""


class CorruptFileError(FileError):
    """A file is damaged, belongs to another shard, or is past a size limit."""

    is_web_page = False


class TransferError(FileError):
    """The source did not deliver a file in time. The file may well exist."""


class SourceError(TransferError):
    """The whole source is failing, or has told us to stay away. Never skipped."""


def storage_error(place: object, error: OSError) -> StorageError:
    """Our error for an OSError. It names the OSError's file, or else `place`."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        cure = "Raise the limit on open files with `ulimit -n`, or use fewer workers"
    else:
        cure = "Check its free space and permissions"
    cause = str(error.strerror or error).rstrip(".")
    return StorageError(
        f"{error.filename or place}: {cause}. {cure}, then run the same command again."
    )


@contextmanager
def storage_errors(place: object) -> Iterator[None]:
    """Turn any OSError in the block into a StorageError."""
    try:
        yield
    except OSError as error:
        raise storage_error(place, error) from None


def missing_extra(what: str, extra: str, error: ImportError) -> UsageError:
    cure = f'Run: pip install "rp2_utils[{extra}]"'
    for receipt, installer in _TOOL_INSTALLERS.items():
        if Path(sys.prefix, receipt).exists():
            cure = f"Run `{installer} install --force` as before, with {extra} among the extras."
    return UsageError(f"{what}: {error}. {cure}")


def without_secrets(text: object) -> str:
    """The text without the passwords and query strings of any URLs in it, even mistyped ones."""
    return _SECRETS.sub("", str(text))


def printable(text: str) -> str:
    """Escape control characters, so that text from outside cannot act on a terminal."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _make_printable(record: logging.LogRecord) -> bool:
    record.msg, record.args = printable(record.getMessage()), None
    return True


logging.getLogger("rp2_utils").addFilter(_make_printable)
