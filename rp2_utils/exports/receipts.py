"""An export's receipts: which shards are finished, and which must be written again."""

from collections.abc import Iterator
from dataclasses import dataclass

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.read.tally import Tally
from rp2_utils.request.freshness import FileEntry, Freshness, Receipt, are_intact
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.request import Request
from rp2_utils.run.ledger import Ledger
from rp2_utils.run.ranks import RankShare
from rp2_utils.run.totals import Totals
from rp2_utils.transfer.source import Store

FOLDER = "exported"


@dataclass
class Receipts:
    store: Store
    request: Request
    # Set where rows are compared across shards, and so depend on the other shards too.
    gaps_digest: str | None = None
    inputs_digest: str | None = None

    def __post_init__(self) -> None:
        self.share, self._freshness = RankShare.of(self.request.options), Freshness(self.request)
        self.ledger = self.open_ledger()

    def open_ledger(self) -> Ledger:
        return Ledger(self.store, FOLDER, self.share)

    def _gaps(self, shard: Shard) -> object:
        """What the index of missing files did to the shard's rows. It is stored as `basis`."""
        return self.gaps_digest or self.request.reader.listed(shard)

    def record(self, shard: Shard, outcome: Outcome[list[FileEntry]]) -> None:
        receipt = self._freshness.made_from(shard, outcome) | {
            "basis": self._gaps(shard),
            "compared_with": self.inputs_digest,
            "error": outcome.error and str(outcome.error),
            "files": outcome.value,
            "tally": outcome.tally.to_json(),
        }
        self.ledger.put(shard, receipt)

    def applies(self, shard: Shard, receipt: Receipt) -> bool:
        """Whether the receipt is for this very export. Its files are not looked at."""
        return (
            bool(receipt)
            and receipt["basis"] == self._gaps(shard)
            and receipt.get("compared_with", self.inputs_digest) == self.inputs_digest
            and self._freshness.has_same_options(shard, receipt)
            and (
                self._freshness.is_from_here(receipt) or self._freshness.is_current(shard, receipt)
            )
        )

    def left_to_do(self, reused: Totals) -> Selection:
        """This rank's unfinished shards. The finished ones are added to `reused`."""

        def unfinished() -> Iterator[Shard]:
            for shard in self.share.shards(self.request.selection):
                receipt = self.ledger.get(shard)
                if not self.applies(shard, receipt) or receipt["error"]:
                    yield shard
                elif self._is_sound(shard, receipt):
                    reused.add(shard, Outcome(None, Tally.from_json(receipt["tally"])), False)
                else:
                    # So that no manifest calls the shard finished, even after a kill.
                    self.ledger.void(shard)
                    yield shard

        with self.ledger:
            return Selection.of(unfinished())

    def _is_sound(self, shard: Shard, receipt: Receipt) -> bool:
        return are_intact(self.store, receipt["files"]) and self._freshness.is_current(
            shard, receipt
        )
