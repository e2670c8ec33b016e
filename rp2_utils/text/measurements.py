"""What the signals of a batch of texts are made from. Each is computed once, when first needed."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from rp2_utils.read.arrays import Floats, Ints, bytes_of
from rp2_utils.text import repetition
from rp2_utils.text.characters import Bytes, characters
from rp2_utils.text.phrases import Phrases, phrases_of
from rp2_utils.text.raw_counts import Lines, Marks, Pieces, count_marks, count_pieces, find_lines
from rp2_utils.text.words import Hashes, Words, word_hashes, words_of


@dataclass
class Measurements:
    texts: pa.Array
    stop_words: Phrases | None = None
    bad_words: Phrases | None = None

    @cached_property
    def _raw(self) -> tuple[Bytes, Ints]:
        data, offsets = bytes_of(self.texts)
        # numba would compile each kernel a second time for an array that is read-only.
        return np.require(data, requirements="W"), offsets

    @cached_property
    def pieces(self) -> Pieces:
        return Pieces(
            *count_pieces(*self._raw, characters().flags, self.stop_words or phrases_of([]))
        )

    @cached_property
    def marks(self) -> Marks:
        return Marks(*count_marks(*self._raw, characters().flags))

    @cached_property
    def lines(self) -> Lines:
        of_documents, table = find_lines(*self._raw, characters().flags)
        return Lines(of_documents, *table)

    @cached_property
    def line_starts(self) -> Ints:
        starts = np.append(0, self.lines.ends)
        starts[self.lines.of_documents] = 0
        return starts[:-1]

    @cached_property
    def lengths(self) -> Ints:
        """Of the raw texts, in characters."""
        firsts = self.lines.of_documents
        return np.where(np.diff(firsts) > 0, np.append(0, self.lines.ends)[firsts[1:]], 0)

    @cached_property
    def words(self) -> Words:
        return words_of(self.texts)

    @cached_property
    def word_counts(self) -> Ints:
        return np.diff(self.words.of_documents)

    @cached_property
    def letters(self) -> Ints:
        return np.diff(self.words.letters[self.words.of_documents])

    def normalised_lengths(self, groups: Ints) -> Ints:
        """The letters of each group of words, and the spaces between them."""
        lengths: Ints = np.diff(self.words.letters[groups]) + np.maximum(np.diff(groups) - 1, 0)
        return lengths

    @cached_property
    def hashes(self) -> Hashes:
        return word_hashes(self.words.data, self.words.starts)

    @cached_property
    def _firsts(self) -> repetition.Places:
        words = self.words
        return repetition.first_occurrences(
            words.data, words.starts, self.hashes, words.of_documents
        )

    @cached_property
    def distinct_and_entropy(self) -> tuple[Ints, Floats]:
        return repetition.distinct_and_entropy(self._firsts, self.words.of_documents)

    @cached_property
    def repeated_letters(self) -> Ints:
        return repetition.repeated_letters(
            self._firsts, self.words.letters, self.words.of_documents
        )
