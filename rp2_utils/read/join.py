"""Joining signals to documents by id. The signals file can have gaps, and be in any order."""

from collections.abc import Iterator

import msgspec
import numpy as np

from rp2_utils.corpus.shard import SIGNALS
from rp2_utils.read.arrays import Ints
from rp2_utils.read.ids import check_within
from rp2_utils.read.scores import Scores
from rp2_utils.read.signals import Cells, SignalLines, cells_of
from rp2_utils.transfer.scratch import scratch_errors, temporary_file

_SORTED_BLOCK = 64


class OutOfOrder(Exception):
    """The lines are not in row order, so the shard must be read again with `sort`."""


class SignalJoin:
    """Hands out the signals of rising rows, holding about one block of lines at a time."""

    def __init__(self, lines: SignalLines, sort: bool) -> None:
        self.lines = lines
        self._blocks = _sorted(lines) if sort else iter(lines)
        self._rows: Ints = np.empty(0, np.int64)
        self._cells: Cells = np.empty((0, len(lines.fields)), object)
        self._reached = -1

    def _advance(self) -> tuple[Ints, Cells] | None:
        if block := next(self._blocks, None):
            rows = block[0]
            if rows[0] <= self._reached or (rows[1:] <= rows[:-1]).any():
                raise OutOfOrder
            self._reached = int(rows[-1])
        return block

    def take(self, rows: Ints, stop: int) -> Scores:
        """The signals of these rows. All rows before `stop` are then forgotten."""
        blocks = [(self._rows, self._cells)]
        while self._reached < stop - 1 and (block := self._advance()):
            blocks.append(block)
        held, cells = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        places, end = held.searchsorted(rows), held.searchsorted(stop)
        self._rows, self._cells = held[end:], cells[end:]
        scores = Scores.absent(len(rows), self.lines.fields, self.lines.path)
        scores.present[:] = np.append(held, -1)[places] == rows
        scores.cells[scores.present] = cells[places[scores.present]]
        return scores

    def check_end(self, document_lines: int) -> None:
        while self._advance():
            pass
        check_within(self.lines.last_row, document_lines, self.lines.shard, SIGNALS)


def _sorted(lines: SignalLines) -> Iterator[tuple[Ints, Cells]]:
    """The same blocks in row order, by way of a temporary file."""
    with temporary_file() as spill, scratch_errors():
        places = []
        for rows, cells in lines:
            for row, values in zip(rows.tolist(), cells.tolist(), strict=True):
                record = msgspec.msgpack.encode(list(map(bytes, values)))
                places.append((row, spill.tell(), spill.write(record)))
        places.sort()
        for start in range(0, len(places), _SORTED_BLOCK):
            block, records = places[start : start + _SORTED_BLOCK], []
            for _, offset, length in block:
                spill.seek(offset)
                records.append(msgspec.msgpack.decode(spill.read(length)))
            columns = list(zip(*records, strict=True))
            yield np.array([place[0] for place in block]), cells_of(columns, len(block))
