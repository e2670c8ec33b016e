"""Seeded orders, computed and never stored.

Checkpoints depend on every bit of this, so it uses no library's generator, which could change.
"""

import hashlib
from typing import Any

import numpy as np

from rp2_utils.read.arrays import Ints
from rp2_utils.request.spool import PAGE_ROWS

_MASK = (1 << 64) - 1


def key_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8])


def draw(key: int, counter: Any) -> Any:
    """SplitMix64, for an int or an array of uint64."""
    value = (counter * 0x9E3779B97F4A7C15 + key) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def permuted(index: int, size: int, key: int) -> int:
    """One entry of a permutation of range(size): a Feistel network, walked until it lands."""
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(8):
            left, right = right, left ^ draw(key, right << 3 | round_) & low
        if (index := left << half | right) < size:
            return index


def row_order(rows: int, key: int | None) -> Ints:
    """Pages in a shuffled order, and each page's rows too, so that a page is read only once."""
    if key is None:
        return np.arange(rows)
    numbers = np.arange(rows, dtype=np.uint64)
    return np.lexsort((draw(key, numbers), draw(key_of(key), numbers // PAGE_ROWS)))
