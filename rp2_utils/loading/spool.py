"""A temporary file that holds a shard's rows until they are validated, and a journal of reads."""

import json
import logging
import os
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import pyarrow as pa

from rp2_utils.corpus.columns import NEVER_NULL
from rp2_utils.corpus.shard import Shard
from rp2_utils.read.reader import Batches, Reader, ShardReader
from rp2_utils.read.rows import Outcome, Tally
from rp2_utils.reports import Failure, ReadReport
from rp2_utils.steps.exclude import ListSize
from rp2_utils.storage.retry import Watcher
from rp2_utils.storage.source import scratch_errors, temporary_file
from rp2_utils.stored.records import Counts

# Changing this changes the training stream's shuffled order, and so breaks its checkpoints.
PAGE_ROWS = 256


class Journal:
    """A file to which any process on this machine adds a line for each shard that it has read."""

    def __init__(self, path: str, lists: ListSize) -> None:
        self.path, self._lists = path, lists

    @classmethod
    def temporary(cls, reader: Reader) -> Self:
        """A journal whose file is deleted with this object, even if copies of it remain."""
        with scratch_errors():
            descriptor, path = tempfile.mkstemp(prefix="rp2-journal-")
        os.close(descriptor)
        weakref.finalize(
            journal := cls(path, ListSize.of(reader.steps)), _remove, path, os.getpid()
        )
        return journal

    def __deepcopy__(self, _: object) -> Self:
        return self

    def record(self, shard: Shard, outcome: Outcome[Any]) -> None:
        error = outcome.error and [outcome.error.path, str(outcome.error)]
        line = json.dumps([shard.tag, msgspec.to_builtins(outcome.tally.to_counts()), error]) + "\n"
        # The file is absent in a copy that outlives the original, or runs on another machine.
        with scratch_errors(), suppress(FileNotFoundError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, line.encode())
            finally:
                os.close(descriptor)

    def report(self) -> ReadReport:
        """A shard that was read several times counts once, as it last was."""
        with scratch_errors():
            lines = Path(self.path).read_text().split("\n")[:-1]
        latest = {tag: (counts, error) for tag, counts, error in map(json.loads, lines)}
        total = Tally()
        for counts, _ in latest.values():
            total.add(Tally.of(msgspec.convert(counts, Counts, str_keys=True)))
        failed = sorted(Failure(*error) for _, error in latest.values() if error)
        return ReadReport(shards=len(latest), failed=failed, **self._lists.report_of(total))


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)


class Spool:
    """Reads a shard into a temporary file, as pages of PAGE_ROWS rows to be read in any order.

    A skipped shard has no pages.
    """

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
        """Write the batches, and return the offset and length of each part of each page."""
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


def warn_of_nulls(reader: Reader) -> None:
    """Warn of a stream's columns that a DataLoader cannot collate.

    Without this, a training run would fail at the first null, perhaps hours in.
    """
    nullable = [name for name in reader.columns if name not in (*NEVER_NULL, *reader.added)]
    if nullable and "torch" in sys.modules:
        logging.getLogger("rp2_utils").warning(
            "%d column(s), such as %s, can be null or a list, which a DataLoader's default "
            "collation refuses. Give it a collate_fn, such as collate_fn=list, or fewer columns.",
            *(len(nullable), nullable[-1]),
        )
