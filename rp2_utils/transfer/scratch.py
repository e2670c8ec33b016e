"""Temporary files that have no name, so that even `kill -9` leaves nothing behind."""

import io
import tempfile
from contextlib import AbstractContextManager
from typing import IO

from rp2_utils.errors import storage_errors


class _Scratch(io.BufferedRandom):
    # This may run while Python exits, when module-level names are gone, so it uses none.
    def close(self, ignored: type[Exception] = OSError) -> None:
        try:
            super().close()
        except ignored:  # on a full disk, closing fails again and would hide the first error
            return


def scratch_errors() -> AbstractContextManager[None]:
    return storage_errors(f"the temporary folder {tempfile.gettempdir()} (set by TMPDIR)")


def temporary_file() -> IO[bytes]:
    with scratch_errors():
        return _Scratch(tempfile.TemporaryFile(buffering=0, prefix="rp2-"))
