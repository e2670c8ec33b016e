"""`dedupe=True`: drop the rows that the producer lists as duplicates."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.filters.recipe import DUPLICATE
from rp2_utils.read.arrays import as_mask
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.selecting.scope import Scope
from rp2_utils.steps.step import Step


class PublishedDedupe(Step):
    @property
    def reasons(self) -> Sequence[str]:
        return (DUPLICATE,)

    def needs(self, shard: Shard) -> Collection[str]:
        return ("is_duplicate",)

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {"dedupe": True}

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        return tally.keep(DUPLICATE, rows, ~as_mask(rows.column("is_duplicate")))


def steps_for(scope: Scope) -> Iterator[Step]:
    if scope.options.dedupe is True:
        yield PublishedDedupe()
