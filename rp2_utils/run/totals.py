"""Adding up the outcomes of a job's shards."""

from dataclasses import dataclass, field
from typing import Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.rows import Outcome, Tally
from rp2_utils.reports import Failure
from rp2_utils.run.failures import warn_of_failures


@dataclass
class Totals:
    tally: Tally = field(default_factory=Tally)
    failed: list[Failure] = field(default_factory=list)
    shards: int = 0

    def add(self, shard: Shard, outcome: Outcome[Any], is_new: bool = True) -> None:
        if is_new:
            outcome.tally.warn(shard)
        self.shards += 1
        self.tally.add(outcome.tally)
        if outcome.error:
            self.failed.append(Failure.of(outcome.error))

    @property
    def note(self) -> str:
        """For the progress line."""
        skipped = f", {len(self.failed):,} shards skipped" if self.failed else ""
        return f"{self.tally.rows_kept:,} rows{skipped}"

    def finish(self) -> dict[str, Any]:
        """Warn of the skipped shards, and return the fields of a ReadReport."""
        warn_of_failures("Skipped a shard.", failed := sorted(self.failed))
        return {"shards": self.shards, "failed": failed, **self.tally.to_report()}
