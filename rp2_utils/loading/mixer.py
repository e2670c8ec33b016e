"""One worker's pass over a training stream: reading shards ahead, and mixing their rows."""

import os
import weakref
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np

from rp2_utils.corpus.permutation import draw, key_of, permuted
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.loading.passes import Taken
from rp2_utils.loading.spool import PAGE_ROWS, Journal, Spool
from rp2_utils.read.arrays import Ints, numbers
from rp2_utils.read.reader import Reader
from rp2_utils.storage.read_ahead import in_thread
from rp2_utils.storage.retry import Watcher
from rp2_utils.stored.checkpoints import Checkpoint, Piece, Work

# Seconds that closing waits for threads to end. One stalled on a socket is left to end by itself.
_GRACE = 2.0

Row = dict[str, Any]
# An endless stream fails after this many empty shards in a row, or two epochs' worth if more.
_LEAST_EMPTY_STREAK = 64


@dataclass(frozen=True)
class ShardOrder:
    """The order of one set of shards, on which all workers agree.

    `seed` is None for no shuffling, and `epochs` for an endless stream. A worker mixes the rows of
    `window` shards at a time.
    """

    name: str
    selection: Selection
    seed: str | None
    epochs: int | None
    window: int

    def for_epoch(self, epoch: int) -> Self:
        """The order after `set_epoch(epoch)`.

        It has a seed of its own. Were it a later part of this order, passes that are longer than
        the data would overlap.
        """
        if self.seed is None or epoch == 0:
            return self
        return replace(self, seed=f"{self.seed}/epoch {epoch}")

    def is_past_end(self, position: int) -> bool:
        return self.epochs is not None and position // len(self.selection) >= self.epochs

    def is_finished(self, work: Work) -> bool:
        return not work.open and self.is_past_end(work.upcoming().next.position)

    def shard_at(self, position: int) -> Shard:
        epoch, index = divmod(position, len(self.selection))
        if self.seed is not None:
            index = permuted(index, len(self.selection), key_of(self.seed, self.name, epoch))
        return self.selection[index]

    def row_key(self, position: int) -> int | None:
        return None if self.seed is None else key_of(self.seed, self.name, "rows", position)


class RowIterator:
    """A worker's rows: for each, it picks a language by its share, and then an open shard.

    Every choice is a function of the checkpoint, so that a resumed stream makes the same ones.
    """

    def __init__(
        self,
        reader: Reader,
        journal: Journal,
        orders: list[ShardOrder],
        shares: list[float],
        at: Checkpoint,
        taken: Taken,
        at_end: Callable[[], None] | None,
    ) -> None:
        self._at_end = at_end
        orders = [order.for_epoch(at.epoch) for order in orders]
        self._at, self._taken, self._position = at, taken, taken.position
        self._key = key_of(orders[0].seed or at.seed, "mix", at.slot.index)
        self._limits = [int(share * 2**32) for share in accumulate(shares)][:-1]
        prefetches = [Prefetch(reader, journal) for _ in orders]
        self._mixers = [
            ShardMixer(order, at.work[order.name], prefetch)
            for order, prefetch in zip(orders, prefetches, strict=True)
        ]
        self._closers = [weakref.finalize(self, prefetch.close) for prefetch in prefetches]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        if not self._mixers:
            raise StopIteration
        for_language, for_shard = divmod(draw(self._key, self._at.yielded), 1 << 32)
        row = self._mixers[bisect_right(self._limits, for_language)].next_row(for_shard)
        if row is None:
            if self._at_end:
                self._at_end()
            raise StopIteration
        self._at.yielded += 1
        if self._taken.position == self._position:  # or else a later pass has the counter
            self._taken.rows += 1
        return row

    def close(self) -> None:
        self._mixers = []
        for closer in self._closers:
            closer()


