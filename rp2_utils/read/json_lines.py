"""Lines of JSON to records, by the plain path: msgspec, and `json.loads` for what that refuses."""

import io
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.read.arrays import Ints, Mask, offsets_of, utf8
from rp2_utils.storage.damage import Damage, past_limit
from rp2_utils.storage.source import MAX_ROWS

T = TypeVar("T")
INVALID = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
# A start and a stop for each row and field.
Spans = NDArray[np.int32]
# A sound file may have this many bad lines, or 1% of its lines if that is more.
STRAY_LINES = 2
_SURROGATE = re.compile("[\ud800-\udfff]")


class AnyList(msgspec.Struct, array_like=True, gc=False):
    """Decodes any JSON list, and keeps none of its items."""


@dataclass(frozen=True)
class JsonValues:
    """A table of JSON values that are not decoded yet, as spans of a block. Null's is empty."""

    block: bytes
    spans: Spans
    fields: tuple[str, ...]

    @classmethod
    def of(cls, columns: Mapping[str, Sequence[Any]], count: int) -> Self:
        """From the JSON of each field's values, as bytes or `msgspec.Raw`."""
        values = [value for row in zip(*columns.values(), strict=True) for value in row]
        return cls.end_to_end(b"".join(values), offsets_of(values), tuple(columns), count)

    @classmethod
    def end_to_end(cls, block: bytes, offsets: Ints, fields: tuple[str, ...], count: int) -> Self:
        """For a block that holds nothing but the values, row by row."""
        spans = np.stack([offsets[:-1], offsets[1:]], axis=1).astype(np.int32)
        is_there = spans[:, 1] > spans[:, 0]
        is_there[is_there] = np.frombuffer(block, np.uint8)[spans[is_there, 0]] != ord("n")
        return cls(block, (spans * is_there[:, None]).reshape(count, len(fields), 2), fields)

    @classmethod
    def nulls(cls, fields: tuple[str, ...], count: int) -> Self:
        return cls(b"", np.zeros((count, len(fields), 2), np.int32), fields)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all parts, in one block that has only the bytes around their values."""
        pieces, tables, size = [], [], 0
        for part in parts:
            is_there = part.spans[..., 1:] > 0
            stop = int(part.spans.max(initial=0))
            start = int(part.spans.min(initial=stop, where=is_there))
            pieces.append(memoryview(part.block)[start:stop])
            tables.append((part.spans + (size - start)) * is_there)
            size += stop - start
        return cls(b"".join(pieces), np.concatenate(tables), parts[0].fields)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, spans=self.spans[rows])

    def only(self, fields: tuple[str, ...]) -> Self:
        places = list(map(self.fields.index, fields))
        return replace(self, spans=self.spans[:, places], fields=fields)

    def spans_of(self, field: str) -> Spans:
        return self.spans[:, self.fields.index(field)]

    def is_there(self, field: str) -> Mask:
        """False where the value is null."""
        return self.spans_of(field)[:, 1] > 0

    def raw(self, field: str) -> list[bytes]:
        return [self.block[start:stop] or b"null" for start, stop in self.spans_of(field).tolist()]


def lines_of(block: bytes) -> list[bytes]:
    """Only the byte \\n ends a line: text can hold U+2028 and the like."""
    return io.BytesIO(block).readlines()


def check_line_count(count: int, path: str) -> None:
    if count > MAX_ROWS:
        raise past_limit(f"{MAX_ROWS:,} lines", path)


def are_too_many(bad_lines: int, lines: int) -> bool:
    return bad_lines > max(STRAY_LINES, lines / 100)


def check_bad_lines(bad_lines: int, lines: int, expected: str, path: str) -> None:
    if are_too_many(bad_lines, lines):
        raise Damage(f"{bad_lines:,} of its {lines:,} lines are not {expected}", path)


def decode_lines(decoder: "msgspec.json.Decoder[T]", block: bytes) -> list[T] | None:
    """A record for each line. None if the strict decoder refuses any."""
    with suppress(*INVALID, pa.ArrowInvalid):
        utf8(block, np.array([0, len(block)])).validate(full=True)
        return list(map(decoder.decode, io.BytesIO(block)))
    return None


def decode_line(decoder: "msgspec.json.Decoder[T]", line: bytes) -> T | None:
    """None if the strict decoder refuses the line."""
    try:
        line.decode()  # msgspec does not check the UTF-8 of what it skips or leaves raw
        return decoder.decode(line)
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
