"""Temporary files that have no name, so that even `kill -9` leaves nothing behind."""

import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import IO

from rp2_utils.errors import storage_errors


def scratch_errors() -> AbstractContextManager[None]:
    return storage_errors(f"the temporary folder {tempfile.gettempdir()} (set by TMPDIR)")


@contextmanager
def temporary_file() -> Iterator[IO[bytes]]:
    with scratch_errors():
        file = tempfile.TemporaryFile(prefix="rp2-")  # noqa: SIM115
    try:
        yield file
    finally:
        # On a full disk, closing fails again and would hide the first error.
        with suppress(OSError):
            file.close()
