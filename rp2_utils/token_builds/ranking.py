"""The values at given ranks among more numbers than fit in memory.

Each number has a 64-bit key that sorts as it does. A pass over the numbers counts the next 16 bits
of the keys that start as a wanted one does, so four passes find that key exactly.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from rp2_utils.read.arrays import Floats

_BITS = 16
_DIGITS, _SIGN = 1 << _BITS, 1 << 63


def exact_quantiles(
    pieces: Callable[[], Iterable[Floats]], shares: Sequence[Fraction]
) -> list[float | None]:
    """For each share, the value that follows that share of the sorted numbers, rounded down.

    `pieces` gives the numbers afresh for each pass, with no NaN. With no numbers, each is None.
    """
    starts, ranks = [0] * len(shares), list[int]()
    for shift in range(64 - _BITS, -1, -_BITS):
        counts = {start: np.zeros(_DIGITS, np.int64) for start in starts}
        for piece in pieces():
            keys = _keys_of(piece) >> np.uint64(shift)
            heads = keys >> np.uint64(_BITS)
            for start, found in counts.items():
                digits = np.bincount(keys[heads == np.uint64(start)].astype(np.uint16))
                found[: len(digits)] += digits
        if not ranks:
            if not (total := int(counts[0].sum())):
                return [None] * len(shares)
            ranks = [min(math.floor(share * total), total - 1) for share in shares]
        for number, start in enumerate(starts):
            digit = int(np.cumsum(counts[start]).searchsorted(ranks[number], "right"))
            ranks[number] -= int(counts[start][:digit].sum())
            starts[number] = start << _BITS | digit
    return list(map(_value_of, starts))


def _keys_of(values: Floats) -> NDArray[np.uint64]:
    """A float's bits, with the sign flipped, and for a negative one all the others too."""
    flips = (values.view(np.int64) >> 63).view(np.uint64) | np.uint64(_SIGN)
    return values.view(np.uint64) ^ flips


def _value_of(key: int) -> float:
    bits = key ^ (_SIGN if key & _SIGN else 2 * _SIGN - 1)
    return float(np.uint64(bits).view(np.float64))
