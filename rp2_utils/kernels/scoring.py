"""Scoring texts with a folded fastText classifier.

fastText multiplies its output matrix by the mean of the input rows of a text's words and n-grams.
Both steps are linear, so the matrices can be multiplied once, beforehand. In the folded table a row
has, for each other label, how much it favours that label over the wanted one.
"""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import import_module
from mmap import mmap
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats, Ints
from rp2_utils.stored.records import FoldedSizes

try:
    _score: Any = import_module("rp2_utils.kernels._score")
except ImportError:
    _score = None

MOST_WORD_NGRAMS, MOST_LABELS = 32, 64
LABEL_PREFIX = "__label__"
_END_OF_LINE = b"</s>"
_WORD = re.compile(rb"[^ \t\n\v\f\r\0]+")
_64_BITS, _32_BITS = 2**64 - 1, 2**32 - 1
# fastText takes each byte as signed.
_SIGNED = [byte if byte < 128 else byte | 0xFFFFFF00 for byte in range(256)]


def is_compiled() -> bool:
    return bool(_score) and not os.environ.get("RP2_PLAIN_READER")


def _hash_of(word: bytes) -> int:
    """The lower half is fastText's own hash. The upper half tells words apart that share that."""
    value = 2166136261
    for byte in word:
        value = (value ^ _SIGNED[byte]) * 16777619 & _64_BITS
    return value


def _key_of(word: bytes) -> int:
    mixed = _hash_of(word) * 0x9E3779B97F4A7C15 & _64_BITS
    return mixed ^ mixed >> 32


def slots_for(entries: Iterable[bytes], count: int) -> tuple[NDArray[np.uint64], int]:
    """A hash table of a dictionary's words and labels, and the mask that gives a key's first slot.

    A slot has the upper half of an entry's key, and then its number plus 1. An entry whose slot is
    taken is in the next free one.
    """
    keys = np.fromiter(map(_key_of, entries), np.uint64, count)
    mask = (1 << (2 * count).bit_length()) - 1
    firsts = (keys & np.uint64(mask)).astype(np.int64)
    order, steps = np.argsort(firsts, kind="stable"), np.arange(count)
    places = np.maximum.accumulate(firsts[order] - steps) + steps
    slots = np.zeros(max(mask, int(places[-1])) + 1, np.uint64)
    slots[places] = keys[order] & ~np.uint64(_32_BITS) | (order + 1).astype(np.uint64)
    return slots, mask


@dataclass(frozen=True)
class Folded:
    sizes: FoldedSizes
    slots: NDArray[np.uint64]
    # A row for each word, and then one for each bucket of n-grams.
    table: NDArray[np.float32]

    @classmethod
    def of(cls, sizes: FoldedSizes, data: bytes | mmap) -> Self:
        slots = np.frombuffer(data, np.uint64, sizes.slot_count)
        table = np.frombuffer(data, np.float32, offset=slots.nbytes)
        return cls(sizes, slots, table.reshape(-1, sizes.width))

    def scores(self, texts: pa.Array) -> Floats:
        """The label's probability for each text. It is NaN if the model knows nothing in a text."""
        sums, counts = self.compiled_sums(texts) if is_compiled() else self.plain_sums(texts)
        means = np.minimum(sums / np.where(counts, counts, np.nan)[:, None], 700)
        # Not numpy's exp or sum, whose last bits depend on the processor.
        odds = np.fromiter(map(math.exp, means.ravel().tolist()), np.float64).reshape(means.shape)
        probabilities: Floats = 1 / (1 + odds.cumsum(axis=1)[:, -1])
        return probabilities

    def compiled_sums(self, texts: pa.Array) -> tuple[Floats, Ints]:
        """For each text, the sum of its rows of the table, and how many those are."""
        sizes = self.sizes
        sums, counts = np.zeros((len(texts), sizes.width)), np.zeros(len(texts), np.int64)
        _score.sum_rows(
            *(*arrays.bytes_of(texts), self.slots, self.table, sizes.slot_mask, sizes.words),
            *(sizes.buckets, sizes.width, sizes.word_ngrams, sizes.shortest, sizes.longest),
            *(sums, counts),
        )
        return sums, counts

    def plain_sums(self, texts: pa.Array) -> tuple[Floats, Ints]:
        """The same, for an install without a compiler."""
        sums, counts = np.zeros((len(texts), self.sizes.width)), np.zeros(len(texts), np.int64)
        for place, text in enumerate(texts.to_pylist()):
            if rows := list(self._rows_of(text)):
                # `cumsum` adds in order, and `sum` does not.
                sums[place] = self.table[rows].cumsum(axis=0, dtype=np.float64)[-1]
            counts[place] = len(rows)
        return sums, counts

    def _rows_of(self, text: str) -> Iterator[int]:
        sizes, recent = self.sizes, list[int]()
        line = " ".join(text.strip().splitlines()).encode()
        for word in (*_WORD.findall(line), _END_OF_LINE):
            entry = self._entry_of(word)
            is_label = (
                word.startswith(LABEL_PREFIX.encode()) if entry is None else entry >= sizes.words
            )
            if not is_label:
                yield from () if entry is None else (entry,)
                if word != _END_OF_LINE:
                    yield from (
                        sizes.words + one % sizes.buckets for one in self._character_ngrams(word)
                    )
                own = (_hash_of(word) & _32_BITS ^ 2**31) - 2**31  # as a signed 32-bit number
                recent = [one * 116049371 + own & _64_BITS for one in recent]
                yield from (sizes.words + one % sizes.buckets for one in recent)
                recent = [*recent, own][1 - sizes.word_ngrams :] if sizes.word_ngrams > 1 else []
            if word == _END_OF_LINE:
                return

    def _entry_of(self, word: bytes) -> int | None:
        key = _key_of(word)
        for place in range(key & self.sizes.slot_mask, len(self.slots)):
            if not (slot := int(self.slots[place])):
                break
            if slot >> 32 == key >> 32:
                return (slot & _32_BITS) - 1
        return None

    def _character_ngrams(self, word: bytes) -> Iterator[int]:
        shortest, longest = max(1, self.sizes.shortest), self.sizes.longest
        bracketed = f"<{word.decode()}>" if longest else ""
        for first in range(len(bracketed)):
            for length in range(shortest, min(longest, len(bracketed) - first) + 1):
                if length > 1 or 0 < first < len(bracketed) - 1:
                    yield _hash_of(bracketed[first : first + length].encode()) & _32_BITS
