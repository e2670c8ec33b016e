"""JSON string literals to an Arrow array, with no Python string in between.

Decoding each text to `str` and encoding it again costs about four times as much.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from msgspec import Raw
from numpy.typing import NDArray

from rp2_utils.read.arrays import Ints, offsets_of, utf8

# Marks the bytes to remove. It never occurs in UTF-8.
_GONE = 0xFF
_MEANING = np.arange(256, dtype=np.uint8)
_MEANING[list(b"bfnrt")] = list(b"\b\f\n\r\t")
_HEX = np.zeros(256, np.int64)
_HEX[list(b"0123456789abcdefABCDEF")] = [*range(16), *range(10, 16)]
_LEAD = np.array([0, 0, 0xC0, 0xE0, 0xF0])


def json_strings(literals: Sequence[Raw]) -> pa.Array:
    """The literals, quotes included, must be valid JSON in valid UTF-8."""
    data = bytearray().join(literals)
    view, offsets = np.frombuffer(data, np.uint8), offsets_of(literals)
    escapes = _escapes(view)
    letters = view[escapes + 1]
    view[escapes + 1] = _MEANING[letters]
    removed = np.ones(len(escapes), np.int64)
    view[escapes] = view[offsets[:-1]] = view[offsets[1:] - 1] = _GONE
    if (unicode := letters == ord("u")).any():
        removed[unicode] = _write_code_points(view, escapes[unicode])
    removed_before = np.concatenate([[0], np.cumsum(removed)])[np.searchsorted(escapes, offsets)]
    quotes_before = 2 * np.arange(len(offsets))
    return utf8(data.replace(bytes([_GONE]), b""), offsets - removed_before - quotes_before)


def _escapes(view: NDArray[np.uint8]) -> Ints:
    """Where escapes start. In a run of backslashes, that is every other one."""
    found = np.flatnonzero(view == ord("\\"))
    run_starts = np.maximum.accumulate(np.where(np.diff(found, prepend=-2) > 1, found, 0))
    starts: Ints = found[(found - run_starts) & 1 == 0]
    return starts


def _write_code_points(view: NDArray[np.uint8], at: Ints) -> Ints:
    """Put UTF-8 in place of each six-byte \\uXXXX. Returns how many of the six are unused."""
    points = _HEX[view[at[:, None] + np.arange(2, 6)]] @ np.array([4096, 256, 16, 1])
    high = np.flatnonzero(points >> 10 == 0xD800 >> 10)
    points[high] = 0x10000 + ((points[high] & 0x3FF) << 10) + (points[high + 1] & 0x3FF)
    widths: Ints = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, side="right")
    widths[high + 1] = 0
    for place in range(6):
        bits = points >> (6 * np.maximum(widths - 1 - place, 0))
        byte = 0x80 | (bits & 0x3F) if place else _LEAD[widths] | bits
        view[at + place] = np.where(place < widths, byte, _GONE)
    return 6 - widths
