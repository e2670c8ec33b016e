"""A shard's rows, parked in a nameless file until all its files are known to be right."""

from typing import Self

import pyarrow as pa

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.reader import Batches, ShardReader
from rp2_utils.request.journal import Journal
from rp2_utils.storage.retry import Watcher
from rp2_utils.storage.source import scratch_errors, temporary_file

# Checkpoints of the training stream count on this: changing it changes the shuffled order.
PAGE_ROWS = 256


class Spool:
    """Pages of PAGE_ROWS rows, in any order. A skipped shard has none."""

    def __init__(
        self, reader: ShardReader, shard: Shard, journal: Journal, watcher: Watcher | None = None
    ) -> None:
        self._schema = reader.schema
        self._file = temporary_file()
        try:
            outcome = reader.read(shard, self._write, watcher)
        except BaseException:
            self.close()
            raise
        outcome.tally.warn(shard)
        outcome.warn_if_skipped()
        journal.record(shard, outcome)
        self.skipped = outcome.error is not None
        self.rows = outcome.tally.rows_kept
        self._pages = outcome.value or []

    def _write(self, batches: Batches) -> list[list[tuple[int, int]]]:
        """Returns, for each page, where its parts lie in the file."""
        pages: list[list[tuple[int, int]]] = []
        room = 0
        with scratch_errors():
            self._file.truncate(self._file.seek(0))
            for batch in batches:
                start = 0
                while start < len(batch):
                    if not room:
                        pages.append([])
                        room = PAGE_ROWS
                    part = batch.slice(start, room)
                    pages[-1].append((self._file.tell(), self._file.write(part.serialize())))
                    start, room = start + len(part), room - len(part)
            self._file.flush()
        return pages

    @property
    def page_count(self) -> int:
        return len(self._pages)

    def page(self, number: int) -> pa.Table:
        parts = []
        with scratch_errors():
            for offset, length in self._pages[number]:
                self._file.seek(offset)
                parts.append(pa.ipc.read_record_batch(self._file.read(length), self._schema))
        return pa.Table.from_batches(parts)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
