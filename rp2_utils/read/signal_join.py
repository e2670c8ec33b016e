"""Joining signals to documents by id. The signals file can have gaps, and be in any order."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import IO

import msgspec
import numpy as np

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints
from rp2_utils.read.component import ComponentFile, OutOfOrder
from rp2_utils.read.ids import check_within
from rp2_utils.read.rows import Rows
from rp2_utils.read.scores import Scores
from rp2_utils.read.signals import DOMAIN, WHOLE, Cells, SignalLines, cells_of
from rp2_utils.read.tally import Tally
from rp2_utils.storage.source import scratch_errors, temporary_file

_SORTED_BLOCK = 64


def signal_fields(columns: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in (WHOLE, *ALL_SIGNALS) if name in columns)


class SignalsFile(ComponentFile):
    """Hands out the signals of rising rows, holding about one block of lines at a time."""

    def open(self) -> None:
        self._fields = signal_fields(self.columns)
        self._lines = self.file and SignalLines(self.file, self.shard, self._fields)
        self._blocks: Iterator[tuple[Ints, Cells]] = iter(())
        if self._lines:
            self._blocks = _sorted(self._lines) if self.sort else iter(self._lines)
        self._rows: Ints = np.empty(0, np.int64)
        self._cells: Cells = np.empty((0, len(self._fields)), object)
        self._reached = -1
        self._unreadable: set[str] = set()

    def _advance(self) -> tuple[Ints, Cells] | None:
        if block := next(self._blocks, None):
            rows = block[0]
            if rows[0] <= self._reached or (rows[1:] <= rows[:-1]).any():
                raise OutOfOrder
            self._reached = int(rows[-1])
        return block

    def join(self, rows: Rows, stop: int, tally: Tally) -> Rows:
        blocks = [(self._rows, self._cells)]
        while self._reached < stop - 1 and (block := self._advance()):
            blocks.append(block)
        held, cells = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
        places, end = held.searchsorted(rows.numbers), held.searchsorted(stop)
        self._rows, self._cells = held[end:], cells[end:]
        present, path = np.append(held, -1)[places] == rows.numbers, self.shard.path(SIGNALS)
        if present.all():
            scores = Scores(cells[places], present, self._fields, path)
        else:
            scores = replace(Scores.absent(len(rows), self._fields, path), present=present)
            scores.cells[present] = cells[places[present]]
        if self.shard.has(SIGNALS) and not self.is_computed:
            tally.gaps["rows_without_signals"] += len(rows) - int(scores.present.sum())
        return replace(rows, scores=replace(scores, unreadable=self._unreadable))

    def finish(self, document_lines: int | None, tally: Tally) -> None:
        if not self._lines:
            return
        while self._advance():
            pass
        check_within(self._lines.last_row, document_lines, self.shard, SIGNALS)
        tally.gaps["bad_signal_lines"] += self._lines.bad_lines
        tally.gaps["unreadable_signals"] += len(self._unreadable)

    def check_alone(self) -> int:
        assert self.file
        return max(int(rows.max()) for rows, _ in SignalLines(self.file, self.shard, ()))


def rows_from_signals(
    file: IO[bytes], shard: Shard, columns: Collection[str], tally: Tally
) -> Iterator[Rows]:
    """The rows that have signals, without their documents, in the file's order."""
    fields = signal_fields(columns) + ((DOMAIN,) if DOMAIN in columns else ())
    lines, unreadable = SignalLines(file, shard, fields), set[str]()
    for numbers, cells in lines:
        scores = Scores(cells, np.ones(len(numbers), bool), fields, lines.path, unreadable)
        rows = Rows(shard, numbers, None, scores)
        if DOMAIN in fields:
            found = msgspec.json.decode(b"[%b]" % b",".join(scores.raw(DOMAIN)))
            domains = [one if isinstance(one, str) else None for one in found]
            rows = rows.with_column(DOMAIN, arrays.strings(domains))
        yield rows
    tally.gaps["bad_signal_lines"] += lines.bad_lines
    tally.gaps["unreadable_signals"] += len(unreadable)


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
