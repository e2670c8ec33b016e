"""A shard's documents file, and the ids by which its other files name the documents."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import compress
from typing import IO, Annotated, Any

import msgspec
import numpy as np

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.read.arrays import Ints
from rp2_utils.read.json_lines import (
    INVALID,
    LIST_OR_NULL,
    check_line_count,
    decode_lines,
    lines_of,
    read_leniently,
)
from rp2_utils.storage.damage import Damage, line_blocks

_NUMBER = r"(?:0|[1-9][0-9]{0,8})"


@lru_cache(maxsize=16)
def _pattern(prefix: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{re.escape(prefix)}{_NUMBER}\n)*+")


@cache
def _numerals() -> list[str]:
    return [f"{row}\n" for row in range(40_000)]


def rows_of(ids: Sequence[str], shard: Shard, path: str) -> Ints:
    """The row numbers in the ids, which must all be this shard's."""
    prefix = shard.id_prefix
    text = "\n".join([*ids, ""])
    # Nearly always the rows simply follow one another.
    if (last := text[-12:-1].rpartition("/")[2]).isdecimal():
        start, stop = int(last) + 1 - len(ids), int(last) + 1
        numerals = _numerals()[max(start, 0) : stop]
        if len(numerals) == len(ids) and text == prefix + prefix.join(numerals):
            return np.arange(start, stop)
    if text.count("\n") != len(ids) or not _pattern(prefix).fullmatch(text):
        wrong = next(
            one for one in ids if "\n" in one or not _pattern(prefix).fullmatch(f"{one}\n")
        )
        raise Damage(f"holds an id of another shard ({wrong[:80]!r})", path)
    return np.fromstring(text.replace(prefix, ""), np.int64, sep="\n")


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


_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_QUOTE = ord('"')


class Document(msgspec.Struct, gc=False):
    """The first three fields, as strings, make a line a document.

    Every job checks every field, so that all agree on what is damaged. The text stays escaped
    until its row is known to be kept.
    """

    raw_content: msgspec.Raw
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


_DECODER = msgspec.json.Decoder(Document)
_decode_line_ids: Callable[[Any], list[int] | None] = msgspec.json.Decoder(
    list[_Int64] | None
).decode


@dataclass(frozen=True)
class DocumentBlock:
    """The documents among the lines before `stop`, with their row numbers."""

    stop: int
    rows: Ints
    documents: list[Document]


def read_documents(file: IO[bytes], shard: Shard, gaps: Counter[str]) -> Iterator[DocumentBlock]:
    path, start, valid = shard.path(DOCUMENTS), 0, 0
    for block in line_blocks(file, path):
        found: list[Any] = list(decode_lines(_DECODER, block))
        check_line_count(stop := start + len(found), path)
        rows = np.arange(start, stop)
        good = _have_right_kinds(found)
        if not all(good):
            for place, line in enumerate(lines_of(block)):
                if not good[place] and b"{" in line:
                    found[place] = _unusual_document(line, start + place, path, gaps)
                    good[place] = found[place] is not None
            gaps["bad_document_lines"] += good.count(False)
            rows, found = rows[good], list(compress(found, good))
        yield DocumentBlock(stop, rows, found)
        start, valid = stop, valid + len(found)
    if not valid:
        raise Damage("not one line is a document", path)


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
    if not all(_have_right_kinds([document])):
        raise Damage(f"row {row} has a wrong field (line_ids is not a list)", path)
    return document


def _have_right_kinds(found: list[Document | None]) -> list[bool]:
    """Whether each has a string and a list in the two fields that the decoder leaves raw."""
    return [
        one is not None
        and memoryview(one.raw_content)[0] == _QUOTE
        and memoryview(one.line_ids)[0] in LIST_OR_NULL
        for one in found
    ]


def line_ids_of(document: Document) -> list[int] | None:
    with suppress(*INVALID):
        return _decode_line_ids(document.line_ids)
    with suppress(*INVALID):
        items = _whole_numbers(read_leniently(bytes(document.line_ids))[0])
        return _decode_line_ids(msgspec.json.encode(items))
    return None


def _whole_numbers(value: object) -> object:
    def whole(item: object) -> object:
        return int(item) if isinstance(item, float) and item.is_integer() else item

    return list(map(whole, value)) if isinstance(value, list) else whole(value)
