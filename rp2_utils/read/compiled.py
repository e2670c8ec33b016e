"""The compiled path: `_scan.c` finds the values in a block of lines, and converts the chosen ones.

Each function returns None for anything out of the ordinary, and always if the module was not built
or RP2_PLAIN_READER is set. Its caller then takes the plain path, which gives the same rows.
"""

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rp2_utils.read.arrays import Floats, Ints, Mask
from rp2_utils.read.json_lines import JsonValues, Spans

_scan: ModuleType | None
try:
    from rp2_utils.read import _scan  # type: ignore[attr-defined,no-redef]
except ImportError:
    _scan = None

# What the scan finds in a line of signals beside the signals themselves.
_PARTS = ("quality_signals", "url", "source_domain")


def _module() -> Any:
    return None if os.environ.get("RP2_PLAIN_READER") else _scan


def is_in_use() -> bool:
    return _module() is not None


def scan_documents(block: bytes, names: tuple[str, ...], kinds: str) -> JsonValues | None:
    """Each line's fields. `kinds` has a letter for each: see `skip_field` in `_scan.c`."""
    if not is_in_use() or (found := _module().documents(block, names, kinds)) is None:
        return None
    return JsonValues(block, _table(found, len(names)), names)


def scan_signals(
    block: bytes, fields: tuple[str, ...], id_prefix: str
) -> tuple[Ints, JsonValues] | None:
    """Each line's row number and its fields: signals, or any of `_PARTS`.

    A map that is passed on whole must be valid JSON. Otherwise the signals that are not asked for
    need only be lists.
    """
    names, is_whole = tuple(name for name in fields if name not in _PARTS), _PARTS[0] in fields
    if not is_in_use() or (found := _module().signals(block, names, id_prefix, is_whole)) is None:
        return None
    table = _table(found, len(names) + len(_PARTS) + 1)
    values = JsonValues(block, table[:, :-1], (*names, *_PARTS)).only(fields)
    return table[:, -1, 0].astype(np.int64), values if is_whole else _compact(values)


def _compact(values: JsonValues) -> JsonValues:
    """In a block of their own, which is cheaper to join to others."""
    spans = values.spans.reshape(-1, 2)
    found = _convert(_module().copies, values.block, spans, np.empty(_size_of(spans), np.uint8))
    assert found
    return JsonValues.end_to_end(found[0].tobytes(), found[1], values.fields, len(values))


def _table(found: bytes, width: int) -> Spans:
    return np.frombuffer(found, np.int32).reshape(-1, width, 2)


def texts(block: bytes, spans: Spans) -> tuple[NDArray[np.uint8], Ints]:
    """The UTF-8 of JSON strings that are known to be valid, and where each begins in it."""
    found = _convert(_module().texts, block, spans, np.empty(_size_of(spans), np.uint8))
    assert found
    return found


def numbers(block: bytes, spans: Spans) -> Floats | None:
    """NaN stands for null."""
    found = _convert(_module().numbers, block, spans, np.empty(len(spans)))
    return found and found[0]


def scores(block: bytes, spans: Spans) -> tuple[Floats, Ints] | None:
    """From lists of [start, end, score]: a table of three columns, and each list's first row."""
    if not is_in_use():
        return None
    # A score takes at least eight bytes.
    found = _convert(_module().scores, block, spans, np.empty(3 * (_size_of(spans) // 8 + 1)))
    return found and (found[0].reshape(-1, 3), found[1] // 3)


def agreeing(documents: JsonValues, signals: JsonValues) -> Mask:
    """True for the rows whose two fields, a URL and a length, are plainly the same in both."""
    spans = [np.ascontiguousarray(one.spans) for one in (documents, signals)]
    marks = _module().agreeing(documents.block, spans[0], signals.block, spans[1])
    return np.frombuffer(marks, bool)


def _size_of(spans: Spans) -> int:
    return int((spans[:, 1] - spans[:, 0]).sum())


def _convert(
    function: Callable[..., bool], block: bytes, spans: Spans, out: NDArray[Any]
) -> tuple[NDArray[Any], Ints] | None:
    offsets = np.zeros(len(spans) + 1, np.int32)
    if not function(block, np.ascontiguousarray(spans), out, offsets[1:]):
        return None
    return out[: offsets[-1]], offsets.astype(np.int64)
