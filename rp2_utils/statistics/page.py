"""The HTML page of `stats`, with its sample documents."""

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
from rp2_utils.reports import StatsReport, lines_by_cause
from rp2_utils.statistics.measure import (
    Comparison,
    ItemisedRecipe,
    Measures,
    SizeTally,
    measured,
    through,
)
from rp2_utils.statistics.sketches import histogram_of, short_number
from rp2_utils.steps.apply_recipe import value_of
from rp2_utils.steps.recipe import Recipe

# Shards are random samples of their snapshot, and a documents file is large, so a few will do.
SHARDS_PER_LANGUAGE = 3
EXCERPT = 600
COLUMNS = ("doc_id", "url", TEXT)


@dataclass(frozen=True, order=True)
class Sample:
    """Those of the least `distance` are shown."""

    distance: float
    doc_id: str
    value: float | None
    url: str
    excerpt: str


# By recipe and reason, for those that are dropped. By recipe, language, rule, "min" or "max", and
# "inside" or "outside", for those near a bound.
Samples = defaultdict[tuple[str, ...], list[Sample]]


def _sample(rows: Rows, place: int, distance: float, value: float | None) -> Sample:
    doc_id, url, text = (rows.column(name)[place].as_py() for name in COLUMNS)
    return Sample(distance, doc_id, value, url, text[:EXCERPT])


@dataclass
class _SamplingTally(SizeTally):
    recipe: str = ""
    count: int = 0
    samples: Samples = field(default_factory=lambda: defaultdict(list))

    def keep(self, reason: str, rows: Rows, keep: Mask) -> Rows:
        found = self.samples[self.recipe, reason]
        for place in np.flatnonzero(~keep)[: self.count - len(found)].tolist():
            # By row number, so that all the sampled shards and languages have their turn.
            found.append(_sample(rows, place, int(rows.numbers[place]), None))
        return super().keep(reason, rows, keep)


def find_samples(
    reader: Reader, comparison: Comparison, selection: Selection, count: int
) -> Samples:
    """`reader` must read the documents, and `COLUMNS`."""
    samples: Samples = defaultdict(list)
    consume = partial(_samples_in, replace(comparison, tokenizer=None), count)
    for language in selection.count_by("language"):
        usable = (shard for shard in selection.in_language(language) if not reader.listed(shard))
        for shard in islice(usable, SHARDS_PER_LANGUAGE):
            outcome = reader.read_rows(shard, consume)
            outcome.warn_if_skipped()
            for key, found in (outcome.value or {}).items():
                samples[key] = sorted(samples[key] + found)[:count]
    return samples


def _samples_in(comparison: Comparison, count: int, blocks: Iterator[Rows], _: Tally) -> Samples:
    samples: Samples = defaultdict(list)
    for block in blocks:
        rows = through(comparison.before, measured(block, None), SizeTally())
        for name, step in comparison.recipes.items():
            if step and rows:
                _add_nearest(samples, name, step, step.with_its_signals(rows), count)
            tally = _SamplingTally(recipe=name, count=count, samples=samples)
            through([step, *comparison.after], rows, tally)
    return samples


def _add_nearest(samples: Samples, name: str, step: ItemisedRecipe, rows: Rows, count: int) -> None:
    for rule in step.recipe.rules[rows.shard.language]:
        values = value_of(rule, rows.scores)
        for end, bound in rule.bounds.items():
            margins = values - bound if end == "min" else bound - values
            for side, chosen in (("inside", margins >= 0), ("outside", margins < 0)):
                key = (name, rows.shard.language, rule.name, end, side)
                places = np.flatnonzero(chosen)
                nearest = places[np.argsort(np.abs(margins[places]), kind="stable")][
                    :count
                ].tolist()
                found = [_sample(rows, n, abs(margins[n]), values[n]) for n in nearest]
                samples[key] = sorted(samples[key] + found)[:count]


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
