"""The quality signals that can be computed from a text, as the producer defines them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.kernels import repetition
from rp2_utils.kernels.characters import Bytes, characters
from rp2_utils.kernels.counts import (
    THREE_DOTS,
    Lines,
    Marks,
    Pieces,
    count_across_words,
    count_marks,
    count_numeric,
    count_pieces,
    count_word,
    find_lines,
)
from rp2_utils.kernels.phrases import Phrases, find_phrases, phrases_of
from rp2_utils.kernels.words import Hashes, Words, word_hashes, words_of
from rp2_utils.read.arrays import Floats, Ints, bytes_of

_DECIMALS = 8
_ELLIPSES = [THREE_DOTS, 0x2026]
_TERMINAL_MARKS = [THREE_DOTS, *b".!?", 0x201D]
_BULLETS = [0x2022, 0x2023, 0x25B6, 0x25C0, 0x25E6, 0x25A0, 0x25A1, 0x25AA, 0x25AB, 0x2013]


@dataclass
class Measurements:
    """What the signals of a batch of texts are computed from. Each is measured on first use."""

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


def _ratio(amount: NDArray[Any], whole: NDArray[Any], if_none: float = np.nan) -> Floats:
    return np.where(whole > 0, np.round(amount / np.maximum(whole, 1), _DECIMALS), if_none)


def _ascii(text: str) -> NDArray[np.uint8]:
    return np.array(list(text.encode()), np.uint8)


def _entropy(m: Measurements) -> Floats:
    return np.where(m.word_counts > 0, np.round(m.distinct_and_entropy[1], _DECIMALS), np.nan)


def _lines_ending_in_ellipsis(m: Measurements) -> Floats:
    before = np.append(0, np.cumsum(np.isin(m.lines.last, _ELLIPSES)))
    return _ratio(np.diff(before[m.lines.of_documents]), np.diff(m.lines.of_documents))


def _lorem_ipsum(m: Measurements) -> Floats:
    data, starts, _, documents, _ = m.words
    counts = count_across_words(data, starts, documents, _ascii("lorem ipsum"), len("lorem"))
    return _ratio(counts, m.normalised_lengths(documents), 0)


def _repeated(n: int, m: Measurements) -> Floats:
    return _ratio(m.repeated_letters[:, n], m.letters, 0)


def _stop_words(m: Measurements) -> Floats:
    return np.where(m.word_counts > 0, _ratio(m.pieces.stop_words, m.pieces.all), 0.0)


def _bad_words(m: Measurements) -> NDArray[Any]:
    assert m.bad_words
    labels = np.zeros(len(m.bad_words.keys), np.uint16)
    return find_phrases(m.hashes, m.words.of_documents, m.bad_words, labels)[0]


def _javascript(m: Measurements) -> NDArray[Any]:
    return count_word(m.words.data, m.words.starts, m.words.of_lines, _ascii("javascript "))


def _numeric(m: Measurements) -> Floats:
    counts = count_numeric(m.words.data, m.words.starts, m.words.of_lines, characters().flags)
    return _ratio(counts, m.normalised_lengths(m.words.of_lines), 0)


Definition = Callable[[Measurements], NDArray[Any]]
# How to compute each signal. The result has a value for each document, or for each line if the
# signal's name starts with `rps_lines_`.
DEFINITIONS: dict[str, Definition] = {
    "rps_doc_word_count": lambda m: m.word_counts,
    "rps_doc_mean_word_length": lambda m: _ratio(m.letters, m.word_counts),
    "rps_doc_frac_unique_words": lambda m: _ratio(m.distinct_and_entropy[0], m.word_counts),
    "rps_doc_unigram_entropy": _entropy,
    "rps_doc_num_sentences": lambda m: m.marks.sentences,
    "rps_doc_symbol_to_word_ratio": lambda m: _ratio(m.marks.symbols, m.pieces.all),
    "rps_doc_frac_no_alph_words": lambda m: _ratio(m.pieces.without_letters, m.pieces.all),
    "rps_doc_frac_all_caps_words": lambda m: _ratio(m.pieces.in_capitals, m.pieces.all),
    "rps_doc_frac_lines_end_with_ellipsis": _lines_ending_in_ellipsis,
    "rps_doc_lorem_ipsum": _lorem_ipsum,
    "rps_doc_curly_bracket": lambda m: _ratio(m.marks.curly_brackets, m.lengths, 0),
    **{f"rps_doc_frac_chars_top_{n}gram": partial(_repeated, n) for n in range(2, 5)},
    **{f"rps_doc_frac_chars_dupe_{n}grams": partial(_repeated, n) for n in range(5, 11)},
    "rps_doc_stop_word_fraction": _stop_words,
    "rps_doc_ldnoobw_words": _bad_words,
    "rps_lines_num_words": lambda m: np.diff(m.words.of_lines),
    "rps_lines_javascript_counts": _javascript,
    "rps_lines_numerical_chars_fraction": _numeric,
    "rps_lines_uppercase_letter_fraction": lambda m: _ratio(
        m.lines.upper, m.lines.ends - m.line_starts
    ),
    "rps_lines_ending_with_terminal_punctution_mark": lambda m: np.isin(
        m.lines.last, _TERMINAL_MARKS
    ),
    "rps_lines_start_with_bulletpoint": lambda m: np.isin(m.lines.first, _BULLETS),
}