class ShardMixer:
    """Mixes the rows of one order's open shards.

    It changes `work` in place, so that `work` is a valid checkpoint after every row.
    """

    def __init__(self, order: ShardOrder, work: Work, prefetch: "Prefetch") -> None:
        self._order, self._work, self._prefetch = order, work, prefetch
        self._rows: dict[int, Iterator[Row]] = {}
        self._window_is_full, self._empty_streak = False, 0

    def next_row(self, random_number: int) -> Row | None:
        """A row from the open shard that `random_number` picks, or None at the end."""
        pieces = self._work.open
        while True:
            if not self._window_is_full:
                self._fill_window()
            if not pieces:
                return None
            piece = pieces[place := random_number % len(pieces)]
            try:
                if id(piece) not in self._rows:
                    self._rows[id(piece)] = self._read(piece, self._prefetch.get(piece.position))
                row = next(self._rows[id(piece)], None)
            except BaseException:
                # Forget the failed read, so that a caller who goes on after the error loses no row.
                self._rows.pop(id(piece), None)
                self._window_is_full = False
                raise
            piece.first += piece.stride
            if piece.first >= (piece.rows or 0):
                del self._rows[id(pieces.pop(place))]
                self._window_is_full = False
            if row is not None:
                self._empty_streak = 0
                return row
            self._count_empty()

    def _fill_window(self) -> None:
        """Fill the window from one epoch, and start fetching it and the shard after it."""
        work, order = self._work, self._order
        size = len(order.selection)
        while True:
            position = work.upcoming().next.position
            more = not order.is_past_end(position)
            same_epoch = not work.open or work.open[0].position // size == position // size
            if not (more and same_epoch and len(work.open) < order.window):
                break
            work.take_upcoming()
        positions = [piece.position for piece in work.open]
        if more:
            positions.append(position)
        self._prefetch.hold({position: order.shard_at(position) for position in positions})
        self._window_is_full = True

    def _read(self, piece: Piece, spool: Spool) -> Iterator[Row]:
        if piece.rows not in (None, spool.rows) and not spool.skipped:
            raise UsageError(
                f"shard {self._order.shard_at(piece.position).tag} has {spool.rows} rows, but had "
                f"{piece.rows} at the checkpoint. Use the same source and index of missing files."
            )
        piece.rows = spool.rows
        ours = row_order(spool.rows, self._order.row_key(piece.position))[
            piece.first :: piece.stride
        ]
        for rows in np.split(ours, np.flatnonzero(np.diff(ours // PAGE_ROWS)) + 1):
            if len(rows):
                page = spool.page(int(rows[0]) // PAGE_ROWS)
                yield from page.take(numbers(rows % PAGE_ROWS)).to_pylist()

    def _count_empty(self) -> None:
        self._empty_streak += 1
        order = self._order
        patience = max(_LEAST_EMPTY_STREAK, 2 * len(order.selection))
        if order.epochs is None and self._empty_streak > patience:
            raise UsageError(
                f"a worker found no row in {patience} shards in a row of {order.name}, and "
                "would never end. Loosen the filter, select more shards or use fewer workers."
            )


def row_order(rows: int, key: int | None) -> Ints:
    """The order of a shard's rows, shuffled unless `key` is None.

    Pages are shuffled, and so are the rows within each, so that a page is read only once.
    """
    if key is None:
        return np.arange(rows)
    numbers = np.arange(rows, dtype=np.uint64)
    return np.lexsort((draw(key, numbers), draw(key_of(key), numbers // PAGE_ROWS)))


class Prefetch:
    """Reads shards into spools in background threads."""

    def __init__(self, reader: Reader, journal: Journal) -> None:
        self._reader, self._journal = reader, journal
        self._watcher, self._pid = Watcher(), os.getpid()
        self._wanted: Mapping[Hashable, Shard] = {}
        self._spools: dict[Hashable, Future[Spool]] = {}
        # The first shard is read alone, so that the first row does not wait for all the others.
        self._has_given_one = False

    def hold(self, wanted: Mapping[Hashable, Shard]) -> None:
        """Start reading these shards, and let go of all others."""
        self._wanted = wanted
        for key in self._spools.keys() - wanted.keys():
            self._spools.pop(key).add_done_callback(_close)
        for key in wanted if self._has_given_one else ():
            self._start(key)

    def get(self, key: Hashable) -> Spool:
        """Wait for a shard's spool. After an error, the next call fetches the shard again."""
        if (future := self._start(key)).exception():
            del self._spools[key]
        elif not self._has_given_one:
            self._has_given_one = True
            self.hold(self._wanted)
        return future.result()

    def _start(self, key: Hashable) -> Future[Spool]:
        if key not in self._spools:
            arguments = (self._reader, self._wanted[key], self._journal, self._watcher)
            self._spools[key] = in_thread(Spool, *arguments)
        return self._spools[key]

    def close(self) -> None:
        if os.getpid() == self._pid:  # a forked copy has no threads to wait for
            self._watcher.cancelled.set()
            futures = list(self._spools.values())
            self.hold({})
            wait(futures, _GRACE)


def _close(future: Future[Spool]) -> None:
    if not future.exception():
        future.result().close()
