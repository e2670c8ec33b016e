"""A distribution in bounded memory: counts of values rounded to four significant digits.

Adding sketches is exact, so the result does not depend on the order or the number of workers.
"""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

from rp2_utils.read.arrays import Floats, Ints

DIGITS = 4


@dataclass(frozen=True)
class Sketch:
    values: Floats = field(default_factory=lambda: np.empty(0))
    counts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    nulls: int = 0

    @classmethod
    def of(cls, column: Floats) -> Self:
        present = column[np.isfinite(column)]
        magnitude = np.floor(np.log10(np.maximum(np.abs(present), 1e-12))) - (DIGITS - 1)
        # Whole powers of ten are exact, so that 0.83 stays 0.83.
        up, down = 10 ** np.maximum(-magnitude, 0), 10 ** np.maximum(magnitude, 0)
        rounded = np.round(present * up / down) * down / up + 0.0
        return cls(*np.unique(rounded, return_counts=True), len(column) - len(present))

    def __add__(self, other: "Sketch") -> "Sketch":
        values, places = np.unique(np.concatenate([self.values, other.values]), return_inverse=True)
        counts = np.bincount(places, np.concatenate([self.counts, other.counts]), len(values))
        return Sketch(values, counts.astype(np.int64), self.nulls + other.nulls)

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def quantile(self, share: float) -> float | None:
        """The smallest value that at least this share of the values do not exceed."""
        if not self.count:
            return None
        rank = round(share * self.count, 6)
        return float(self.values[np.searchsorted(np.cumsum(self.counts), rank)])
