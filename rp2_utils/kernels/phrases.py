"""Looking runs of words up in a fixed set of phrases, by 64-bit hashes."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rp2_utils.kernels.characters import inlined, kernel
from rp2_utils.kernels.words import Hashes, mixed, word_hashes
from rp2_utils.read.arrays import Ints, offsets_of

_BASE = 0x9E3779B97F4A7C15
# Bits of the filter for each phrase. At most about one in this many lookups of other keys gets past
# the filter, and needs a binary search.
_BITS_EACH = 32


class Phrases(NamedTuple):
    """A set of phrases, each held as a 64-bit key."""

    keys: Hashes  # sorted and distinct
    filter: NDArray[np.uint8]  # a bitmap, in which each key sets the bit that its low bits index
    lengths: Ints  # the numbers of words that its phrases have


def phrases_from_keys(keys: Hashes, lengths: Iterable[int]) -> Phrases:
    """The set with these keys, which must be sorted and distinct. `lengths` are in words."""
    bits = 1 << max(6, (len(keys) * _BITS_EACH).bit_length())
    return Phrases(keys, _filter_of(keys, bits), np.array(sorted(set(lengths)), np.int64))


def phrases_of(entries: Iterable[str]) -> Phrases:
    """The set of these entries. They are not normalised, and are cut into words at each space."""
    cut = [entry.encode().split(b" ") for entry in entries]
    spaced = [word + b" " for words in cut for word in words]
    hashes = word_hashes(np.frombuffer(bytearray().join(spaced), np.uint8), offsets_of(spaced))
    edges = offsets_of(cut)
    return phrases_from_keys(np.unique(keys_of(hashes, edges[:-1], np.diff(edges))), map(len, cut))


@kernel
def _filter_of(keys: Hashes, bits: int) -> NDArray[np.uint8]:
    found = np.zeros(bits // 8, np.uint8)
    for key in keys:
        bit = np.int64(key) & bits - 1
        found[bit >> 3] |= 1 << (bit & 7)
    return found


@inlined
def key_of(polynomial: np.uint64, length: int) -> np.uint64:
    return mixed(polynomial + np.uint64(length))


@kernel
def keys_of(hashes: Hashes, firsts: Ints, lengths: Ints) -> Hashes:
    """The key of each run of words, given by its first word and its length."""
    keys = np.empty(len(firsts), np.uint64)
    for run in range(len(keys)):
        polynomial = np.uint64(0)
        for word in range(firsts[run], firsts[run] + lengths[run]):
            polynomial = polynomial * np.uint64(_BASE) + hashes[word]
        keys[run] = key_of(polynomial, lengths[run])
    return keys


@inlined
def place_of(keys: Hashes, bits: NDArray[np.uint8], key: np.uint64) -> int:
    """The key's place among the keys, or -1."""
    bit, found = np.int64(key) & 8 * len(bits) - 1, -1
    if bits[np.uint64(bit >> 3)] >> (bit & 7) & 1:
        low, high = 0, len(keys) - 1
        while low < high:
            middle = low + high >> 1
            low, high = (middle + 1, high) if keys[middle] < key else (low, middle)
        found = low if keys[low] == key else -1
    return found


@kernel
def find_phrases(
    hashes: Hashes, of_documents: Ints, phrases: Phrases, labels: NDArray[np.uint16]
) -> tuple[Ints, Ints]:
    """For each document: how many runs of its words are phrases, and the least of their labels.

    `labels` has a number for each of the phrases' keys.
    """
    counts = np.zeros(len(of_documents) - 1, np.int64)
    least, keys, bits = np.full_like(counts, 1 << 16), phrases.keys, phrases.filter
    for length in phrases.lengths:
        # The weight that a word has in the polynomial when it leaves the window.
        weight = np.uint64(1)
        for _ in range(length):
            weight *= np.uint64(_BASE)
        for document in range(len(counts)):
            start, polynomial = of_documents[document], np.uint64(0)
            for word in range(start, of_documents[document + 1]):
                polynomial = polynomial * np.uint64(_BASE) + hashes[np.uint64(word)]
                if word - length >= start:
                    polynomial -= weight * hashes[np.uint64(word - length)]
                if word - length + 1 >= start:
                    place = place_of(keys, bits, key_of(polynomial, length))
                    if place >= 0:
                        counts[document] += 1
                        least[document] = min(least[document], labels[place])
    return counts, least
