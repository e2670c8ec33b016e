"""What `stats` adds up for a language. Adding is the same for any order of the shards."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from rp2_utils.read.rows import Tally
from rp2_utils.statistics.domains import TopDomains
from rp2_utils.statistics.sizes import Size, no_size
from rp2_utils.statistics.sketch import Sketch

Sketches = defaultdict[str, Sketch]


def _add_sketches(mine: Sketches, theirs: Sketches) -> None:
    for name, sketch in theirs.items():
        mine[name] += sketch


@dataclass
class RecipeMeasures:
    """`values` has what each rule bounds. `failing` ignores the rules' order."""

    tally: Tally = field(default_factory=Tally)
    removed: defaultdict[str, Size] = field(default_factory=lambda: defaultdict(no_size))
    values: Sketches = field(default_factory=lambda: defaultdict(Sketch))
    failing: Counter[str] = field(default_factory=Counter)
    domains: TopDomains = field(default_factory=TopDomains)

    def add(self, other: "RecipeMeasures") -> None:
        self.tally.add(other.tally)
        for reason, size in other.removed.items():
            self.removed[reason] += size
        _add_sketches(self.values, other.values)
        self.failing += other.failing
        self.domains.add(other.domains.counts)


@dataclass
class Measures:
    total: Size = field(default_factory=no_size)
    signals: Sketches = field(default_factory=lambda: defaultdict(Sketch))
    domains: TopDomains = field(default_factory=TopDomains)
    recipes: defaultdict[str, RecipeMeasures] = field(
        default_factory=lambda: defaultdict(RecipeMeasures)
    )

    def add(self, other: "Measures") -> None:
        self.total = self.total + other.total
        _add_sketches(self.signals, other.signals)
        self.domains.add(other.domains.counts)
        for name, recipe in other.recipes.items():
            self.recipes[name].add(recipe)
