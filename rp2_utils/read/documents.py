"""A shard's documents file, and the ids by which its other files name the documents."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import IO, Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.read import arrays, compiled
from rp2_utils.read.arrays import Ints, type_of
from rp2_utils.read.json_lines import (
    INVALID,
    JsonValues,
    check_bad_lines,
    check_line_count,
    decode_line,
    decode_lines,
    lines_of,
    read_leniently,
)
from rp2_utils.storage.damage import Damage, line_blocks

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class Document(msgspec.Struct, gc=False):
    """The first three fields, as strings, make a line a document.

    Every job checks every field, so that all agree on what is damaged.
    """

    raw_content: str
    url: str
    digest: str
    title: str | None = None
    source_domain: str | None = None
    date_download: str | None = None
    cc_segment: str | None = None
    language: str | None = None
    bucket: str | None = None
    length: _Int64 | None = None
    nlines: _Int64 | None = None
    original_nlines: _Int64 | None = None
    original_length: _Int64 | None = None
    language_score: float | None = None
    perplexity: float | None = None
    # A list or null. Its items are read only on request, and it is null if they are no numbers.
    line_ids: msgspec.Raw = msgspec.Raw(b"null")


_FIELDS = Document.__struct_fields__
# Their types, for the compiled path: S is a required string, s an optional one, i an integer, f any
# number and l a list.
_KINDS = "SSS" + "s" * 6 + "i" * 4 + "f" * 2 + "l"
_DECODER = msgspec.json.Decoder(Document)
_LINE_IDS = msgspec.json.Decoder(list[_Int64] | None)
_BUILDERS: dict[pa.DataType, Callable[[Any], pa.Array]] = {
    pa.string(): arrays.strings,
    pa.int64(): arrays.integers,
    pa.float64(): arrays.floats,
}


class Documents(ABC):
    """Some lines of the file that are known to be documents."""

    @abstractmethod
    def take(self, places: Ints) -> "Documents": ...

    @abstractmethod
    def column(self, field: str) -> pa.Array: ...

    def as_json(self, fields: tuple[str, ...]) -> JsonValues | None:
        """These fields as they are written, if the compiled path read them."""
        return None


@dataclass(frozen=True)
class _Decoded(Documents):
    """From the plain path."""

    documents: list[Document]

    def take(self, places: Ints) -> Documents:
        return _Decoded([self.documents[place] for place in places.tolist()])

    def column(self, field: str) -> pa.Array:
        values = list(map(attrgetter(field), self.documents))
        return _line_ids(values) if field == "line_ids" else _BUILDERS[type_of(field)](values)


@dataclass(frozen=True)
class _Scanned(Documents):
    """From the compiled path. A value is converted only if its column is asked for."""

    values: JsonValues

    def take(self, places: Ints) -> Documents:
        return _Scanned(self.values[places])

    def as_json(self, fields: tuple[str, ...]) -> JsonValues:
        return self.values.only(fields)

    def column(self, field: str) -> pa.Array:
        values, spans, kind = self.values, self.values.spans_of(field), type_of(field)
        if field == "line_ids":
            return _line_ids(values.raw(field))
        if kind == pa.string():
            return arrays.utf8(*compiled.texts(values.block, spans), values.is_there(field))
        if (numbers := compiled.numbers(values.block, spans)) is None:
            return _BUILDERS[kind](list(map(msgspec.json.decode, values.raw(field))))
        if kind == pa.int64():
            return arrays.numbers(np.nan_to_num(numbers).astype(np.int64), values.is_there(field))
        return arrays.floats(numbers)


@dataclass(frozen=True)
class DocumentBlock:
    """The documents among the lines before `stop`, with their row numbers."""

    stop: int
    rows: Ints
    documents: Documents


def read_documents(file: IO[bytes], shard: Shard, gaps: Counter[str]) -> Iterator[DocumentBlock]:
    path, start, valid = shard.path(DOCUMENTS), 0, 0
    for lines in line_blocks(file, path):
        if scanned := compiled.scan_documents(lines, _FIELDS, _KINDS):
            stop = start + len(scanned)
            block = DocumentBlock(stop, np.arange(start, stop), _Scanned(scanned))
        else:
            block = _read_plainly(lines, start, path, gaps)
        check_line_count(block.stop, path)
        yield block
        start, valid = block.stop, valid + len(block.rows)
    if not valid:
        raise Damage("not one line is a document", path)
    check_bad_lines(start - valid, start, "documents", path)


def _read_plainly(block: bytes, start: int, path: str, gaps: Counter[str]) -> DocumentBlock:
    if (documents := decode_lines(_DECODER, block)) and all(map(_has_list_of_lines, documents)):
        stop = start + len(documents)
        return DocumentBlock(stop, np.arange(start, stop), _Decoded(documents))
    lines, found = lines_of(block), {}
    for row, line in enumerate(lines, start):
        if b"{" not in line:
            continue
        document = decode_line(_DECODER, line)
        if document is None or not _has_list_of_lines(document):
            document = _unusual_document(line, row, path, gaps)
        if document is not None:
            found[row] = document
    gaps["bad_document_lines"] += len(lines) - len(found)
    rows = np.fromiter(found, np.int64, len(found))
    return DocumentBlock(start + len(lines), rows, _Decoded(list(found.values())))


def _has_list_of_lines(document: Document) -> bool:
    """Or null. The decoder leaves that field as it is written."""
    return memoryview(document.line_ids)[0] in b"[n"


def _unusual_document(line: bytes, row: int, path: str, gaps: Counter[str]) -> Document | None:
    """A document with NaN, a lone surrogate, or 10.0 for 10. None if the line is no document."""
    record, had_surrogates = read_leniently(line)
    required = ("raw_content", "url", "digest")
    if not isinstance(record, dict) or not all(isinstance(record.get(k), str) for k in required):
        return None
    gaps["rows_with_lone_surrogates"] += had_surrogates
    fields = {name: _whole_numbers(record.get(name)) for name in Document.__struct_fields__}
    try:
        document = _DECODER.decode(msgspec.json.encode(fields))
    except (*INVALID, OverflowError) as error:
        raise Damage(f"row {row} has a wrong field ({error})", path) from None
    if not _has_list_of_lines(document):
        raise Damage(f"row {row} has a wrong field (line_ids is not a list)", path)
    return document


def _line_ids(values: Sequence[Any]) -> pa.Array:
    """From their JSON. A list that holds anything but whole numbers is null."""

    def decoded(value: Any) -> Any:
        with suppress(*INVALID):
            return _LINE_IDS.decode(value)
        with suppress(*INVALID):
            items = _whole_numbers(read_leniently(bytes(value))[0])
            return _LINE_IDS.decode(msgspec.json.encode(items))
        return None

    return arrays.integer_lists(list(map(decoded, values)))


def _whole_numbers(value: object) -> object:
    def whole(item: object) -> object:
        return int(item) if isinstance(item, float) and item.is_integer() else item

    return list(map(whole, value)) if isinstance(value, list) else whole(value)


def _id_pattern(shard: Shard) -> str:
    return re.escape(shard.id_prefix) + "(?:0|[1-9][0-9]{0,8})"


def rows_of(ids: Sequence[str], shard: Shard, path: str) -> Ints:
    """The row numbers in the ids, which must all be this shard's."""
    is_ours = re.compile(_id_pattern(shard)).fullmatch
    if not all(map(is_ours, ids)):
        wrong = next(one for one in ids if not is_ours(one))
        raise Damage(f"holds an id of another shard ({wrong[:80]!r})", path)
    start = len(shard.id_prefix)
    return np.array([int(one[start:]) for one in ids], np.int64)


def rows_if_sound(ids: pa.Array, shard: Shard) -> Ints | None:
    """`rows_of` for a column, several times faster. None if `rows_of` must look at the ids."""
    import pyarrow.compute as pc

    if ids.type not in (pa.string(), pa.large_string()):
        return None
    if not arrays.as_mask(pc.match_substring_regex(ids, f"^{_id_pattern(shard)}$")).all():
        return None
    numbers = pc.binary_replace_slice(ids, 0, len(shard.id_prefix), "").cast(pa.int64())
    return arrays.as_numpy(numbers, np.int64)


def disagreement(shard: Shard, component: str, cause: str, final: bool = False) -> Damage:
    """Either of the two files may be the wrong one."""
    documents = shard.path(DOCUMENTS)
    return Damage(
        f"does not match {documents}: {cause}", shard.path(component), documents, final=final
    )


def check_within(last_row: int, lines: int | None, shard: Shard, component: str) -> None:
    """`lines` is the length of the documents file, or None if that was not read."""
    if lines is not None and last_row >= lines:
        cause = f"the id of row {last_row} is past the last document, row {lines - 1}"
        raise disagreement(shard, component, cause)
