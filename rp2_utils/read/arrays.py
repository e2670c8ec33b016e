"""Arrow types, and arrays straight from buffers.

`pyarrow.array` would import pandas and copy each string. Types are fixed, never inferred.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.shard import COMPONENT_COLUMNS

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
_NUMBER_BYTES = 8


def offsets_of(items: Sequence[Any]) -> Ints:
    offsets = np.zeros(len(items) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, items), np.int64, len(items)), out=offsets[1:])
    return offsets


def _bits(mask: Mask) -> pa.Buffer:
    return pa.py_buffer(np.packbits(mask, bitorder="little"))


def _validity(valid: Mask | None) -> pa.Buffer | None:
    return None if valid is None or valid.all() else _bits(valid)


def _present(items: Sequence[Any]) -> Mask | None:
    return np.array([item is not None for item in items], bool) if None in items else None


def utf8(data: bytes | NDArray[np.uint8], offsets: Ints, valid: Mask | None = None) -> pa.Array:
    buffers = [_validity(valid), pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.string(), len(offsets) - 1, buffers)


def encoded(items: Sequence[bytes], valid: Mask | None = None) -> pa.Array:
    return utf8(b"".join(items), offsets_of(items), valid)


def strings(items: Sequence[str | None]) -> pa.Array:
    return encoded([(item or "").encode() for item in items], _present(items))


def numbers(values: NDArray[Any], valid: Mask | None = None) -> pa.Array:
    buffers = [_validity(valid), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def floats(values: Floats | Sequence[float | None]) -> pa.Array:
    """NaN becomes null: JSON has no NaN of its own."""
    array = np.asarray(values, np.float64)
    return numbers(array, ~np.isnan(array))


def integers(items: Sequence[int | None]) -> pa.Array:
    return numbers(np.array([item or 0 for item in items], np.int64), _present(items))


def booleans(values: Mask, valid: Mask | None = None) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(values), [_validity(valid), _bits(values)])


def lists(values: pa.Array, offsets: Ints, valid: Mask | None) -> pa.Array:
    buffers = [_validity(valid), pa.py_buffer(offsets.astype(np.int32))]
    return pa.Array.from_buffers(
        pa.list_(values.type), len(offsets) - 1, buffers, children=[values]
    )


def integer_lists(items: Sequence[list[int] | None]) -> pa.Array:
    filled = [item or [] for item in items]
    values = np.fromiter(chain.from_iterable(filled), np.int64)
    return lists(numbers(values), offsets_of(filled), _present(items))


def as_numpy(array: pa.Array, dtype: Any) -> NDArray[Any]:
    """A view of an array of numbers that has no nulls."""
    return np.frombuffer(array.buffers()[1] or b"", dtype)[array.offset :][: len(array)]


def as_floats(array: pa.Array, dtype: Any = np.float64) -> Floats:
    """An array of numbers of this type, with NaN for null."""
    return np.where(is_valid(array), as_numpy(array, dtype), np.nan)


def as_mask(array: pa.Array) -> Mask:
    """True where an array of booleans is true, and False where it is false or null."""
    return _unpacked(array, 1) & is_valid(array)


def is_valid(array: pa.Array) -> Mask:
    return _unpacked(array, 0) if array.null_count else np.ones(len(array), bool)


def _unpacked(array: pa.Array, buffer: int) -> Mask:
    packed = np.frombuffer(array.buffers()[buffer] or b"", np.uint8)
    return np.unpackbits(packed, bitorder="little").view(bool)[array.offset :][: len(array)]


def bytes_of(texts: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """A view of the UTF-8 of all the texts, and where each begins in it."""
    _, offset_buffer, data = texts.buffers()
    offsets = np.frombuffer(offset_buffer, np.int32)[texts.offset :][: len(texts) + 1]
    view = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return view, (offsets - offsets[0]).astype(np.int64)


def character_counts(texts: pa.Array) -> Ints:
    import pyarrow.compute as pc

    return as_numpy(pc.utf8_length(texts), np.int32).astype(np.int64)


def value_bytes(column: pa.Array) -> Ints:
    """About the size of each value. It depends on the value alone, and not on its buffers."""
    if not (pa.types.is_list(column.type) or column.type in (pa.string(), pa.binary())):
        return np.full(len(column), _NUMBER_BYTES)
    offsets = np.frombuffer(column.buffers()[1], np.int32)[column.offset :][: len(column) + 1]
    ends = offsets.astype(np.int64)
    if pa.types.is_list(column.type):
        if pa.types.is_primitive(item := column.type.value_type):
            ends *= max(1, item.bit_width // 8)
        else:
            ends = np.append(0, np.cumsum(value_bytes(column.values)))[ends]
    return np.where(is_valid(column), np.diff(ends), 0) + _NUMBER_BYTES


def joined(batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
    """A copy of the batches as one."""
    columns = zip(*(batch.columns for batch in batches), strict=True)
    return pa.RecordBatch.from_arrays(
        list(map(pa.concat_arrays, columns)), schema=batches[0].schema
    )


def replaced(texts: pa.Array, changes: Mapping[int, bytes]) -> pa.Array:
    """The texts, with those at some places exchanged for other UTF-8."""
    data, offsets = bytes_of(texts)
    parts: list[Any] = []
    lengths, copied = np.diff(offsets), 0
    for place in sorted(changes):
        parts += (data[copied : offsets[place]].data, changes[place])
        lengths[place], copied = len(changes[place]), offsets[place + 1]
    return utf8(b"".join([*parts, data[copied:].data]), np.append(0, np.cumsum(lengths)))


_TYPE_NAMES = {
    **dict.fromkeys(("length", "nlines", "original_nlines", "original_length"), "int64"),
    **dict.fromkeys((ROW, CLUSTER_SIZE), "int64"),
    **dict.fromkeys(("language_score", "perplexity"), "float64"),
    "line_ids": "list:int64",
    **COMPONENT_COLUMNS,
}


def type_named(name: str) -> pa.DataType:
    """Raises ValueError for a name that Arrow does not know."""
    item = pa.type_for_alias(name.removeprefix("list:"))
    return pa.list_(item) if name.startswith("list:") else item


def type_of(column: str) -> pa.DataType:
    return type_named(_TYPE_NAMES.get(column, "string"))


def schema_of(columns: Iterable[str], added: Mapping[str, str] | None = None) -> pa.Schema:
    """`added` has the type names of columns that are not the corpus's own."""
    added = added or {}
    return pa.schema(
        [(name, type_named(added[name]) if name in added else type_of(name)) for name in columns]
    )
