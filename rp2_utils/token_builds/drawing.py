"""Drawing shards in their seeded order until each quota is met."""

import math
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.corpus.columns import INPUT_IDS, LISTED_DIGEST, LISTED_URL, ROW
from rp2_utils.corpus.permutation import draw, key_of
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.records import entry_of, outcome_of
from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask, as_numpy
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.reports import lines_by_cause
from rp2_utils.run.loop import JobLoop, Progress
from rp2_utils.steps.validation import IS_HELD_OUT, TRAIN, VALIDATION
from rp2_utils.storage.folder import Folder
from rp2_utils.stored.records import FileEntry, Record, Size
from rp2_utils.token_builds.budget import Quota
from rp2_utils.token_builds.copies import COPIES, copies_of
from rp2_utils.token_builds.forecast import tell_of_drawing
from rp2_utils.token_builds.from_options import BuildSetup
from rp2_utils.work.staging import Notes, Stager, Staging, batches_in, rows_path

_OTHER_COPIES = " Or lower a FROM or raise a COUNT in copies, which reads those shards again."


@dataclass(frozen=True)
class Drawn:
    """A shard that the build uses, or that it skipped. `sizes` are what it gives to each split."""

    shard: Shard
    record: Record
    sizes: dict[str, Size]
    # The same, with each document counted once.
    distinct: dict[str, Size]
    # Set for the shard that fills a quota: of the quota's split, only the rows whose `row_draws`
    # are at most this are used. The row that has this draw gives only `last_copies`.
    highest_draw: int | None = None
    last_copies: int = 1

    def copies_used(self, seed: int, batch: pa.RecordBatch, split: str) -> Ints:
        """How often each row of one of its staged batches is in this split."""
        counts = copies_of(batch) * in_split(batch, split)
        if self.highest_draw is None:
            return counts
        draws = row_draws(seed, self.shard, as_numpy(batch.column(ROW), np.int64))
        return _cut_at(counts, draws, self.highest_draw, self.last_copies)


def draw_shards(setup: BuildSetup, work: Folder, loop: JobLoop) -> list[Drawn]:
    """Stage shards in the work folder until each quota is met.

    Returns the shards that the build uses or skipped, without any that were read ahead in vain.
    """
    reader = setup.reader
    stager = Stager(
        reader, work, reader.schema, SplitSizes(bool(reader.options.copies)), setup.work_compression
    )
    tell_of_drawing(setup, staging := Staging(stager))
    return _Drawing(staging, work, setup.quotas).run(loop)


class _Drawing:
    """Hands shards to the workers for all quotas at once, and collects their results."""

    def __init__(self, staging: Staging, work: Folder, quotas: list[Quota]) -> None:
        self._staging, self._work = staging, work
        self._fillings = [_Filling(quota) for quota in quotas]
        self._owners: dict[Shard, _Filling] = {}

    def run(self, loop: JobLoop) -> list[Drawn]:
        """Draw until every quota is met. The progress line counts shards if there is no budget."""
        quota = self._fillings[0].quota
        total, unit = sum(filling.quota.target for filling in self._fillings), quota.unit
        if total == math.inf:
            total, unit = sum(not quota.is_used_up(shard) for shard in quota.selection), "shards"
        with loop.progress("read", int(total), unit.removesuffix("s")) as progress:
            finish = partial(self._finish, progress=progress)
            # A round ends when the shards under way are expected to be enough. If they prove too
            # small, another round follows.
            while any(filling.wants_more() for filling in self._fillings):
                self._staging.run(loop, self._shards(), finish)
        drawn = [one for filling in self._fillings for one in self._used(filling)]
        self._refuse_shortfalls(drawn)
        return drawn

    def _shards(self) -> Iterator[Shard]:
        """The next shard of whichever unmet quota has the fewest under way, again and again."""
        while wanting := [filling for filling in self._fillings if filling.wants_more()]:
            filling = min(wanting, key=lambda one: len(one.results) - one.finished)
            if shard := next(filling.undrawn, None):
                filling.start(shard)
                self._owners[shard] = filling
                yield shard
            else:
                filling.is_stopped = True

    def _finish(self, shard: Shard, result: Record | Rp2Error, progress: Progress) -> None:
        filling = self._owners.pop(shard)
        filling.finish(shard, result)
        if filling.quota.target == math.inf:
            progress.advance()
        else:
            reached = sum(min(one.amount, one.quota.target) for one in self._fillings)
            progress.advance(int(reached) - progress.done)

    def _used(self, filling: "_Filling") -> list[Drawn]:
        """The quota's first shards that reach its target, with the last one cut to fit."""
        quota = filling.quota
        used, left = [], quota.target
        for shard, result in filling.results.items():
            if left <= 0:
                break
            assert isinstance(result, Record)
            used.append(Drawn(shard, result, _sizes_in(result), _distinct_in(result)))
            if quota.amount_in(used[-1].sizes) > left:
                used[-1] = _cut(used[-1], self._work, quota, int(left))
            left -= quota.amount_in(used[-1].sizes)
        return used

    def _refuse_shortfalls(self, drawn: list[Drawn]) -> None:
        lacking = [
            f"{one.quota.name} has {one.amount:,} {one.quota.unit} of the {one.quota.target:,} "
            f"asked for, so {one.quota.target - one.amount:,} too few"
            for one in self._fillings
            if one.amount < one.quota.target < math.inf
        ]
        if not lacking:
            return
        quotas = [one.quota for one in self._fillings]
        cure = "Select more shards, or change the size or the mix"
        if skips := [one.record.error for one in drawn if one.record.error]:
            causes = " ".join(lines_by_cause(skips))
            cure = f"{len(skips):,} shard(s) were skipped. {causes} Fix that, or {cure.lower()}"
        beyond = " beyond what copies asks for" if quotas[0].options.copies else ""
        raise UsageError(
            f"the selection cannot supply the {quotas[0].split} split: "
            f"{'; '.join(lacking)}.{what_was_left_out(drawn, quotas)} Nothing is repeated{beyond}. "
            f"{cure}: a rerun reuses the shards that were read.{_OTHER_COPIES * bool(beyond)}"
        )


