"""Summaries that take little memory and can be added up: quantiles, and the commonest domains."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from rp2_utils.read.arrays import Floats, Ints

# A Sketch rounds values to this many significant digits. A user's column gets more, since a
# classifier's best scores often crowd just under 1.
DIGITS, COLUMN_DIGITS = 4, 6

# TopDomains is exact for up to twice this many domains. Beyond that, each count is too low by at
# most the number of rows divided by this.
CAPACITY = 10_000
SHOWN = 20


@dataclass(frozen=True)
class Sketch:
    """The distribution of a column, as the count of each rounded value.

    Adding sketches is exact, so the result does not depend on the order or the number of workers.
    """

    values: Floats = field(default_factory=lambda: np.empty(0))
    counts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    # The least and the greatest of the true values that were rounded to each of `values`.
    lows: Floats = field(default_factory=lambda: np.empty(0))
    highs: Floats = field(default_factory=lambda: np.empty(0))
    nulls: int = 0

    @classmethod
    def of(cls, column: Floats, digits: int = DIGITS) -> "Sketch":
        present = column[np.isfinite(column)]
        magnitude = np.floor(np.log10(np.maximum(np.abs(present), 1e-12))) - (digits - 1)
        # Whole powers of ten are exact, so that 0.83 stays 0.83.
        up, down = 10 ** np.maximum(-magnitude, 0), 10 ** np.maximum(magnitude, 0)
        rounded = np.round(present * up / down) * down / up + 0.0
        ones = np.ones(len(present), np.int64)
        return cls(rounded, ones, present, present, len(column) - len(present))._grouped()

    def __add__(self, other: "Sketch") -> "Sketch":
        return Sketch(
            np.concatenate([self.values, other.values]),
            np.concatenate([self.counts, other.counts]),
            np.concatenate([self.lows, other.lows]),
            np.concatenate([self.highs, other.highs]),
            self.nulls + other.nulls,
        )._grouped()

    def _grouped(self) -> "Sketch":
        """The sketch with its values sorted, and equal ones combined."""
        order = np.argsort(self.values)
        values = self.values[order]
        starts = np.flatnonzero(np.diff(values, prepend=-np.inf))
        return Sketch(
            values[starts],
            np.add.reduceat(self.counts[order], starts),
            np.minimum.reduceat(self.lows[order], starts),
            np.maximum.reduceat(self.highs[order], starts),
            self.nulls,
        )

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def _place_of(self, share: float) -> int:
        return int(np.searchsorted(np.cumsum(self.counts), round(share * self.count, 6)))

    def quantile(self, share: float) -> float | None:
        """The smallest value that at least this share of the values do not exceed."""
        return float(self.values[self._place_of(share)]) if self.count else None

    def share_within(self, low: float | None, high: float | None) -> float:
        """The share of the values that the bounds at these quantiles keep."""
        first = 0 if low is None else self._place_of(low)
        last = len(self.counts) if high is None else self._place_of(high)
        return int(self.counts[first : last + 1].sum()) / self.count

    def bound(self, end: str, share: float) -> float:
        """The quantile as a rule's "min" or "max".

        It is a true value and not a rounded one, so that every value in the quantile's group
        passes.
        """
        return float((self.lows if end == "min" else self.highs)[self._place_of(share)])


@dataclass
class TopDomains:
    """Counts the commonest domains in bounded memory, by the Misra-Gries algorithm."""

    counts: Counter[str] = field(default_factory=Counter)

    def add(self, domains: Iterable[str] | Counter[str]) -> None:
        self.counts.update(domains)
        if len(self.counts) > 2 * CAPACITY:
            floor = sorted(self.counts.values(), reverse=True)[CAPACITY]
            self.counts = Counter({name: n - floor for name, n in self.counts.items() if n > floor})

    def top(self) -> dict[str, int]:
        return dict(sorted(self.counts.items(), key=lambda pair: (-pair[1], pair[0]))[:SHOWN])
