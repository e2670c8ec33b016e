"""Counts over the normalised text."""

import numpy as np

from rp2_utils.read.arrays import Ints
from rp2_utils.text.characters import NUMERIC, Bytes, char_at
from rp2_utils.text.compiled import inlined, kernel
from rp2_utils.text.raw_counts import Flags


@inlined
def _reads(data: Bytes, place: int, text: Bytes) -> bool:
    matched = 0
    while matched < len(text) and data[place + matched] == text[matched]:
        matched += 1
    return matched == len(text)


@kernel
def count_word(data: Bytes, starts: Ints, groups: Ints, word_and_space: Bytes) -> Ints:
    """How often the word occurs in each group. `groups` has each one's first word, and one more."""
    counts = np.zeros(len(groups) - 1, np.int64)
    for group in range(len(counts)):
        for word in range(groups[group], groups[group + 1]):
            if starts[word + 1] - starts[word] == len(word_and_space):
                counts[group] += _reads(data, starts[word], word_and_space)
    return counts


@kernel
def count_across_words(data: Bytes, starts: Ints, groups: Ints, text: Bytes, space: int) -> Ints:
    """How often a text with one space, at `space`, occurs. It may begin and end inside words."""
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
