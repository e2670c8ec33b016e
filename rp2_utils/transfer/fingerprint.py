"""Telling whether a file is still the one that was read or written."""

import hashlib
import io
import zlib
from typing import IO, Any

# Of a mirror's file, its size and a checksum of its end. Of an export's, its SHA-256.
Fingerprint = list[int] | str
# A gzip file ends in the CRC of all its content. Parquet ends in its footer, and a duplicates
# file usually fits whole.
_GZIP_END, _OTHER_END = 8, 1 << 18


def end_of(path: str, size: int) -> int:
    """Where the part of the file starts that its fingerprint covers."""
    return max(0, size - (_GZIP_END if path.endswith(".gz") else _OTHER_END))


def fingerprint_of(file: IO[bytes], path: str) -> list[int]:
    size = file.seek(0, io.SEEK_END)
    file.seek(end_of(path, size))
    return [size, zlib.crc32(file.read())]


def sha256_of(file: Any) -> str:
    """The thorough way, which manifests use."""
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()
