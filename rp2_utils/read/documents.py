"""A shard's documents file."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import compress
from typing import IO, Annotated, Any

import msgspec
import numpy as np

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.read.arrays import Ints
from rp2_utils.read.records import INVALID, check_line_count, decode_lines, lines_of
from rp2_utils.transfer.damage import Damage
from rp2_utils.transfer.inflate import line_blocks

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
# These three make a line a document. The text stays escaped until its row is known to be kept.
_REQUIRED = [("raw_content", msgspec.Raw), ("url", str), ("digest", str)]
_OPTIONAL: dict[str, Any] = {
    **dict.fromkeys(("title", "source_domain", "date_download", "cc_segment"), str),
    **dict.fromkeys(("language", "bucket"), str),
    **dict.fromkeys(("length", "nlines", "original_nlines", "original_length"), _Int64),
    **dict.fromkeys(("language_score", "perplexity"), float),
    "line_ids": list[_Int64],
}
_QUOTE = ord('"')


@cache
def _decoder(fields: frozenset[str]) -> Callable[[bytes], Any]:
    optional = [(name, kind | None, None) for name, kind in _OPTIONAL.items() if name in fields]
    document = msgspec.defstruct("Document", [*_REQUIRED, *optional], gc=False)
    return msgspec.json.Decoder(document).decode


@dataclass(frozen=True)
class DocumentBlock:
    """The documents among lines `start` to `stop`, with their row numbers."""

    start: int
    stop: int
    rows: Ints
    documents: list[Any]

    @property
    def bad_lines(self) -> int:
        return self.stop - self.start - len(self.documents)


def read_documents(
    file: IO[bytes], shard: Shard, fields: frozenset[str] = frozenset()
) -> Iterator[DocumentBlock]:
    """Only the named fields are decoded, but which lines are documents does not depend on them."""
    path, start, valid, decode = shard.path(DOCUMENTS), 0, 0, _decoder(fields)
    for block in line_blocks(file, path):
        documents = decode_lines(decode, block)
        check_line_count(stop := start + len(documents), path)
        rows = np.arange(start, stop)
        if not all(good := _with_text(documents)):
            _check_types(block, good, decode, start, path)
            rows, documents = rows[good], list(compress(documents, good))
        yield DocumentBlock(start, stop, rows, documents)
        start, valid = stop, valid + len(documents)
    if not valid:
        raise Damage("not one line is a document", path)


def _with_text(documents: list[Any]) -> list[bool]:
    return [one is not None and memoryview(one.raw_content)[0] == _QUOTE for one in documents]


def _check_types(
    block: bytes, good: list[bool], decode: Callable[[bytes], Any], start: int, path: str
) -> None:
    """A document whose field cannot go in its column must not pass for a bad line."""
    is_document = _with_text(decode_lines(_decoder(frozenset()), block))
    for place, line in enumerate(lines_of(block)):
        if is_document[place] and not good[place]:
            try:
                decode(line)
            except INVALID as error:
                raise Damage(f"row {start + place} has a wrong field ({error})", path) from None
