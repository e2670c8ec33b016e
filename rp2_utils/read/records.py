"""Lines of JSON to records, with None for each line that is not one."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.read.arrays import utf8

T = TypeVar("T")
INVALID = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def decode_each(decode: Callable[[bytes], T], lines: list[bytes]) -> list[T | None]:
    # msgspec does not check the UTF-8 of what it skips or leaves raw.
    if _is_utf8(lines):
        try:
            return list(map(decode, lines))
        except INVALID:
            pass
    return [_decode_one(decode, line) for line in lines]


def _decode_one(decode: Callable[[bytes], T], line: bytes) -> T | None:
    try:
        line.decode()
        return decode(line)
    except INVALID:
        return None


def _is_utf8(lines: list[bytes]) -> bool:
    data = b"".join([line for line in lines if not line.isascii()])
    try:
        utf8(data, np.array([0, len(data)])).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
