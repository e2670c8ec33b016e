"""A file of tokens, and where its documents begin by its index, in either trainer's format."""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from rp2_utils.blends.files import Files, Tables
from rp2_utils.token_builds.formats import HEADER, MAGIC, VERSION

T = TypeVar("T")
# A function from a document's number to its first token. The last document ends at the file's end.
StartOf = Callable[[int], int]

MEGATRON, NANOTRON = "megatron", "nanotron"
# For each format, the suffixes of its tokens and of its index.
SUFFIXES = {MEGATRON: (".bin", ".idx"), NANOTRON: (".ds", ".ds.index")}
# datatrove may add this to a file's name for its loss mask: a byte a token, and 0 for no loss.
MASK_SUFFIX = ".loss"
# The size of an index of no documents.
EMPTY_INDEX_BYTES = {MEGATRON: HEADER.size + 8, NANOTRON: 0}
# The type of the ids, by its code in Megatron's index, and by the bytes of one.
_TYPES_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
TYPES_BY_WIDTH: dict[int, np.dtype[np.integer]] = {2: np.dtype("<u2"), 4: np.dtype("<u4")}


@dataclass(frozen=True, slots=True)
class TokenFile:
    stem: str
    format: str
    dtype: np.dtype[np.integer]
    tokens: int
    documents: int
    # Megatron may store a document as several sequences, such as its sentences.
    sequences: int

    @classmethod
    def by_its_index(cls, files: Files, stem: str, format: str) -> "TokenFile":
        """Another tool's file. Refuses one whose index does not describe it."""
        path, index = (stem + suffix for suffix in SUFFIXES[format])
        size = files.expected[path].size
        describe = _of_megatron_index if format == MEGATRON else _of_nanotron_index
        found = describe(files, stem, size)
        if not found or found.tokens * found.dtype.itemsize != size:
            raise files.damaged(index, f"it is no {format} index of the {size:,} bytes of {path}")
        mask = files.expected.get(path + MASK_SUFFIX)
        if mask and mask.size != found.tokens:
            cause = f"it has {mask.size:,} bytes, for the {found.tokens:,} tokens of {path}"
            raise files.damaged(path + MASK_SUFFIX, cause)
        return found

    @property
    def path(self) -> str:
        return self.stem + SUFFIXES[self.format][0]

    def search_index(self, files: Files, use: Callable[[StartOf], T]) -> T:
        """What `use` finds from where the documents start. See `Files.search`."""
        index = self.stem + SUFFIXES[self.format][1]
        return files.search(index, lambda tables: use(self._start_of(tables)))

    def _start_of(self, tables: Tables) -> StartOf:
        if self.format == NANOTRON:
            end_of = tables(0, self.documents)
            return lambda number: end_of(number - 1) if number else 0
        # Each sequence's length, then each one's first byte, then each document's first sequence.
        sequences, width = self.sequences, self.dtype.itemsize
        offset_of = tables(HEADER.size + 4 * sequences, sequences)

        def start_of_sequence(number: int) -> int:
            return offset_of(number) // width if number < sequences else self.tokens

        if sequences == self.documents:
            return start_of_sequence
        first_sequence_of = tables(HEADER.size + 12 * sequences, self.documents + 1)
        return lambda number: start_of_sequence(first_sequence_of(number))


def _number_at(files: Files, path: str, start: int, layout: str) -> int:
    [number] = struct.unpack(layout, files.read(path, start, start + struct.calcsize(layout)).data)
    return int(number)


def _of_megatron_index(files: Files, stem: str, size: int) -> TokenFile | None:
    index = f"{stem}.idx"
    index_size = files.expected[index].size
    if index_size < HEADER.size:
        return None
    magic, version, code, sequences, edges = HEADER.unpack(files.read(index, 0, HEADER.size).data)
    is_whole = sequences and edges > 1 and index_size >= HEADER.size + 12 * sequences + 8 * edges
    if (magic, version) != (MAGIC, VERSION) or code not in _TYPES_BY_CODE or not is_whole:
        return None
    dtype, after_lengths = np.dtype(_TYPES_BY_CODE[code]), HEADER.size + 4 * sequences
    last_length = _number_at(files, index, after_lengths - 4, "<i")
    last_offset = _number_at(files, index, after_lengths + 8 * (sequences - 1), "<q")
    tokens = last_offset // dtype.itemsize + last_length
    return TokenFile(stem, MEGATRON, dtype, tokens, edges - 1, sequences)


def _of_nanotron_index(files: Files, stem: str, size: int) -> TokenFile | None:
    count, rest = divmod(files.expected[index := f"{stem}.ds.index"].size, 8)
    tokens = _number_at(files, index, 8 * (count - 1), "<q") if count and not rest else 0
    if tokens < 1 or size // tokens not in TYPES_BY_WIDTH:
        return None
    return TokenFile(stem, NANOTRON, TYPES_BY_WIDTH[size // tokens], tokens, count, count)
