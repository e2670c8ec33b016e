"""The normalised text, cut into words.

Normalising deletes ASCII punctuation, lower-cases, makes each run of whitespace one space, and
applies NFD. Decontamination passes a table that deletes and folds more.
"""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.kernels.characters import (
    CASED,
    DELETED,
    MAPPED,
    PASSED_OVER,
    SPACE,
    SPACE_IF_DOUBLED,
    Bytes,
    Characters,
    char_at,
    characters,
    inlined,
    kernel,
    put_char,
)
from rp2_utils.read.arrays import Ints, bytes_of

Hashes = NDArray[np.uint64]
_CAPITAL_SIGMA, _FINAL_SIGMA, _NEWLINE, _BLANK = 0x3A3, 0x3C2, 0x0A, 0x20
# Normalising makes no character more than three times as long, as NFD does a Hangul syllable.
_MOST_GROWTH = 3
# So that a kernel may read a few bytes past the last word.
_PADDING = 8


class Words(NamedTuple):
    """The words of a batch of documents. Each word in `data` is followed by one space."""

    data: Bytes
    # For each word: where it starts, and how many characters the earlier words have. These arrays
    # and the next two have one more entry, for the end.
    starts: Ints
    letters: Ints
    # The number of the first word of each document, and of each line of the raw texts.
    of_documents: Ints
    of_lines: Ints


def words_of(texts: pa.Array, table: Characters | None = None) -> Words:
    data, offsets = bytes_of(texts)
    return Words(*_normalise(np.require(data, requirements="W"), offsets, table or characters()))


@kernel
def _normalise(
    raw: Bytes, offsets: Ints, table: Characters
) -> tuple[Bytes, Ints, Ints, Ints, Ints]:
    documents, flags = len(offsets) - 1, table.flags
    data = np.empty(_MOST_GROWTH * len(raw) + documents + _PADDING, np.uint8)
    starts = np.empty(len(raw) // 2 + documents + 1, np.int64)
    letters, of_documents = np.empty_like(starts), np.zeros(documents + 1, np.int64)
    of_lines = np.empty(len(raw) + 1, np.int64)
    starts[0] = letters[0] = of_lines[0] = size = words = lines = count = 0
    for document in range(documents):
        place, end, has_marks = offsets[document], offsets[document + 1], False
        while place < end:
            point, after = char_at(raw, place)
            flag = flags[np.uint64(point)]
            if flag & (SPACE | DELETED):
                if flag & SPACE_IF_DOUBLED and after < end and raw[after] == point:
                    flag = flags[_BLANK]
            elif point < 0x80:
                data[np.uint64(size)] = point | (flag & MAPPED) >> 4  # a capital gains the bit 0x20
                size, count = size + 1, count + 1
            else:
                if point == _CAPITAL_SIGMA and _is_final(raw, offsets[document], place, end, flags):
                    point, flag = _FINAL_SIGMA, flags[_FINAL_SIGMA]
                size, added, marks = _put_normalised(data, size, point, table)
                count, has_marks = count + added, has_marks or marks
            place = after
            if flag & SPACE or place == end:
                if size > starts[np.uint64(words)]:
                    if has_marks:
                        _order_marks(data, starts[words], size, table.combining_class)
                    data[np.uint64(size)] = _BLANK
                    size, words, has_marks = size + 1, words + 1, False
                    starts[np.uint64(words)], letters[np.uint64(words)] = size, count
                if point == _NEWLINE or place == end:
                    lines += 1
                    of_lines[lines] = words
        of_documents[document + 1] = words
    data[size : size + _PADDING] = 0
    return (
        data[: size + _PADDING],
        starts[: words + 1],
        letters[: words + 1],
        of_documents,
        of_lines[: lines + 1],
    )


@kernel
def _put_normalised(data: Bytes, size: int, point: int, table: Characters) -> tuple[int, int, bool]:
    """Returns the new size, the number of characters added, and whether any is a combining mark."""
    if not table.flags[point] & MAPPED:
        return put_char(data, size, point), 1, table.combining_class[point] > 0
    added, has_marks = 0, False
    for mapped in table.mappings[table.mapping_row[point]]:
        if mapped != 0:
            size, added = put_char(data, size, mapped), added + 1
            has_marks |= table.combining_class[mapped] > 0
    return size, added, has_marks


@kernel
def _is_final(raw: Bytes, start: int, sigma: int, end: int, flags: NDArray[np.uint16]) -> bool:
    """Whether a cased letter comes before the sigma and none after, ignoring deleted characters."""
    before = following = 0
    for place in range(sigma - 1, start - 1, -1):
        if raw[place] & 0xC0 != 0x80:
            before = flags[char_at(raw, place)[0]]
            if not before & (PASSED_OVER | DELETED):
                break
    place = sigma + 2
    while place < end:
        point, place = char_at(raw, place)
        following = flags[point]
        if not following & (PASSED_OVER | DELETED):
            break
    return before & CASED != 0 and following & CASED == 0


@kernel
def _order_marks(data: Bytes, start: int, end: int, classes: Bytes) -> None:
    """NFD sorts each run of combining marks by their class."""
    run, place, previous, is_sorted = start, start, 0, True
    while place <= end:
        point, after = char_at(data, place) if place < end else (_BLANK, end + 1)
        if classes[point]:
            is_sorted = is_sorted and classes[point] >= previous
        else:
            if not is_sorted:
                _sort_run(data, run, place, classes)
            run, is_sorted = after, True
        place, previous = after, classes[point]


@kernel
def _sort_run(data: Bytes, start: int, end: int, classes: Bytes) -> None:
    """A counting sort, so that a word of a million marks takes linear time."""
    marks, targets, place = data[start:end].copy(), np.zeros(257, np.int64), 0
    while place < len(marks):
        point, after = char_at(marks, place)
        targets[classes[point] + 1] += after - place
        place = after
    for number in range(256):
        targets[number + 1] += targets[number]
    place = 0
    while place < len(marks):
        point, place = char_at(marks, place)
        targets[classes[point]] = put_char(data, start + targets[classes[point]], point) - start


@kernel
def word_hashes(data: Bytes, starts: Ints) -> Hashes:
    hashes = np.empty(len(starts) - 1, np.uint64)
    for word in range(len(hashes)):
        hashes[word] = hash_of(data, starts[word], starts[word + 1] - 1)
    return hashes


@inlined
def hash_of(data: Bytes, start: int, end: int) -> np.uint64:
    """FNV-1a, mixed."""
    value = np.uint64(0xCBF29CE484222325)
    for place in range(start, end):
        value = (value ^ np.uint64(data[np.uint64(place)])) * np.uint64(0x100000001B3)
    return mixed(value)


@inlined
def mixed(value: np.uint64) -> np.uint64:
    """SplitMix64's finaliser: every bit of the result depends on every bit of the value."""
    value = (value ^ value >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ value >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return value ^ value >> np.uint64(31)
