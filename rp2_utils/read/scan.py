"""Finding a few signals in a block of lines without parsing the rest, which is 90% of the bytes.

The producer wrote every line with the same keys in the same order. With no backslash in the block,
each quote opens or closes a string, so a key has the same quote number in every line. Any block
that is not so gets None, and is parsed in full.
"""

from collections.abc import Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from rp2_utils.read.arrays import Ints
from rp2_utils.read.records import INVALID, is_utf8

_START, _MAP, _END = b'{"id":"', b'"quality_signals":{"', b"]}}\n"
_SHORT = 64


def scan_signals(block: bytes, names: Sequence[str]) -> tuple[list[str], list[list[bytes]]] | None:
    """Each line's id and, for each name, each line's JSON value."""
    first = block[: block.find(b"\n") + 1]
    if b"\\" in block or not _is_model(first, names) or not is_utf8(block):
        return None
    view = np.frombuffer(block, np.uint8)
    found, per_line = np.flatnonzero(view == ord('"')), first.count(b'"')
    if len(found) % per_line:
        return None
    quotes = found.reshape(-1, per_line)
    starts = quotes[:, 0] - 1
    ends = np.append(starts[1:], len(block))

    def number_of(text: bytes) -> int:
        return first.count(b'"', 0, first.rindex(text))

    marks = [(starts, _START), (quotes[:, number_of(_MAP)], _MAP), (ends - len(_END), _END)]
    spans = []
    for key in (b'"%b":' % name.encode() for name in names):
        number = number_of(key)
        marks.append((quotes[:, number], key))
        # A value runs up to the comma before the next key, or to the closing braces.
        stops = quotes[:, number + 2] - 1 if number + 2 < per_line else ends - len(b"}}\n")
        marks.append((stops - 1, b"]," if number + 2 < per_line else b"]}"))
        spans.append((quotes[:, number] + len(key), stops))
    if not all(_all_read(block, places, text) for places, text in marks):
        return None
    ids = b"\n".join(_slices(block, starts + len(_START), quotes[:, 3])).decode().split("\n")
    return (ids, [_slices(block, *span) for span in spans]) if len(ids) == len(starts) else None


def _is_model(line: bytes, names: Sequence[str]) -> bool:
    """Whether the line is valid, compact, and ends in a flat map that has all the names."""
    if not (line.startswith(_START) and line.endswith(_END) and line.count(_MAP) == 1):
        return False
    signals = b'"' + line.partition(_MAP)[2]
    if b"{" in signals or signals.count(b"}") != 2:
        return False
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except INVALID:
        return False
    return all(b'"%b":' % name.encode() in signals for name in names)


def _windows(block: bytes, width: int) -> NDArray[np.void]:
    """Every run of `width` bytes in the block, as overlapping items."""
    return np.ndarray(max(len(block) - width + 1, 0), f"V{width}", block, strides=(1,))


def _all_read(block: bytes, places: Ints, text: bytes) -> bool:
    windows = _windows(block, len(text))
    return bool(places[-1] < len(windows) and windows[places].tobytes() == text * len(places))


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
