"""Reading the file of a fastText classifier, a piece at a time. Any other file is refused."""

import os
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO, Self

import numpy as np
from numpy.typing import NDArray

from rp2_utils.errors import UsageError
from rp2_utils.kernels.scoring import MOST_LABELS, MOST_WORD_NGRAMS

# The magic number, the version, and the arguments of the training.
_HEADER = struct.Struct("<14id")
# The numbers of entries, words, labels and tokens, and of the n-grams that pruning kept, or -1.
_DICTIONARY = struct.Struct("<3i2q")
# Whether the matrix is quantised, and its numbers of rows and columns.
_MATRIX = struct.Struct("<?2q")
_MAGIC, _SUPERVISED, _SOFTMAX, _ONE_VS_ALL = 793712314, 3, 3, 4
# After an entry's text come a NUL, its count, and whether it is a label.
_ENTRY_END = 10
_PIECE_BYTES, _LONGEST_ENTRY = 1 << 22, 1 << 24
_MOST_DIMENSIONS, _MOST_CHARACTERS = 1 << 14, 64
_ANNOTATE = "Run it in a step of your own, with rp2_utils.Annotate"


@dataclass(frozen=True)
class Header:
    dimensions: int
    word_ngrams: int
    is_one_vs_all: bool
    buckets: int
    shortest: int
    longest: int
    words: int
    labels: int

    @classmethod
    def read(cls, file: IO[bytes], name: str) -> Self:
        """This reads a hundred bytes, so a file that is no model is refused at once."""
        file.seek(0)
        start = file.read(_HEADER.size + _DICTIONARY.size)
        if not start.startswith(struct.pack("<i", _MAGIC)):
            raise _refusal(name, "is no fastText model", "Give the .bin file that fastText saved")
        if len(start) < _HEADER.size + _DICTIONARY.size:
            raise _cut(name)
        _, version, dimensions, _, _, _, _, ngrams, loss, kind, buckets, *rest = (
            _HEADER.unpack_from(start)
        )
        entries, words, labels, _, pruned = _DICTIONARY.unpack_from(start, _HEADER.size)
        shortest, longest = rest[0], rest[1] if version == 12 else 0  # as fastText reads version 11
        if version not in (11, 12):
            raise _refusal(
                name, f"has version {version} of fastText's format, and not 11 or 12", _ANNOTATE
            )
        if kind != _SUPERVISED:
            raise _refusal(
                name, "is an unsupervised model, which has no labels", "Give a classifier"
            )
        if pruned >= 0:
            raise _quantised(name)
        if loss not in (_SOFTMAX, _ONE_VS_ALL):
            raise _refusal(
                name, "was trained with a loss other than softmax or one-vs-all", _ANNOTATE
            )
        sizes_fit = min(dimensions, labels) > 0 and min(words, buckets, shortest, longest) >= 0
        if not sizes_fit or entries != words + labels or ((ngrams > 1 or longest) and not buckets):
            raise _damaged(name, "the sizes in its header contradict each other")
        limits = {
            "labels": (labels, MOST_LABELS),
            "dimensions": (dimensions, _MOST_DIMENSIONS),
            "words in an n-gram": (ngrams, MOST_WORD_NGRAMS),
            "characters in an n-gram": (longest, _MOST_CHARACTERS),
        }
        for what, (count, most) in limits.items():
            if count > most:
                raise _refusal(name, f"has {count:,} {what}, and the limit is {most:,}", _ANNOTATE)
        return cls(
            dimensions,
            max(1, ngrams),
            loss == _ONE_VS_ALL,
            buckets,
            shortest,
            longest,
            words,
            labels,
        )


class ModelFile:
    """An open model whose layout has been checked against the file's size."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file, self.name, self.header = file, name, Header.read(file, name)
        header, size = self.header, file.seek(0, os.SEEK_END)
        self._rows, start = header.words + header.buckets, _HEADER.size + _DICTIONARY.size
        if start + _ENTRY_END * (header.words + header.labels) > size:
            raise _cut(name)
        self.labels: list[str] = []
        for number, entry in enumerate(self.entries()):
            start += len(entry) + _ENTRY_END
            if number >= header.words:
                self.labels.append(entry.decode(errors="replace"))
        self._input = self._matrix_at(start, self._rows, size)
        self._output = self._matrix_at(self._end_of(self._input, self._rows), header.labels, size)
        if self._end_of(self._output, header.labels) != size:
            raise _damaged(name, "it goes on after its last matrix")

    def _end_of(self, start: int, rows: int) -> int:
        return start + 4 * rows * self.header.dimensions

    def _matrix_at(self, start: int, rows: int, size: int) -> int:
        """Where the numbers of the matrix begin."""
        self._file.seek(start)
        if len(head := self._file.read(_MATRIX.size)) < _MATRIX.size:
            raise _cut(self.name)
        is_quantised, *shape = _MATRIX.unpack(head)
        if shape != [rows, self.header.dimensions]:
            raise (
                _quantised(self.name)
                if is_quantised
                else _damaged(self.name, "a matrix has another size than its header gives")
            )
        if self._end_of(start + _MATRIX.size, rows) > size:
            raise _cut(self.name)
        return start + _MATRIX.size

    def entries(self) -> Iterator[bytes]:
        """The words, and then the labels."""
        self._file.seek(_HEADER.size + _DICTIONARY.size)
        piece, at = b"", 0
        for number in range(self.header.words + self.header.labels):
            while (end := piece.find(b"\0", at)) < 0 or end + _ENTRY_END > len(piece):
                if len(piece) - at > _LONGEST_ENTRY:
                    raise _damaged(self.name, "a word in its dictionary does not end")
                if not (more := self._file.read(_PIECE_BYTES)):
                    raise _cut(self.name)
                piece, at = piece[at:] + more, 0
            if piece[end + _ENTRY_END - 1] != (number >= self.header.words):
                raise _damaged(
                    self.name, "its dictionary does not have the words that its header counts"
                )
            yield piece[at:end]
            at = end + _ENTRY_END

    def output_matrix(self) -> NDArray[np.float32]:
        return self._read_rows(self._output, self.header.labels)

    def input_pieces(self) -> Iterator[NDArray[np.float32]]:
        count = max(1, _PIECE_BYTES // (4 * max(self.header.dimensions, self.header.labels)))
        for first in range(0, self._rows, count):
            yield self._read_rows(self._end_of(self._input, first), min(count, self._rows - first))

    def _read_rows(self, start: int, rows: int) -> NDArray[np.float32]:
        self._file.seek(start)
        if len(data := self._file.read(size := self._end_of(0, rows))) < size:
            raise _cut(self.name)
        matrix = np.frombuffer(data, "<f4").reshape(rows, -1)
        # A larger weight would overflow the folded table.
        if not -1e15 < matrix.min() <= matrix.max() < 1e15:
            raise _damaged(self.name, "some of its weights are not numbers, or are huge")
        return matrix


def _refusal(name: str, cause: str, cure: str) -> UsageError:
    return UsageError(f"score: {name} {cause}. {cure}.")


def _cut(name: str) -> UsageError:
    return _refusal(
        name, "is cut short: it cannot hold the sizes in its header", "Fetch or copy it again"
    )


def _damaged(name: str, cause: str) -> UsageError:
    return _refusal(name, f"is damaged: {cause}", "Fetch or train it again")


def _quantised(name: str) -> UsageError:
    return _refusal(
        name,
        "is quantised",
        f"Give the .bin file that it was made from, or {_ANNOTATE[0].lower()}{_ANNOTATE[1:]}",
    )
