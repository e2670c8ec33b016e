"""Local copies of a source's files."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import IO, TypeVar

from rp2_utils.storage.absent_files import explaining_absence
from rp2_utils.storage.fetch import Transfer
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.retry import Watcher
from rp2_utils.storage.source import (
    Source,
    scratch_errors,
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
