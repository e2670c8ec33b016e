"""Drawing shards in their seeded order until each quota is met."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rp2_utils.builds.staging import Size, Stager, added, in_split, sizes_of, total_of
from rp2_utils.corpus.columns import ROW
from rp2_utils.corpus.permutation import draw, key_of
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.read.arrays import as_numpy
from rp2_utils.request.freshness import FileEntry, Receipt
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.request import Request
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.progress import Progress
from rp2_utils.run.staged import StagedShards, batches_in, rows_path, staged_receipt
from rp2_utils.selecting.budget import Quota
from rp2_utils.steps.validation import TRAIN, VALIDATION
from rp2_utils.transfer.folder import Folder


@dataclass(frozen=True)
class Drawn:
    """A shard that the build uses, or that it skipped. `sizes` are what it gives to each split."""

    shard: Shard
    receipt: Receipt
    sizes: dict[str, Size]
    # In the last shard of a quota, only the train rows whose number is drawn up to this are used.
    highest_draw: int | None = None


def row_draws(seed: int, shard: Shard, rows: NDArray[Any]) -> NDArray[Any]:
    """A seeded number for each row. A budget takes the rows with the lowest first."""
    draws: NDArray[Any] = draw(key_of(seed, "rows", shard.tag), rows.astype(np.uint64))
    return draws


class _Filling:
    """One quota's progress. Shards finish in any order, and are used in the order of the draw."""

    def __init__(self, quota: Quota) -> None:
        self.quota, self.undrawn = quota, quota.shards()
        self.results: dict[Shard, Receipt | Rp2Error | None] = {}
        self.amount = self.finished = 0
        self.is_stopped = False

    def wants_more(self) -> bool:
        """Whether the shards that are under way are expected to leave the quota unmet."""
        if self.is_stopped or self.amount >= self.quota.target:
            return False
        if not (under_way := len(self.results) - self.finished):
            return True
        first = next(iter(self.results))
        typical = self.quota.estimate(Counter([(first.language, first.is_tail)]))
        each = self.amount / self.finished if self.finished else typical
        return self.amount + under_way * each < self.quota.target

    def finish(self, shard: Shard, result: Receipt | Rp2Error) -> None:
        self.results[shard], self.finished = result, self.finished + 1
        if isinstance(result, Rp2Error):
            self.is_stopped = True
        else:
            self.amount += _sizes_in(result)[TRAIN][self.quota.unit]


class Drawing:
    def __init__(self, request: Request, stager: Stager, quotas: list[Quota]) -> None:
        self._stager, self._staged = stager, StagedShards(stager.folder, request)
        self._fillings = [_Filling(quota) for quota in quotas]
        self._owners: dict[Shard, _Filling] = {}

    def run(self, loop: JobLoop, unit: str, earlier_skips: dict[str, Receipt]) -> list[Drawn]:
        """`unit` is that of the progress line."""
        quota = self._fillings[0].quota
        size = sum(filling.quota.target for filling in self._fillings)
        total = int(size) if size < math.inf and unit == quota.unit else None

        def is_done(shard: Shard) -> bool:
            receipt = earlier_skips.get(shard.tag) or staged_receipt(self._stager.folder, shard)
            # The next shard has taken the place of a skipped one, for good.
            stays_skipped = bool(receipt.get("error")) and self._stager.reader.skip_errors
            stays_skipped = stays_skipped and self._staged.freshness.is_from_here(receipt)
            if is_usable := stays_skipped or self._staged.is_sound(shard, receipt):
                self._finish(shard, receipt, progress, unit)
            return is_usable

        def record(shard: Shard, outcome: Outcome[list[FileEntry]] | Rp2Error) -> None:
            result = (
                outcome if isinstance(outcome, Rp2Error) else self._staged.record(shard, outcome)
            )
            self._finish(shard, result, progress, unit)

        with loop.progress("read", total, unit.removesuffix("s")) as progress:
            # A round ends when the shards under way should be enough. They may prove not to be.
            while any(filling.wants_more() for filling in self._fillings):
                loop.run(self._stager, self._shards(), record, None, is_done, self._stager.reader)
        drawn = [self._used(filling) for filling in self._fillings]
        self._refuse_shortfalls()
        return [one for shards in drawn for one in shards]

    def _shards(self) -> Iterator[Shard]:
        while wanting := [filling for filling in self._fillings if filling.wants_more()]:
            filling = min(wanting, key=lambda one: len(one.results) - one.finished)
            if shard := next(filling.undrawn, None):
                filling.results[shard], self._owners[shard] = None, filling
                yield shard
            else:
                filling.is_stopped = True

    def _finish(
        self, shard: Shard, result: Receipt | Rp2Error, progress: Progress, unit: str
    ) -> None:
        filling = self._owners.pop(shard)
        filling.finish(shard, result)
        if isinstance(result, Rp2Error):
            # With no budget every shard is needed, so there is no reason to go on.
            if filling.quota.target == math.inf:
                raise result
        elif progress.total is None:
            progress.advance(_sizes_in(result)[TRAIN][unit])
        else:
            reached = sum(min(one.amount, one.quota.target) for one in self._fillings)
            progress.advance(int(reached) - progress.done)

    def _used(self, filling: _Filling) -> list[Drawn]:
        used, left = [], filling.quota.target
        for shard, result in filling.results.items():
            if left <= 0:
                break
            if isinstance(result, Rp2Error):
                raise result
            assert result
            used.append(Drawn(shard, result, _sizes_in(result)))
            if used[-1].sizes[TRAIN][filling.quota.unit] > left:
                used[-1] = _cut(used[-1], self._stager.folder, filling.quota, int(left))
            left -= used[-1].sizes[TRAIN][filling.quota.unit]
        return used

    def _refuse_shortfalls(self) -> None:
        lacking = [
            f"{one.quota.name} has {one.amount:,} {one.quota.unit} of the {one.quota.target:,} "
            f"asked for, so {one.quota.target - one.amount:,} too few"
            for one in self._fillings
            if one.amount < one.quota.target < math.inf
        ]
        if lacking:
            raise UsageError(
                f"the selection cannot supply the train split: {'; '.join(lacking)}. Nothing is "
                "repeated. Select more shards, or change the size or the mix: a rerun reuses the "
                "shards that were read."
            )


def _sizes_in(receipt: Receipt) -> dict[str, Size]:
    if receipt["error"]:
        return {TRAIN: added(), VALIDATION: added()}
    return dict(receipt["files"][0]["splits"])


def _cut(drawn: Drawn, folder: Folder, quota: Quota, wanted: int) -> Drawn:
    """The shard with just enough of its train rows to reach `wanted`."""
    draws, parts = [], []
    for batch in batches_in(folder, rows_path(drawn.shard)):
        is_train = in_split(batch, TRAIN)
        rows = as_numpy(batch.column(ROW), np.int64)[is_train]
        draws.append(row_draws(quota.options.seed, drawn.shard, rows))
        parts.append({unit: sizes[is_train] for unit, sizes in sizes_of(batch).items()})
    numbers = np.concatenate(draws)
    sizes = {unit: np.concatenate([part[unit] for part in parts]) for unit in parts[0]}
    order = np.argsort(numbers)
    highest = numbers[order[np.cumsum(sizes[quota.unit][order]).searchsorted(wanted)]]
    splits = drawn.sizes | {TRAIN: total_of(sizes, numbers <= highest)}
    return Drawn(drawn.shard, drawn.receipt, splits, int(highest))
