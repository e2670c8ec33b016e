"""The keys by which a list or a build can name a document: its id, its address and its digest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128_hexdigest

from rp2_utils.corpus.columns import REAL_URL, ROW, TEXT
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints
from rp2_utils.read.origin import Origin
from rp2_utils.read.rows import Rows
from rp2_utils.steps.entries import url_key

Hashes = NDArray[np.uint64]
# A batch of keys has these columns. `url` has the host alone if the source has no more.
KEYS = arrays.schema_of((ROW, "doc_id", "url", "digest"))
# How the corpus's digests start, and how ours do, which are of the text of a source that has none.
CORPUS_DIGEST, TEXT_DIGEST = "sha1:", "xxh128:"
_STRINGS_AT_ONCE = 1 << 14


@dataclass(frozen=True)
class KeyColumns:
    """The column of a source from which each key comes, or None to leave that key null."""

    doc_id: str | None = None
    url: str | None = None
    digest: str | None = None

    @classmethod
    def of(cls, origin: Origin) -> Self:
        """With neither digests nor texts, no copy can be known, so the id stands for the text."""
        choices = (("doc_id",), (REAL_URL, "source_domain"), ("digest", TEXT, "doc_id"))
        return cls(*(next(filter(origin.offers, names), None) for names in choices))

    @property
    def needed(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (self.doc_id, self.url, self.digest))))

    def keys_of(self, rows: Rows) -> pa.RecordBatch:
        def column(name: str | None) -> pa.Array:
            if name == TEXT:
                return text_digests(rows.original_text())
            return rows.column(name) if name else pa.nulls(len(rows), pa.string())

        columns = map(column, (self.doc_id, self.url, self.digest))
        return pa.RecordBatch.from_arrays([arrays.numbers(rows.numbers), *columns], schema=KEYS)


def text_digests(texts: pa.Array) -> pa.Array:
    data, offsets = arrays.bytes_of(texts)
    view = data.data
    each = (view[start:stop] for start, stop in pairwise(offsets.tolist()))
    return arrays.strings([TEXT_DIGEST + xxh3_128_hexdigest(text) for text in each])


def utf8_of(strings: pa.Array) -> Iterator[bytes]:
    """The bytes of each string, of which only some are in memory at once. A null is empty."""

    def piece(first: int) -> list[bytes]:
        view, offsets = arrays.bytes_of(strings.slice(first, _STRINGS_AT_ONCE))
        data = view.tobytes()
        return [data[start:stop] for start, stop in pairwise(offsets.tolist())]

    return chain.from_iterable(map(piece, range(0, len(strings), _STRINGS_AT_ONCE)))


def hashes_of(strings: pa.Array) -> Hashes:
    """Stored files hold these, so the hash must never change."""
    return np.fromiter(map(xxh3_64_intdigest, utf8_of(strings)), np.uint64, len(strings))


def url_hashes(urls: pa.Array) -> Hashes:
    """They are equal for two ways of writing one URL."""
    keys = (url_key(url.decode()).encode() for url in utf8_of(urls))
    return np.fromiter(map(xxh3_64_intdigest, keys), np.uint64)


@dataclass(frozen=True)
class EntriesByKey:
    """Pairs of a key's hash and the number of an entry that names it, in the order of the hashes.

    An entry's number is its place among the names of all lists.
    """

    hashes: Hashes
    entries: Ints

    @classmethod
    def of(cls, pieces: Sequence[tuple[Hashes, Ints]]) -> Self:
        """Each pair is kept once."""
        hashes = np.concatenate([np.empty(0, np.uint64), *(piece[0] for piece in pieces)])
        entries = np.concatenate([np.empty(0, np.int64), *(piece[1] for piece in pieces)])
        order = np.lexsort((entries, hashes))
        hashes, entries = hashes[order], entries[order]
        is_new = np.ones(len(order), bool)
        is_new[1:] = (hashes[1:] != hashes[:-1]) | (entries[1:] != entries[:-1])
        return cls(hashes[is_new], entries[is_new])

    def __len__(self) -> int:
        return len(self.hashes)

    def matches(self, wanted: Hashes) -> tuple[Ints, Ints]:
        """For each pair that has a wanted hash: its position in `wanted`, and its entry."""
        firsts = self.hashes.searchsorted(wanted)
        counts = self.hashes.searchsorted(wanted, "right") - firsts
        positions = np.repeat(np.arange(len(wanted)), counts)
        within = np.arange(len(positions)) - np.repeat(np.cumsum(counts) - counts, counts)
        return positions, self.entries[firsts[positions] + within]
