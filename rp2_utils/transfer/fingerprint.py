"""Telling whether a file is still the one that was read or written."""

import hashlib
import io
import zlib
from typing import IO, Any

# The size and, where it can be had without a transfer, a checksum of the file's end.
Fingerprint = list[int]
# A gzip file ends in the CRC of all its content. Parquet ends in its footer, and a duplicates
# file usually fits whole.
_GZIP_END, _OTHER_END = 8, 1 << 18


def fingerprint_of(file: IO[bytes], path: str) -> Fingerprint:
    size = file.seek(0, io.SEEK_END)
    file.seek(max(0, size - (_GZIP_END if path.endswith(".gz") else _OTHER_END)))
    return [size, zlib.crc32(file.read())]


def sha256_of(file: Any) -> str:
    """The thorough way, which manifests use."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def agree(one: Fingerprint, other: Fingerprint) -> bool:
    """Compares as much as both know."""
    return all(a == b for a, b in zip(one, other, strict=False))
