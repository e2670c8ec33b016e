"""A build's budget, and the order in which it draws shards to fill it."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import filterfalse

from rp2_utils.corpus.estimates import Counts, documents_and_tokens
from rp2_utils.corpus.permutation import key_of, permuted
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.options.copies import most_copies
from rp2_utils.options.parsed import Options
from rp2_utils.stored.records import Size

log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class Quota:
    """One language's share of the budget or, with no mix, the whole budget."""

    name: str
    selection: Selection
    unit: str  # "tokens" or "rows"
    target: float  # infinite where there is no budget
    options: Options
    # The shards to take in place of the seeded order, when a finished build is made again.
    only: tuple[Shard, ...] | None = None
    # Whether an excluded build holds all that a shard would give, so that it is not drawn.
    is_used_up: Callable[[Shard], bool] = lambda _: False

    @property
    def split(self) -> str:
        """The split whose size it is."""
        return self.options.split

    def amount_in(self, sizes: Mapping[str, Size]) -> int:
        """What documents of these sizes, by split, count towards it."""
        return int(getattr(sizes[self.split], self.unit))

    def drawing_only(self, shards: Iterable[Shard]) -> "Quota":
        """The quota, set to draw only those of these shards that are in its language."""
        ours = (shard for shard in shards if not self.options.mix or shard.language == self.name)
        return replace(self, only=tuple(ours))

    def groups(self) -> list[tuple[str, Selection]]:
        """The named groups of shards to draw from. Each is used up before the next is begun."""
        if self.options.spread:
            return [("all", self.selection)]
        # The newest first, since the published dedupe keeps the newest copy.
        snapshots = sorted(self.selection.count_by("snapshot"), reverse=True)
        return [(name, self.selection.having("snapshot", name)) for name in snapshots]

    def shuffled(self, name: str, group: Selection) -> Iterator[Shard]:
        key = key_of(self.options.seed, "shards", self.name, name)
        return (group[permuted(place, len(group), key)] for place in range(len(group)))

    def shards(self) -> Iterator[Shard]:
        """The shards in the order of the draw.

        The order does not depend on the budget, so a larger build holds all of a smaller one.
        """
        return (
            iter(self.only)
            if self.only is not None
            else filterfalse(self.is_used_up, self._order())
        )

    def _order(self) -> Iterator[Shard]:
        for name, group in self.groups():
            yield from self.shuffled(name, group)

    def count_used_up(self, drawn: Collection[Shard]) -> int:
        """How many used-up shards the draw passed over before it had met the quota with these."""
        count = 0
        passed_since_last_drawn = 0
        for shard in self._order():
            if shard in drawn:
                count, passed_since_last_drawn = count + passed_since_last_drawn, 0
            elif self.is_used_up(shard):
                passed_since_last_drawn += 1
            else:
                break
        return count + (passed_since_last_drawn if self.target == math.inf else 0)

    def estimate(self, counts: Counts) -> float:
        """The rows or tokens that these shards give to its split, by corpus averages.

        With `copies`, every document is taken to get the most.
        """
        rows, tokens = documents_and_tokens(counts, bool(self.options.dedupe))
        held_out = self.options.validation
        most = most_copies(self.options.copies)
        share = (1 - held_out) * most if self.split == "train" else held_out
        return (tokens if self.unit == "tokens" else rows) * share


def quotas_of(options: Options, selection: Selection) -> list[Quota]:
    unit, size = ("tokens", options.tokens) if options.tokens else ("rows", options.rows)
    if not options.mix or not size:
        return [Quota("the selection", selection, unit, size or math.inf, options)]
    return [
        # As a fraction, so that 30% of 1,000 is not 300.00000000000006.
        Quota(name, selection.in_language(name), unit, math.ceil(size * _exact(share)), options)
        for name, share in options.mix
    ]


def _exact(share: float) -> Fraction:
    """The simple fraction that a share stands for, such as 3/10 for 0.3."""
    near = Fraction(share).limit_denominator(10**5)
    return near if abs(near - share) < 1e-12 and near else Fraction(share)


def with_mixed_languages(options: Options) -> Options:
    """Check the budget, and narrow the languages to those of the mix."""
    if options.tokens and options.rows:
        raise UsageError("tokens and rows are two ways to give one size. Keep one.")
    if not (mixed := [language for language, _ in options.mix]):
        return options
    if not (options.tokens or options.rows):
        lacks_tokenizer = "tokenizer" in options.accepted and not options.tokenizer
        too = " and a tokenizer (--tokenizer)" if lacks_tokenizer else ""
        raise UsageError(
            f"a mix divides a size among languages. Add tokens (--tokens){too}, or rows (--rows)."
        )
    if outside := [name for name in mixed if options.languages and name not in options.languages]:
        raise UsageError(
            f"mix names {', '.join(outside)}, which languages leaves out. Drop languages."
        )
    if unmixed := [name for name in options.languages if name not in mixed]:
        log.warning("The mix gives no share to %s, so it is left out.", ", ".join(unmixed))
    return replace(options, languages=tuple(mixed))
