"""Shortcuts that work on the bytes of JSON. Each is tested against `json.loads`."""

from collections.abc import Sequence

import msgspec
import numpy as np
import pyarrow as pa
from msgspec import Raw
from numpy.typing import NDArray

from rp2_utils.read.arrays import Ints, offsets_of, utf8
from rp2_utils.read.json_lines import INVALID, is_utf8

# The producer wrote every line with the same keys in the same order, so a key has the same quote
# number in every line. The start of each line is parsed, and every signal is checked to be a list.
# Any block that is not in this form gets None, and is parsed in full.
MAP_KEY = b'"quality_signals":'
_MAP, _END = MAP_KEY + b'{"', b"]}}\n"
_SHORT = 64


class Head(msgspec.Struct, gc=False):
    """What a line holds before its signals."""

    id: str
    metadata: msgspec.Raw = msgspec.Raw(b"null")


_decode_heads = msgspec.json.Decoder(Head).decode_lines


def scan_signals(block: bytes, names: Sequence[str]) -> tuple[list[Head], list[list[bytes]]] | None:
    """Each line's head and, for each name, each line's JSON value."""
    first = block[: block.find(b"\n") + 1]
    if first.count(_MAP) != 1 or not is_utf8(block):
        return None
    view = np.frombuffer(block, np.uint8)
    found, lines = np.flatnonzero(view == ord('"')), np.count_nonzero(view == ord("\n"))
    if len(found) != lines * first.count(b'"'):
        return None
    map_start = first.index(_MAP)
    starts = found.reshape(lines, -1)[:, 0] - 1
    ends = np.append(starts[1:], len(block))
    quotes = found.reshape(lines, -1)[:, first.count(b'"', 0, map_start) :]
    maps, key_starts, key_ends = quotes[:, 0], quotes[:, 2::2], quotes[:, 3::2]
    marks = [
        (maps, _MAP),
        (key_ends.ravel() + 1, b":["),
        (key_starts[:, 1:].ravel() - 2, b"],"),
        (ends - len(_END), _END),
    ]
    keys = first[map_start:].split(b'"')[3::2]
    if starts[0] or quotes.shape[1] % 2 or len(set(keys)) < len(keys):
        return None
    # A value runs up to the comma before the next key, or to the closing braces.
    value_ends = np.column_stack([key_starts[:, 1:] - 1, ends - len(b"}}\n")])
    spans = []
    for key in map(str.encode, names):
        if key not in keys:
            return None
        number = keys.index(key)
        marks.append((key_starts[:, number], b'"%b"' % key))
        spans.append((key_ends[:, number] + len(b'":'), value_ends[:, number]))
    if not all(_all_read(block, places, text) for places, text in marks):
        return None
    try:
        heads = _decode_heads(b'"":0}\n'.join([*_slices(block, starts, maps), b""]))
    except INVALID:
        return None
    return (heads, [_slices(block, *span) for span in spans]) if len(heads) == len(ends) else None


def _windows(block: bytes, width: int) -> NDArray[np.void]:
    """Every run of `width` bytes in the block, as overlapping items."""
    kind = "u2" if width == 2 else f"V{width}"  # numbers are gathered faster
    return np.ndarray(max(len(block) - width + 1, 0), kind, block, strides=(1,))


def _all_read(block: bytes, places: Ints, text: bytes) -> bool:
    windows = _windows(block, len(text))
    is_inside = not len(places) or places[-1] < len(windows)
    return bool(is_inside and windows[places].tobytes() == text * len(places))


def _slices(block: bytes, starts: Ints, stops: Ints) -> list[bytes]:
    lengths = stops - starts
    width = int(lengths.max())
    if not 0 < width <= _SHORT or starts[-1] + width > len(block):
        return [block[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
    # Three times as fast for short values. numpy drops the zeros that pad each one.
    padded = _windows(block, width)[starts].view(np.uint8).reshape(-1, width)
    padded *= np.arange(width, dtype=np.uint8) < lengths.astype(np.uint8)[:, None]
    values: list[bytes] = padded.view(f"S{width}").ravel().tolist()
    return values


# Decoding each text to `str` and encoding it again costs about four times as much.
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
