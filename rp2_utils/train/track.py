"""One worker's way through one set of shards: the whole selection, or one weighted language."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.read.arrays import numbers
from rp2_utils.read.spool import PAGE_ROWS, Spool
from rp2_utils.train.lanes import Piece, Work
from rp2_utils.train.order import key_of, permuted, row_order
from rp2_utils.train.prefetch import Prefetch

Row = dict[str, Any]
_LEAST_EMPTY_STREAK = 64


@dataclass(frozen=True)
class Course:
    """What all workers agree on. `seed` is None for no shuffling; `window` shards are mixed."""

    name: str
    selection: Selection
    seed: int | None
    epochs: int | None
    window: int

    def shard_at(self, position: int) -> Shard:
        epoch, index = divmod(position, len(self.selection))
        if self.seed is not None:
            index = permuted(index, len(self.selection), key_of(self.seed, self.name, epoch))
        return self.selection[index]

    def row_key(self, position: int) -> int | None:
        return None if self.seed is None else key_of(self.seed, self.name, "rows", position)


class Track:
    """Changes `work` in place, so that it is a right checkpoint after every row."""

    def __init__(self, course: Course, work: Work, prefetch: Prefetch) -> None:
        self._course, self._work, self._prefetch = course, work, prefetch
        self._rows: dict[int, Iterator[Row]] = {}
        self._settled, self._empty_streak = False, 0

    def next_row(self, luck: int) -> Row | None:
        """A row from the open shard that `luck` picks, or None at the end."""
        pieces = self._work.open
        while True:
            if not self._settled:
                self._settle()
            if not pieces:
                return None
            piece = pieces[place := luck % len(pieces)]
            try:
                if id(piece) not in self._rows:
                    self._rows[id(piece)] = self._read(piece, self._prefetch.get(piece.position))
                row = next(self._rows[id(piece)], None)
            except BaseException:
                # So that a caller who goes on after the error loses no row.
                self._rows.pop(id(piece), None)
                self._settled = False
                raise
            piece.first += piece.stride
            if piece.first >= (piece.rows or 0):
                del self._rows[id(pieces.pop(place))]
                self._settled = False
            if row is not None:
                self._empty_streak = 0
                return row
            self._count_empty()

    def _settle(self) -> None:
        """Fill the window from one epoch, and start fetching it and the shard after it."""
        work, course = self._work, self._course
        size = len(course.selection)
        while True:
            position = work.upcoming().next.position
            more = course.epochs is None or position // size < course.epochs
            same_epoch = not work.open or work.open[0].position // size == position // size
            if not (more and same_epoch and len(work.open) < course.window):
                break
            work.take_upcoming()
        positions = [piece.position for piece in work.open] + [position] * more
        self._prefetch.hold({position: course.shard_at(position) for position in positions})
        self._settled = True

    def _read(self, piece: Piece, spool: Spool) -> Iterator[Row]:
        if piece.rows not in (None, spool.rows) and not spool.skipped:
            raise UsageError(
                f"shard {self._course.shard_at(piece.position).tag} has {spool.rows} rows, but had "
                f"{piece.rows} at the checkpoint. Use the same source and index of missing files."
            )
        piece.rows = spool.rows
        order = row_order(spool.rows, self._course.row_key(piece.position))
        order = order[piece.first :: piece.stride]
        for rows in np.split(order, np.flatnonzero(np.diff(order // PAGE_ROWS)) + 1):
            if len(rows):
                page = spool.page(int(rows[0]) // PAGE_ROWS)
                yield from page.take(numbers(rows % PAGE_ROWS)).to_pylist()

    def _count_empty(self) -> None:
        self._empty_streak += 1
        course = self._course
        patience = max(_LEAST_EMPTY_STREAK, 2 * len(course.selection))
        if course.epochs is None and self._empty_streak > patience:
            raise UsageError(
                f"a worker found no row in {patience} shards in a row of {course.name}, and "
                "would never end. Loosen the filter, select more shards or use fewer workers."
            )
