"""Kernels that measure how much a document repeats its words and n-grams.

An n-gram's "name" is the place where it first occurs in its document. An n-gram can repeat only if
both of the (n-1)-grams in it do, so each length looks at fewer places, the "active" ones, than the
length before. Hashes only find candidates, which are then compared exactly.
"""

import math

import numpy as np
from numpy.typing import NDArray

from rp2_utils.kernels.characters import Bytes, inlined, kernel
from rp2_utils.kernels.words import Hashes, mixed
from rp2_utils.read.arrays import Floats, Ints

Places = NDArray[np.int32]
LONGEST_TOP, LONGEST = 4, 10


@inlined
def _cleared(table: Places, entries: int) -> int:
    """Empty enough of an open-addressing table for these entries, and return the mask for it."""
    size = 4
    while size < 2 * entries:
        size *= 2
    table[:size] = -1
    return size - 1


@inlined
def _most_words(of_documents: Ints) -> int:
    most = 1
    for document in range(len(of_documents) - 1):
        most = max(most, of_documents[document + 1] - of_documents[document])
    return most


@inlined
def _is_same_word(data: Bytes, starts: Ints, one: int, other: int) -> bool:
    same = True
    # The space after each word takes part, so words of different lengths differ.
    for place in range(starts[one + 1] - starts[one]):
        if data[np.uint64(starts[one] + place)] != data[np.uint64(starts[other] + place)]:
            same = False
            break
    return same


@kernel
def first_occurrences(data: Bytes, starts: Ints, hashes: Hashes, of_documents: Ints) -> Places:
    """For each word, the first word of its document that is equal to it."""
    firsts, table = (
        np.empty(len(hashes), np.int32),
        np.empty(4 * _most_words(of_documents), np.int32),
    )
    for document in range(len(of_documents) - 1):
        mask = _cleared(table, of_documents[document + 1] - of_documents[document])
        for word in range(of_documents[document], of_documents[document + 1]):
            slot = np.int64(hashes[word]) & mask
            while table[slot] >= 0:
                other = table[slot]
                if hashes[other] == hashes[word] and _is_same_word(data, starts, word, other):
                    break
                slot = slot + 1 & mask
            if table[slot] < 0:
                table[slot] = word
            firsts[word] = table[slot]
    return firsts


@kernel
def distinct_and_entropy(firsts: Places, of_documents: Ints) -> tuple[Ints, Floats]:
    counts = np.zeros(len(firsts), np.int32)
    for first in firsts:
        counts[first] += 1
    distinct, entropy = np.zeros(len(of_documents) - 1, np.int64), np.zeros(len(of_documents) - 1)
    for document in range(len(distinct)):
        start, end, weighted = of_documents[document], of_documents[document + 1], 0.0
        for count in counts[start:end]:
            distinct[document] += count > 0
            if count > 1:
                weighted += count * math.log(count)
        if distinct[document] > 1:
            entropy[document] = math.log(end - start) - weighted / (end - start)
    return distinct, entropy


@kernel
def repeated_letters(firsts: Places, letters: Ints, of_documents: Ints) -> Ints:
    """A table of letter counts, with a row for each document and a column for each n.

    Up to LONGEST_TOP, it counts the letters in all occurrences of the commonest n-gram. Above that,
    it counts the letters that any repeated n-gram covers.
    """
    found = np.zeros((len(of_documents) - 1, LONGEST + 1), np.int64)
    most = _most_words(of_documents)
    table, active = np.empty(4 * most, np.int32), np.empty(most, np.int32)
    names, longer, counts = np.empty_like(active), np.empty_like(active), np.empty_like(active)
    for document in range(len(found)):
        start, end = of_documents[document], of_documents[document + 1]
        own_letters, left = letters[start : end + 1], end - start
        for place in range(left):
            active[place], names[place], counts[place] = place, firsts[start + place] - start, 0
            counts[names[place]] += 1
        left = _keep_repeated(active, left, names, counts)
        for n in range(2, LONGEST + 1):
            left = _name_longer(active, left, names, longer, counts, table)
            names, longer = longer, names
            left = _keep_repeated(active, left, names, counts)
            if not left:
                break
            if n <= LONGEST_TOP:
                found[document, n] = _letters_of_top(active[:left], names, counts, own_letters, n)
            else:
                found[document, n] = _letters_covered(active[:left], own_letters, n)
    return found


@kernel
def _keep_repeated(active: Places, left: int, names: Places, counts: Places) -> int:
    """Of the first `left` active places, keep those whose n-gram occurs twice or more."""
    kept = 0
    for number in range(left):
        active[kept] = place = active[number]
        kept += counts[names[place]] > 1
    return kept


@kernel
def _name_longer(
    active: Places, left: int, names: Places, longer: Places, counts: Places, table: Places
) -> int:
    """Name and count the n-grams that two neighbouring active (n-1)-grams make up."""
    mask, kept = _cleared(table, left), 0
    for number in range(left - 1):
        place = active[number]
        if active[number + 1] != place + 1:
            continue
        head, tail = names[place], names[place + 1]
        slot = np.int64(mixed(np.uint64(head) << np.uint64(32) | np.uint64(tail))) & mask
        while table[slot] >= 0 and (names[table[slot]] != head or names[table[slot] + 1] != tail):
            slot = slot + 1 & mask
        if table[slot] < 0:
            table[slot], counts[place] = place, 0
        longer[place] = table[slot]
        counts[table[slot]] += 1
        active[kept] = place
        kept += 1
    return kept


@kernel
def _letters_of_top(repeated: Places, names: Places, counts: Places, letters: Ints, n: int) -> int:
    """The commonest n-gram's letters times its count. On a tie, the one that occurs first."""
    top = repeated[0]
    for place in repeated:
        if counts[names[place]] > counts[names[top]]:
            top = place
    return int((letters[top + n] - letters[top]) * counts[names[top]])


@kernel
def _letters_covered(repeated: Places, letters: Ints, n: int) -> int:
    """The letters in the n-grams at these places, with overlaps counted once."""
    total = reached = 0
    for place in repeated:
        total += letters[place + n] - letters[max(place, reached)]
        reached = place + n
    return total
