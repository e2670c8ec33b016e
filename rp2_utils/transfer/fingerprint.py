"""A cheap way to tell whether a source's file is still the one that was read."""

import io
import zlib
from typing import IO

# The size and, where it can be had without a transfer, a checksum of the file's end.
Fingerprint = list[int]
# A gzip file ends in the CRC of all its content. Parquet ends in its footer, and a duplicates
# file usually fits whole.
_GZIP_END, _OTHER_END = 8, 1 << 18


def fingerprint_of(file: IO[bytes], path: str) -> Fingerprint:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - (_GZIP_END if path.endswith(".gz") else _OTHER_END)))
    return [size, zlib.crc32(file.read())]


def agree(one: Fingerprint, other: Fingerprint) -> bool:
    """Compares as much as both know."""
    return all(a == b for a, b in zip(one, other, strict=False))
