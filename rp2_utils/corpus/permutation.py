"""Seeded orders, whose entries are computed on demand and never stored.

Checkpoints and builds depend on every bit of this, so it uses no library's generator, which could
change.
"""

import hashlib
from typing import Any

_MASK = (1 << 64) - 1


def key_of(*parts: object) -> int:
    """A 64-bit key from a seed and whatever else should give another order."""
    return int.from_bytes(hashlib.sha256("/".join(map(str, parts)).encode()).digest()[:8])


def draw(key: int, counter: Any) -> Any:
    """The key's random number at `counter`, by SplitMix64. `counter` is an int or uint64 array."""
    value = (counter * 0x9E3779B97F4A7C15 + key) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def permuted(index: int, size: int, key: int) -> int:
    """Entry `index` of the permutation of range(size) that the key decides.

    A Feistel network permutes a range whose size is a power of 4. It is applied again and again
    until the result is below `size`.
    """
    half = max(2, ((size - 1).bit_length() + 1) // 2)
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(8):
            left, right = right, left ^ draw(key, right << 3 | round_) & low
        if (index := left << half | right) < size:
            return index
