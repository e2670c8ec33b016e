"""Lines of JSON to records. msgspec is fast but strict, so `json.loads` has the last word."""

import io
import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.read.arrays import utf8
from rp2_utils.transfer.inflate import past_limit
from rp2_utils.transfer.limits import MAX_ROWS

T = TypeVar("T")
INVALID = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
_SURROGATE = re.compile("[\ud800-\udfff]")


def lines_of(block: bytes) -> list[bytes]:
    """Only the byte \\n ends a line: text can hold U+2028 and the like."""
    return io.BytesIO(block).readlines()


def check_line_count(count: int, path: str) -> None:
    if count > MAX_ROWS:
        raise past_limit(f"{MAX_ROWS:,} lines", path)


def is_utf8(block: bytes) -> bool:
    try:
        if not block.isascii():
            utf8(block, np.array([0, len(block)])).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def decode_lines(decode: Callable[[bytes], T], block: bytes) -> list[T | None]:
    """A record for each line, or None where the strict decoder refuses the line."""
    lines = lines_of(block)
    # msgspec does not check the UTF-8 of what it skips or leaves raw.
    if is_utf8(block):
        try:
            return list(map(decode, lines))
        except INVALID:
            pass
    return [_decode_one(decode, line) if b"{" in line else None for line in lines]


def _decode_one(decode: Callable[[bytes], T], line: bytes) -> T | None:
    try:
        line.decode()
        return decode(line)
    except INVALID:
        return None


def read_leniently(data: bytes) -> tuple[Any, bool]:
    """What `json.loads` reads, or None, and whether it had lone surrogates.

    Those become U+FFFD. NaN and infinity stay, and become null when msgspec encodes them.
    """
    try:
        text = json.dumps(json.loads(data), ensure_ascii=False)
        text, replaced = _SURROGATE.subn("\ufffd", text)
        return json.loads(text), replaced > 0
    except (ValueError, RecursionError):
        return None, False
