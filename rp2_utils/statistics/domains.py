"""The commonest domains, in bounded memory (the Misra-Gries summary)."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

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
