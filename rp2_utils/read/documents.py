"""A shard's documents file."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Annotated

import msgspec
import numpy as np

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.read.arrays import Ints
from rp2_utils.read.records import decode_each
from rp2_utils.transfer.damage import Damage
from rp2_utils.transfer.inflate import gzip_lines

Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_QUOTE = ord('"')


class Document(msgspec.Struct, gc=False):
    """What a line must be to count as a document, whichever columns are asked for."""

    raw_content: msgspec.Raw  # left escaped until the row is known to be kept
    url: str
    digest: str
    title: str | None = None
    source_domain: str | None = None
    date_download: str | None = None
    length: Int64 | None = None
    nlines: Int64 | None = None
    cc_segment: str | None = None
    original_nlines: Int64 | None = None
    original_length: Int64 | None = None
    line_ids: list[Int64] | None = None
    language: str | None = None
    language_score: float | None = None
    perplexity: float | None = None
    bucket: str | None = None


_decode = msgspec.json.Decoder(Document).decode


@dataclass(frozen=True)
class DocumentBlock:
    """The documents among lines `start` to `stop`, with their row numbers."""

    start: int
    stop: int
    rows: Ints
    documents: list[Document]

    @property
    def bad_lines(self) -> int:
        return self.stop - self.start - len(self.documents)


def read_documents(file: IO[bytes], shard: Shard) -> Iterator[DocumentBlock]:
    path, start, valid = shard.path(DOCUMENTS), 0, 0
    for lines in gzip_lines(file, path):
        found = {
            row: document
            for row, document in enumerate(decode_each(_decode, lines), start)
            if document is not None and memoryview(document.raw_content)[0] == _QUOTE
        }
        rows = np.fromiter(found, np.int64, len(found))
        yield DocumentBlock(start, start + len(lines), rows, list(found.values()))
        start, valid = start + len(lines), valid + len(found)
    if not valid:
        raise Damage("not one line is a document", path)
