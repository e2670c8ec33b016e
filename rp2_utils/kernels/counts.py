"""Kernels that count the characters, lines and words of a batch of texts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rp2_utils.kernels.characters import (
    ASCII_LETTER,
    NOT_UPPER,
    NUMERIC,
    SPACE,
    UPPER,
    WORD,
    Bytes,
    char_at,
    inlined,
    kernel,
)
from rp2_utils.kernels.phrases import Phrases, key_of, place_of
from rp2_utils.kernels.words import hash_of
from rp2_utils.read.arrays import Ints

Flags = NDArray[np.uint16]
_DOT, _BANG, _QUESTION, _HASH, _OPEN, _CLOSE, _NEWLINE = b".!?#{}\n"
_ELLIPSIS = 0x2026
# Stands for the last character of a line that ends in three dots. It is no code point.
THREE_DOTS = -1


class Pieces(NamedTuple):
    """Counts of pieces, for each document.

    A piece is a run of word characters, or a run of other characters that are not spaces.
    """

    all: Ints
    without_letters: Ints
    in_capitals: Ints
    stop_words: Ints


class Marks(NamedTuple):
    """Counts of punctuation, for each document. Symbols are `#`, `...` and the ellipsis."""

    symbols: Ints
    curly_brackets: Ints
    sentences: Ints


class Lines(NamedTuple):
    """Facts about each line of a batch. A line includes its newline.

    `upper` counts its capitals. `first` and `last` are the code points of its first and last
    characters that are not whitespace.
    """

    of_documents: Ints  # the index of each document's first line, then the number of lines
    ends: Ints  # in characters, within the document
    upper: Ints
    first: Ints
    last: Ints


@kernel
def count_pieces(raw: Bytes, offsets: Ints, flags: Flags, stop_words: Phrases) -> Ints:
    """The rows of the result are the fields of `Pieces`."""
    counts, keys, bits = (
        np.zeros((4, len(offsets) - 1), np.int64),
        stop_words.keys,
        stop_words.filter,
    )
    for document in range(len(offsets) - 1):
        place, end = offsets[document], offsets[document + 1]
        pieces = without_letters = in_capitals = stops = 0
        while place < end:
            start = place
            point, place = char_at(raw, place)
            seen = flags[np.uint64(point)]
            if seen & SPACE:
                continue
            kind = seen & WORD
            while place < end:
                point, after = char_at(raw, place)
                flag = flags[np.uint64(point)]
                if flag & (WORD | SPACE) != kind:
                    break
                seen, place = seen | flag, after
            pieces += 1
            without_letters += seen & ASCII_LETTER == 0
            in_capitals += seen & (UPPER | NOT_UPPER) == UPPER
            if len(keys):
                stops += place_of(keys, bits, key_of(hash_of(raw, start, place), 1)) >= 0
        counts[0, document], counts[1, document] = pieces, without_letters
        counts[2, document], counts[3, document] = in_capitals, stops
    return counts


@kernel
def count_marks(raw: Bytes, offsets: Ints, flags: Flags) -> Ints:
    """The rows of the result are the fields of `Marks`."""
    counts = np.zeros((3, len(offsets) - 1), np.int64)
    for document in range(len(offsets) - 1):
        place, end = offsets[document], offsets[document + 1]
        symbols = brackets = sentences = dots = 0
        in_sentence = False
        while place < end:
            point, place = char_at(raw, place)
            dots = dots % 3 + 1 if point == _DOT else 0
            symbols += (dots == 3) | (point == _HASH) | (point == _ELLIPSIS)
            brackets += (point == _OPEN) | (point == _CLOSE)
            # As \b[^.!?]+[.!?]* matches: from a word character up to the next end mark.
            is_word = flags[np.uint64(point)] & WORD != 0
            sentences += is_word & (not in_sentence)
            is_end = (point == _DOT) | (point == _BANG) | (point == _QUESTION)
            in_sentence = (in_sentence | is_word) & (not is_end)
        counts[0, document], counts[1, document], counts[2, document] = symbols, brackets, sentences
    return counts


@kernel
def find_lines(raw: Bytes, offsets: Ints, flags: Flags) -> tuple[Ints, Ints]:
    """`Lines.of_documents`, and a table whose rows are its other fields."""
    most = len(offsets)
    for byte in raw:
        most += byte == _NEWLINE
    of_documents, table, lines = np.zeros(len(offsets), np.int64), np.empty((4, most), np.int64), 0
    for document in range(len(offsets) - 1):
        place, end, length = offsets[document], offsets[document + 1], 0
        while place < end:
            start, upper, point = place, 0, 0
            while place < end and point != _NEWLINE:
                point, place = char_at(raw, place)
                length, upper = length + 1, upper + (flags[np.uint64(point)] & UPPER != 0)
            table[0, lines], table[1, lines] = length, upper
            table[2, lines] = _first_visible(raw, start, place, flags)
            table[3, lines] = _last_visible(raw, start, place, flags)
            lines += 1
        of_documents[document + 1] = lines
    return of_documents, table[:, :lines]


@inlined
def _first_visible(raw: Bytes, start: int, end: int, flags: Flags) -> int:
    point = _NEWLINE
    while start < end and flags[point] & SPACE:
        point, start = char_at(raw, start)
    return point


@inlined
def _last_visible(raw: Bytes, start: int, end: int, flags: Flags) -> int:
    point = _NEWLINE
    while end > start and flags[point] & SPACE:
        end -= 1
        if raw[end] & 0xC0 != 0x80:
            point = char_at(raw, end)[0]
    three_dots = end - 2 >= start and point == raw[end - 1] == raw[end - 2] == _DOT
    return THREE_DOTS if three_dots else point


@inlined
def _reads(data: Bytes, place: int, text: Bytes) -> bool:
    """Whether `data` has `text` at this place."""
    matched = 0
    while matched < len(text) and data[place + matched] == text[matched]:
        matched += 1
    return matched == len(text)


@kernel
def count_word(data: Bytes, starts: Ints, groups: Ints, word_and_space: Bytes) -> Ints:
    """How often the word occurs in each group of words, such as a line or a document.

    `groups` has the index of each group's first word, and then the number of words.
    """
    counts = np.zeros(len(groups) - 1, np.int64)
    for group in range(len(counts)):
        for word in range(groups[group], groups[group + 1]):
            if starts[word + 1] - starts[word] == len(word_and_space):
                counts[group] += _reads(data, starts[word], word_and_space)
    return counts


@kernel
def count_across_words(data: Bytes, starts: Ints, groups: Ints, text: Bytes, space: int) -> Ints:
    """How often `text` occurs in each group of words. It may begin and end inside words.

    `text` has exactly one space, at the index `space`.
    """
    counts = np.zeros(len(groups) - 1, np.int64)
    for group in range(len(counts)):
        for word in range(groups[group] + 1, groups[group + 1]):
            place = starts[word] - 1 - space
            if data[starts[word]] == text[space + 1] and place >= starts[word - 1]:
                counts[group] += _reads(data, place, text)
    return counts


@kernel
def count_numeric(data: Bytes, starts: Ints, groups: Ints, flags: Flags) -> Ints:
    counts = np.zeros(len(groups) - 1, np.int64)
    for group in range(len(counts)):
        place, end, count = starts[groups[group]], starts[groups[group + 1]], 0
        while place < end:
            point, place = char_at(data, place)
            count += flags[np.uint64(point)] & NUMERIC != 0
        counts[group] = count
    return counts
