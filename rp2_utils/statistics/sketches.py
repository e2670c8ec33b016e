"""Summaries that take little memory and can be added up: quantiles, top domains and histograms."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from rp2_utils.read.arrays import Floats, Ints
from rp2_utils.steps.recipe import Rule

# Adding sketches is exact, so the result does not depend on the order or the number of workers.
DIGITS = 4


@dataclass(frozen=True)
class Sketch:
    values: Floats = field(default_factory=lambda: np.empty(0))
    counts: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    # The least and the greatest of the true values that were rounded to each of `values`.
    lows: Floats = field(default_factory=lambda: np.empty(0))
    highs: Floats = field(default_factory=lambda: np.empty(0))
    nulls: int = 0

    @classmethod
    def of(cls, column: Floats) -> "Sketch":
        present = column[np.isfinite(column)]
        magnitude = np.floor(np.log10(np.maximum(np.abs(present), 1e-12))) - (DIGITS - 1)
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

    def bound(self, end: str, share: float) -> float:
        """The quantile as a "min" or "max" that no value which was rounded to it would fail."""
        return float((self.lows if end == "min" else self.highs)[self._place_of(share)])


# Counts are exact up to twice this many domains. Beyond that, each is too low by at most the
# number of rows divided by this.
CAPACITY = 10_000
SHOWN = 20


@dataclass
class TopDomains:
    counts: Counter[str] = field(default_factory=Counter)

    def add(self, domains: Iterable[str] | Counter[str]) -> None:
        self.counts.update(domains)
        if len(self.counts) > 2 * CAPACITY:
            floor = sorted(self.counts.values(), reverse=True)[CAPACITY]
            self.counts = Counter({name: n - floor for name, n in self.counts.items() if n > floor})

    def top(self) -> dict[str, int]:
        return dict(sorted(self.counts.items(), key=lambda pair: (-pair[1], pair[0]))[:SHOWN])


_BINS = 36
# A long tail is shown on a logarithmic axis if its end is this many times the median.
_SKEW = 12


@dataclass(frozen=True)
class Histogram:
    # Each bar's left edge, height, tooltip, and whether the rule drops its middle.
    bars: list[tuple[float, float, str, bool]]
    bar_width: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    # From and to, for each side that the rule drops.
    shaded: list[tuple[float, float]]
    is_logarithmic: bool


def short_number(value: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{letter}"
    return f"{value:.3g}"


def _round_values(low: float, high: float, most: int) -> list[float]:
    """Multiples of 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(
        power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most
    )
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def histogram_of(sketch: Sketch, rule: Rule | None = None) -> Histogram | None:
    """None if every value is null. The outer half-percent at each end falls in the end bins."""
    low, median, high = (sketch.quantile(share) for share in (0.005, 0.5, 0.995))
    if low is None or median is None or high is None:
        return None
    bounds = rule.bounds if rule else {}
    is_logarithmic = low > 0 and high > _SKEW * median and min(bounds.values(), default=1) > 0
    scale = np.log10 if is_logarithmic else np.float64
    start, stop = float(scale(low)), float(scale(high))
    edges = {end: float(scale(bound)) for end, bound in bounds.items() if math.isfinite(bound)}
    reach = (stop - start) or math.inf
    near = [edge for edge in edges.values() if start - reach <= edge <= stop + reach]
    start, stop = min([start, *near]), max([stop, *near])
    margin = (stop - start) / 25 or max(abs(start), 1) / 2
    start, stop = start - margin, stop + margin

    def place(scaled: float) -> float:
        return min(1.0, max(0.0, (scaled - start) / (stop - start)))

    values = scale(sketch.values.clip(low, high))
    counts, cuts = np.histogram(values, _BINS, (start, stop), weights=sketch.counts)
    is_dropped = (sketch.values < bounds.get("min", -math.inf)) | (
        sketch.values > bounds.get("max", math.inf)
    )
    dropped, _ = np.histogram(values, _BINS, (start, stop), weights=sketch.counts * is_dropped)
    shown, top = 10**cuts if is_logarithmic else cuts, float(counts.max())
    bars = [
        (
            n / _BINS,
            count / top,
            f"{count:,} from {shown[n]:.4g} to {shown[n + 1]:.4g}",
            2 * dropped[n] > count,
        )
        for n, count in enumerate(counts.tolist())
        if count
    ]
    if is_logarithmic:
        powers = range(math.ceil(start), math.floor(stop) + 1)
        x_ticks = [(place(power), short_number(10.0**power)) for power in powers]
    else:
        x_ticks = [(place(one), short_number(one)) for one in _round_values(start, stop, 5)]
    y_ticks = [(one / top, short_number(one)) for one in _round_values(0, top, 3) if one % 1 == 0]
    sides = [
        (0.0, place(edge)) if end == "min" else (place(edge), 1.0) for end, edge in edges.items()
    ]
    shaded = [(left, right) for left, right in sides if left < right]
    return Histogram(bars, 1 / _BINS, x_ticks, y_ticks, shaded, is_logarithmic)
