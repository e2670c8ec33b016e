"""One shard's distributions and rule counts, from its signals file."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import msgspec
import numpy as np

from rp2_utils.corpus.recipe import DUPLICATE
from rp2_utils.corpus.shard import DUPLICATES, SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS, DOCUMENT_SIGNALS, LINE_SIGNALS
from rp2_utils.jobs.sketch import Sketch
from rp2_utils.read.arrays import Floats
from rp2_utils.read.duplicates import Duplicates
from rp2_utils.read.reader import Files, Outcome, Reader
from rp2_utils.read.rules import apply_recipe, passes, value_of
from rp2_utils.read.scores import Scores
from rp2_utils.read.signals import DOMAIN, SignalLines
from rp2_utils.read.tally import Tally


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


def measure(reader: Reader, shard: Shard) -> Outcome[Measures]:
    def use(files: Files) -> tuple[Measures, Tally]:
        measures = Measures(tally=reader.opening_tally(shard))
        if files:
            _fill(measures, reader, shard, files)
        return measures, measures.tally

    has_signals = reader.index.expected(shard, [SIGNALS])
    components = [SIGNALS, *[DUPLICATES] * reader.dedupe] if has_signals else []
    return reader.using_files(shard, components, use)


def _fill(measures: Measures, reader: Reader, shard: Shard, files: Files) -> None:
    path, tally, recipe = shard.path(SIGNALS), measures.tally, reader.recipe
    duplicates = Duplicates(files.get(shard.path(DUPLICATES)), shard)
    lines = SignalLines(files[path], shard, (*ALL_SIGNALS, DOMAIN))
    signals: defaultdict[str, list[Floats]] = defaultdict(list)
    rules: defaultdict[str, list[Floats]] = defaultdict(list)
    for rows, cells in lines:
        scores = Scores(cells, np.ones(len(rows), bool), lines.fields, path)
        scores = scores.of(~duplicates.mark(rows))
        tally.rows_read += len(rows)
        tally.dropped[DUPLICATE] += len(rows) - len(scores)
        for name in DOCUMENT_SIGNALS:
            signals[name].append(scores.of_documents(name))
        for name in LINE_SIGNALS:
            signals[name].append(scores.of_lines(name).aggregate("mean"))
        if recipe:
            undecoded = scores.raw(DOMAIN) if recipe.uses_domains else []
            domains = [str(msgspec.json.decode(raw) or "") for raw in undecoded]
            apply_recipe(recipe, shard.language, scores, domains, tally.dropped)
            for rule in recipe.rules[shard.language]:
                rules[rule.name].append(values := value_of(rule, scores))
                measures.failing[rule.name] += int((~passes(rule, values)).sum())
    tally.gaps["bad_signal_lines"] += lines.bad_lines
    for sketches, columns in ((measures.signals, signals), (measures.rules, rules)):
        sketches.update({name: Sketch.of(np.concatenate(parts)) for name, parts in columns.items()})
