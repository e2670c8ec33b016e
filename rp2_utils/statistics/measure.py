"""One shard's distributions and rule counts, from its signals file."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS
from rp2_utils.read.arrays import Floats
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.reader import Reader
from rp2_utils.statistics.sketch import Sketch
from rp2_utils.steps.recipe import ApplyRecipe
from rp2_utils.steps.rules import passes, value_of


@dataclass
class Measures:
    """`rules` holds the value that each rule bounds; `failing` ignores the rules' order."""

    signals: defaultdict[str, Sketch] = field(default_factory=lambda: defaultdict(Sketch))
    rules: defaultdict[str, Sketch] = field(default_factory=lambda: defaultdict(Sketch))
    failing: Counter[str] = field(default_factory=Counter)
    tally: Tally = field(default_factory=Tally)

    def add(self, other: "Measures") -> None:
        for mine, theirs in ((self.signals, other.signals), (self.rules, other.rules)):
            for name, sketch in theirs.items():
                mine[name] += sketch
        self.failing += other.failing
        self.tally.add(other.tally)


def measure(reader: Reader, recipe: ApplyRecipe | None, shard: Shard) -> Outcome[Measures]:
    def consume(blocks: Iterator[Rows], tally: Tally) -> Measures:
        measures = Measures(tally=tally)
        signals: defaultdict[str, list[Floats]] = defaultdict(list)
        rules: defaultdict[str, list[Floats]] = defaultdict(list)
        for rows in blocks:
            for name in DOCUMENT_SIGNALS:
                signals[name].append(rows.scores.of_documents(name))
            for name in LINE_SIGNALS:
                signals[name].append(rows.scores.of_lines(name).aggregate("mean"))
            if recipe:
                recipe.apply(rows, tally)
                for rule in recipe.recipe.rules[shard.language]:
                    rules[rule.name].append(values := value_of(rule, rows.scores))
                    measures.failing[rule.name] += int((~passes(rule, values)).sum())
        for sketches, columns in ((measures.signals, signals), (measures.rules, rules)):
            sketches.update(
                {name: Sketch.of(np.concatenate(parts)) for name, parts in columns.items()}
            )
        return measures

    return reader.read_rows(shard, consume)
