"""Measuring one shard: its signals, and what each of several recipes would do to it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS
from rp2_utils.read.arrays import Floats
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.statistics.measures import Measures, Sketches
from rp2_utils.statistics.sizes import ItemisedRecipe, SizeTally, measured, size_of
from rp2_utils.statistics.sketch import Sketch
from rp2_utils.steps.apply_recipe import passes, value_of
from rp2_utils.text.tokenizer import Tokenizer

DOMAIN = "source_domain"


@dataclass(frozen=True)
class Comparison(Step):
    """The steps of an export, forked at the recipe.

    To the reader it is one step that changes nothing, so that it fetches and sets up for them all.
    """

    before: tuple[Step, ...]
    # With no filter, there is one entry, whose value is None.
    recipes: Mapping[str, ItemisedRecipe | None]
    after: tuple[Step, ...]
    tokenizer: Tokenizer | None

    @property
    def _steps(self) -> list[Step]:
        return [*self.before, *filter(None, self.recipes.values()), *self.after]

    @property
    def adds(self) -> Mapping[str, str]:
        return {name: kind for step in self._steps for name, kind in step.adds.items()}

    def reasons_of(self, name: str) -> list[str]:
        steps = [*self.before, self.recipes[name], *self.after]
        return [reason for step in filter(None, steps) for reason in step.reasons]

    def needs(self, shard: Shard) -> Collection[str]:
        return {name for step in self._steps for name in step.needs(shard)}

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {}

    def setup(self) -> None:
        for step in self._steps:
            step.setup()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        return rows


def through(steps: Collection[Step | None], rows: Rows, tally: Tally) -> Rows:
    for step in filter(None, steps):
        rows = step.apply(rows, tally) if rows else rows
    return rows


def measure(reader: Reader, comparison: Comparison, shard: Shard) -> Outcome[Measures]:
    """The outcome's tally is that of the first recipe."""

    def domains_of(rows: Rows) -> Iterator[str]:
        return filter(None, rows.values(DOMAIN) if DOMAIN in reader.columns else ())

    def consume(blocks: Iterator[Rows], tally: Tally) -> Measures:
        found, shared = Measures(), SizeTally()
        tallies = {name: SizeTally(tokenizer=comparison.tokenizer) for name in comparison.recipes}
        signals, bounded = _Columns(), {name: _Columns() for name in comparison.recipes}
        for rows in blocks:
            rows = measured(rows, comparison.tokenizer)
            found.total += size_of(rows)
            found.domains.add(domains_of(rows))
            if not (rows := through(comparison.before, rows, shared)):
                continue
            signals.add_signals(rows, reader.columns)
            for name, step in comparison.recipes.items():
                if step:
                    judged = step.with_its_signals(rows)
                    scores = judged.scores.of(judged.scores.present)
                    for rule in step.recipe.rules[shard.language]:
                        bounded[name][rule.name].append(values := value_of(rule, scores))
                        found.recipes[name].failing[rule.name] += int((~passes(rule, values)).sum())
                kept = through([step, *comparison.after], rows, tallies[name])
                found.recipes[name].domains.add(domains_of(kept))

        found.signals = signals.sketches()
        for name, own in tallies.items():
            recipe = found.recipes[name]
            recipe.tally.add(shared)
            recipe.tally.add(own)
            recipe.removed |= shared.removed | own.removed
            recipe.values = bounded[name].sketches()
        tally.add(found.recipes[next(iter(tallies))].tally)
        return found

    return reader.read_rows(shard, consume)


class _Columns(defaultdict[str, list[Floats]]):
    """A shard's values by name, in blocks."""

    def __init__(self) -> None:
        super().__init__(list)

    def add_signals(self, rows: Rows, columns: Collection[str]) -> None:
        scores = rows.scores.of(rows.scores.present)
        for name in columns:
            if name in LINE_SIGNALS:
                self[name].append(scores.of_lines(name).aggregate("mean"))
            elif name in DOCUMENT_SIGNALS:
                self[name].append(scores.of_documents(name))

    def sketches(self) -> Sketches:
        return defaultdict(
            Sketch, {name: Sketch.of(np.concatenate(parts)) for name, parts in self.items()}
        )
