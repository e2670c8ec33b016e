"""128-bit fingerprints of digests and minhash bands. docs/dedupe.md gives the collision odds.

They are multilinear hashes with fixed coefficients. polars' own hash may change between its
versions, which would corrupt a resumed or distributed run.
"""

import hashlib
from functools import lru_cache

import numpy as np
import pyarrow as pa

from rp2_utils.dedupe.sorted_runs import Table
from rp2_utils.read.arrays import Ints, bytes_of


@lru_cache(maxsize=64)
def _coefficients(width: int) -> Table:
    """For each half: a constant, one for the group, and one for each 32-bit word."""
    stream = hashlib.shake_128(b"rp2_utils %d" % width).digest(16 * (2 + (width + 3) // 4))
    return np.frombuffer(stream, "<u8").reshape(2, -1)


def fingerprints(values: pa.Array, groups: Ints | None = None) -> Table:
    """Two columns. Equal strings in different `groups` get different fingerprints."""
    result = np.empty((2, len(values)), np.uint64)
    if not len(values):
        return result
    data, offsets = bytes_of(values)
    widths = np.diff(offsets)
    uniform = widths.min() == widths.max()
    for width in map(int, widths[:1] if uniform else np.unique(widths)):
        chosen = slice(None) if uniform else np.flatnonzero(widths == width)
        if uniform:
            matrix = data.reshape(len(values), width)
        else:
            matrix = data[offsets[chosen][:, None] + np.arange(width)]
        if width % 4:
            matrix = np.pad(matrix, ((0, 0), (0, -width % 4)))
        coefficients = _coefficients(width)
        sums = coefficients[:, 2:] @ matrix.view("<u4").T.astype(np.uint64)
        if groups is not None:
            sums += coefficients[:, 1:2] * groups[chosen].astype(np.uint64)
        result[:, chosen] = sums + coefficients[:, :1]
    return result
