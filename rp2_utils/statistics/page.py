"""The HTML page of `stats`, with its sample documents and its histograms."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice

import jinja2
import numpy as np

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.signals import LINE_SIGNALS, short_name
from rp2_utils.read.arrays import Mask
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import through
from rp2_utils.reports import StatsReport, lines_by_cause
from rp2_utils.statistics.measure import (
    Comparison,
    ItemisedRecipe,
    Measures,
    SizeTally,
    measured,
)
from rp2_utils.statistics.sketches import Sketch
from rp2_utils.steps.apply_recipe import value_of
from rp2_utils.steps.mask import MaskAddresses
from rp2_utils.steps.recipe import Recipe, Rule

# Shards are random samples of their snapshot, and a documents file is large, so a few will do.
SHARDS_PER_LANGUAGE = 3
# How many characters of a sample are shown.
EXCERPT = 600
COLUMNS = ("doc_id", "url", TEXT)

_BINS = 36
# A long tail is shown on a logarithmic axis if its end is this many times the median.
_SKEW = 12


@dataclass(frozen=True, order=True)
class Sample:
    """A document to show. Of several candidates, those with the least `distance` are chosen."""

    distance: float
    doc_id: str
    value: float | None
    url: str
    text: str


# Samples of dropped documents have the key (recipe, reason). Samples near a rule's bound have the
# key (recipe, language, rule, "min" or "max", "inside" or "outside").
Samples = defaultdict[tuple[str, ...], list[Sample]]


def page_of(
    source: str,
    report: StatsReport,
    measured: Mapping[str, Measures],
    recipes: Mapping[str, Recipe],
    samples: Samples,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count="{:,}".format, short=short_number, signal=short_name)
    page = environment.get_template("page.html").render(
        source=source,
        report=report,
        failures=lines_by_cause(report.failed),
        measured=measured,
        recipes=recipes,
        samples=samples,
        histogram_of=histogram_of,
        line_signals=LINE_SIGNALS,
    )
    return page.replace("\0", "\ufffd")


def find_samples(
    reader: Reader, comparison: Comparison, selection: Selection, count: int
) -> Samples:
    """Up to `count` samples for each key, from the first few shards of each language.

    `reader` must read the documents, with the columns in COLUMNS.
    """
    samples: Samples = defaultdict(list)
    consume = partial(_samples_in, replace(comparison, tokenizer=None), count)
    for language in selection.count_by("language"):
        usable = (shard for shard in selection.in_language(language) if not reader.listed(shard))
        for shard in islice(usable, SHARDS_PER_LANGUAGE):
            outcome = reader.read_rows(shard, consume)
            outcome.warn_if_skipped()
            for key, found in (outcome.value or {}).items():
                samples[key] = sorted(samples[key] + found)[:count]
    for found in samples.values():
        found[:] = [_as_shown(sample, comparison.mask) for sample in found]
    return samples


def _as_shown(sample: Sample, mask: MaskAddresses | None) -> Sample:
    # The mask comes first, since it would not know an address that is cut short.
    if mask:
        sample = replace(sample, url=mask.of_string(sample.url), text=mask.of_string(sample.text))
    return replace(sample, text=sample.text[:EXCERPT])


def _samples_in(comparison: Comparison, count: int, blocks: Iterator[Rows], _: Tally) -> Samples:
    samples: Samples = defaultdict(list)
    for block in blocks:
        rows = through(comparison.before, measured(block, None), SizeTally())
        for name, step in comparison.recipes.items():
            if step and rows:
                _add_nearest(samples, name, step, comparison.judged_by(step, rows), count)
            tally = _SamplingTally(recipe=name, count=count, samples=samples)
            through([*comparison.steps_of(name), *comparison.after], rows, tally)
    return samples


@dataclass
class _SamplingTally(SizeTally):
    """Takes the first `count` documents that each reason drops as samples."""

    recipe: str = ""
    count: int = 0
    samples: Samples = field(default_factory=lambda: defaultdict(list))

    def keep(self, reason: str, rows: Rows, keep: Mask) -> Rows:
        found = self.samples[self.recipe, reason]
        for place in np.flatnonzero(~keep)[: self.count - len(found)].tolist():
            # The distance is the row number, so that every sampled shard has its turn.
            found.append(_sample(rows, place, int(rows.numbers[place]), None))
        return super().keep(reason, rows, keep)


def _add_nearest(samples: Samples, name: str, step: ItemisedRecipe, rows: Rows, count: int) -> None:
    """Add the documents that lie nearest to each bound of each rule, on either side of it."""
    for rule in step.recipe.rules[rows.shard.language]:
        values = value_of(rule, rows)
        for end, bound in rule.bounds.items():
            margins = values - bound if end == "min" else bound - values
            for side, chosen in (("inside", margins >= 0), ("outside", margins < 0)):
                key = (name, rows.shard.language, rule.name, end, side)
                places = np.flatnonzero(chosen)
                by_distance = np.argsort(np.abs(margins[places]), kind="stable")
                nearest = places[by_distance[:count]].tolist()
                found = [_sample(rows, n, abs(margins[n]), values[n]) for n in nearest]
                samples[key] = sorted(samples[key] + found)[:count]


def _sample(rows: Rows, place: int, distance: float, value: float | None) -> Sample:
    doc_id, url, text = (rows.column(name)[place].as_py() for name in COLUMNS)
    return Sample(distance, doc_id, value, url, text)


@dataclass(frozen=True)
class Histogram:
    """What the page draws. Places and heights are shares of the plot, from 0 to 1."""

    # Each bar's left edge, height and tooltip, and whether the rule drops most of its values.
    bars: list[tuple[float, float, str, bool]]
    bar_width: float
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    # The left and right edges of each region that the rule drops.
    shaded: list[tuple[float, float]]
    is_logarithmic: bool


def histogram_of(sketch: Sketch, rule: Rule | None = None) -> Histogram | None:
    """A sketch's histogram, with a rule's bounds marked. None if every value is null.

    The outer half-percent of the values at each end is counted in the end bars.
    """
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


def _round_values(low: float, high: float, most: int) -> list[float]:
    """Ticks for an axis, in at most `most` steps of 1, 2 or 5 times a power of ten."""
    power = 10 ** math.floor(math.log10((high - low) / most))
    step = next(
        power * factor for factor in (1, 2, 5, 10) if (high - low) / (power * factor) <= most
    )
    return [n * step for n in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def short_number(value: float) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= size:
            return f"{value / size:.3g}{letter}"
    return f"{value:.3g}"