def what_was_left_out(drawn: list[Drawn], quotas: list[Quota]) -> str:
    """Sentences for a refusal, on what kept documents out. Empty if nothing did."""
    dropped = sum((outcome_of(one.record).tally.dropped for one in drawn), Counter[str]())
    counts = ", ".join(f"{reason} {count:,}" for reason, count in dropped.most_common())
    used_up = sum(sum(map(quota.is_used_up, quota.selection)) for quota in quotas)
    return (f" Dropped: {counts}." if counts else "") + (
        f" Excluded builds have used up {used_up:,} shard(s)." if used_up else ""
    )


class _Filling:
    """One quota's progress. Shards finish in any order, and are used in the order of the draw."""

    def __init__(self, quota: Quota) -> None:
        self.quota, self.undrawn = quota, quota.shards()
        # In the order of the draw. A shard that is under way has None.
        self.results: dict[Shard, Record | Rp2Error | None] = {}
        self.amount = self.finished = 0
        self.is_stopped = False
        # The drawn shards, starting at the first that has not finished. `_unmet` is how much of
        # the quota is left after the shards before those.
        self._unsettled, self._unmet = deque[Shard](), quota.target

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

    def start(self, shard: Shard) -> None:
        self.results[shard] = None
        self._unsettled.append(shard)

    def finish(self, shard: Shard, result: Record | Rp2Error) -> None:
        """Raises a shard's error once the shards before it have finished and left the quota unmet.

        A shard that was only read ahead must not fail the build.
        """
        self.results[shard], self.finished = result, self.finished + 1
        if not isinstance(result, Rp2Error):
            self.amount += self._amount_in(result)
        elif self.quota.target == math.inf:
            raise result
        else:
            self.is_stopped = True
        while self._unsettled and self._unmet > 0 and (first := self.results[self._unsettled[0]]):
            if isinstance(first, Rp2Error):
                raise first
            self._unmet -= self._amount_in(first)
            self._unsettled.popleft()

    def _amount_in(self, record: Record) -> int:
        return self.quota.amount_in(_sizes_in(record))


