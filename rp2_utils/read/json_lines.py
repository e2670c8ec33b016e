"""Lines of JSON to records. msgspec is fast but strict, so `json.loads` has the last word."""

import io
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.read.arrays import utf8
from rp2_utils.storage.damage import past_limit
from rp2_utils.storage.source import MAX_ROWS

T = TypeVar("T")
INVALID = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# The first byte of a JSON value that is a list or null.
LIST_OR_NULL = frozenset(b"[n")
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


def decode_lines(decoder: "msgspec.json.Decoder[T]", block: bytes) -> Sequence[T | None]:
    """A record for each line, or None where the strict decoder refuses the line."""
    # msgspec does not check the UTF-8 of what it skips or leaves raw.
    if is_utf8(block):
        with suppress(*INVALID):
            if count := _count_of_whole_lines(block):
                # That saves a copy of each line. A line with two records would show in the count.
                if len(records := decoder.decode_lines(block)) == count:
                    return records
            else:
                return list(map(decoder.decode, lines_of(block)))
    return [_decode_one(decoder.decode, line) if b"{" in line else None for line in lines_of(block)]


def _count_of_whole_lines(block: bytes) -> int:
    """The number of lines, if each starts and ends with a brace, so that no record spans two."""
    view = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(view == ord("\n"))
    if not (block.startswith(b"{") and block.endswith(b"}\n")):
        return 0
    is_braced = (view[ends - 1] == ord("}")).all() and (view[ends[:-1] + 1] == ord("{")).all()
    return len(ends) if is_braced else 0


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