def _cut(drawn: Drawn, folder: Folder, quota: Quota, wanted: int) -> Drawn:
    """The shard with just enough rows of the quota's split to reach `wanted`.

    A document's copies are taken together, so only the last document can lack some.
    """
    draws, copies, parts = [], [], []
    for batch in batches_in(folder, rows_path(drawn.shard)):
        is_ours = in_split(batch, quota.split)
        rows = as_numpy(batch.column(ROW), np.int64)[is_ours]
        draws.append(row_draws(quota.options.seed, drawn.shard, rows))
        copies.append(copies_of(batch)[is_ours])
        parts.append([sizes[is_ours] for sizes in sizes_of(batch)])
    numbers, counts = np.concatenate(draws), np.concatenate(copies)
    sizes = RowSizes(*map(np.concatenate, zip(*parts, strict=True)))
    order = np.argsort(numbers)
    amounts = getattr(sizes, quota.unit)
    reached = np.cumsum((amounts * counts)[order])
    last = order[place := reached.searchsorted(wanted)]
    last_copies = int(counts[last] - (reached[place] - wanted) // amounts[last])
    used = _cut_at(counts, numbers, highest := int(numbers[last]), last_copies)
    splits = drawn.sizes | {quota.split: sizes.total(used)}
    distinct = drawn.distinct | {quota.split: sizes.total(used > 0)}
    return Drawn(drawn.shard, drawn.record, splits, distinct, highest, last_copies)


def _cut_at(counts: Ints, draws: NDArray[Any], highest_draw: int, last_copies: int) -> Ints:
    highest = np.uint64(highest_draw)
    return np.where(draws == highest, last_copies, counts * (draws < highest))


def row_draws(seed: int, shard: Shard, rows: NDArray[Any]) -> NDArray[Any]:
    """A seeded number for each row. A budget takes the rows with the lowest first."""
    draws: NDArray[Any] = draw(key_of(seed, "rows", shard.tag), rows.astype(np.uint64))
    return draws


# By split: the size with every copy, and that with each document once.
_BothSizes = dict[str, tuple[Size, Size]]


@dataclass(frozen=True)
class SplitSizes(Notes[_BothSizes]):
    """Counts what a staged shard gives to each split, and keeps that in its file's entry."""

    has_copies: bool

    def paths(self, shard: Shard) -> list[str]:
        return [rows_path(shard)]

    def of_batch(self, rows: Rows, batch: pa.RecordBatch, tally: Tally) -> _BothSizes:
        sizes, counts = sizes_of(batch), copies_of(batch)
        splits = {split: in_split(batch, split) for split in (TRAIN, VALIDATION)}
        return {name: (sizes.total(counts * one), sizes.total(one)) for name, one in splits.items()}

    def save(self, folder: Folder, shard: Shard, notes: list[_BothSizes]) -> list[FileEntry]:
        splits, once = (
            {split: sum((one[split][n] for one in notes), Size()) for split in (TRAIN, VALIDATION)}
            for n in range(2)
        )
        distinct = once if self.has_copies else None
        return [entry_of(folder, rows_path(shard), splits=splits, distinct=distinct)]


def _sizes_in(record: Record) -> dict[str, Size]:
    splits = record.files and record.files[0].splits
    return dict(splits or {TRAIN: Size(), VALIDATION: Size()})


def _distinct_in(record: Record) -> dict[str, Size]:
    return dict((record.files and record.files[0].distinct) or _sizes_in(record))


class RowSizes(NamedTuple):
    """The fields of a Size, for each of some rows."""

    rows: Ints
    tokens: Ints
    bytes: Ints

    def total(self, counts: Ints | Mask) -> Size:
        """Their sum, with each row counted that often."""
        return Size(*(int((sizes * counts).sum()) for sizes in self))


def sizes_of(batch: pa.RecordBatch) -> RowSizes:
    """A size depends on the row alone, and not on its batch."""
    # What is listed in `ids/`, and the count of copies, must not move the cuts between files.
    batch = batch.drop_columns(list({LISTED_URL, LISTED_DIGEST, COPIES} & set(batch.schema.names)))
    ones = np.ones(len(batch), np.int64)
    tokens, in_memory = 0 * ones, 8 * batch.num_columns * ones
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_string(column.type):
            in_memory += np.diff(arrays.bytes_of(column)[1])
        elif pa.types.is_list(column.type):
            lengths = np.diff(arrays.as_numpy(column.offsets, np.int32)).astype(np.int64)
            item = column.type.value_type
            in_memory += lengths * (item.bit_width // 8 if pa.types.is_primitive(item) else 8)
            if name == INPUT_IDS:
                tokens = lengths
    return RowSizes(ones, tokens, in_memory)


def in_split(batch: pa.RecordBatch, split: str) -> Mask:
    held_out = arrays.as_mask(batch.column(IS_HELD_OUT))
    return held_out if split == VALIDATION else ~held_out
