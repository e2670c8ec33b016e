"""Saving and loading the record of one piece of finished work, and the totals of a job."""

from dataclasses import dataclass, field
from typing import Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import (
    CorruptFileError,
    FileError,
    MissingFileError,
    TransferError,
    storage_errors,
)
from rp2_utils.read.rows import Outcome, Tally
from rp2_utils.reports import Failure, warn_of_failures
from rp2_utils.steps.exclude import ListSize
from rp2_utils.storage.fetch import fetch_struct
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Bucket, Store
from rp2_utils.stored.codec import Damaged, TooNew, encode
from rp2_utils.stored.records import FileEntry, Record


def entry_of(store: Store, path: str, **details: Any) -> FileEntry:
    """The entry of a file that has just been written."""
    size, stamp = size_and_stamp(store, path) or (0, None)
    return FileEntry(path, size, stamp=stamp, **details)


def outcome_of(record: Record) -> Outcome[None]:
    if record.error:
        cause = record.error.error.removeprefix(f"{record.error.path}: ")
        return Outcome(None, Tally(), FileError.about(record.error.path, cause))
    assert record.tally
    return Outcome(None, Tally.of(record.tally), None, record.inputs or {})


def skip_of(error: FileError) -> Record:
    """The record of a shard that could not be had."""
    kinds = {
        MissingFileError: "absent",
        CorruptFileError: "damaged",
        TransferError: "not delivered",
    }
    kind = next((word for one, word in kinds.items() if isinstance(error, one)), None)
    return Record(error=Failure.of(error), skipped_as=kind)


def load_record(store: Store, path: str) -> Record:
    """An absent, damaged or too new record is empty, so that its work is done again."""
    try:
        return fetch_struct(Record, store, path)
    except (MissingFileError, Damaged, TooNew):
        return Record()


def save_in_place(folder: Folder, path: str, record: Record) -> None:
    """Save a record with no temporary file, and without waiting for the disk.

    A crash can leave it cut or absent, so this is for work that may then be redone. Delete any
    earlier record first, since that may be a link.
    """
    with storage_errors(target := folder.root / path):
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(encode(record))


@dataclass
class Totals:
    """The sum of the outcomes of a job's shards."""

    tally: Tally = field(default_factory=Tally)
    failed: list[Failure] = field(default_factory=list)
    shards: int = 0

    def add(self, shard: Shard, outcome: Outcome[Any], is_new: bool = True) -> None:
        """Count a shard. Its warnings are given only if it `is_new`, that is, read by this run."""
        if is_new:
            outcome.tally.warn(shard)
        self.shards += 1
        self.tally.add(outcome.tally)
        if outcome.error:
            self.failed.append(Failure.of(outcome.error))

    @property
    def note(self) -> str:
        """The totals so far, for the progress line."""
        skipped = f", {len(self.failed):,} shards skipped" if self.failed else ""
        return f"{self.tally.rows_kept:,} rows{skipped}"

    def finish(self, lists: ListSize | None = None) -> dict[str, Any]:
        """Warn of the skipped shards, and return the fields of a ReadReport."""
        self.tally.warn_of_tokens()
        warn_of_failures("Skipped a shard.", failed := sorted(self.failed))
        counts = (lists or ListSize()).report_of(self.tally)
        return {"shards": self.shards, "failed": failed, **counts}


def size_and_stamp(store: Store, path: str) -> tuple[int, int | str] | None:
    """A file's size, and its time in a folder or its ETag in a bucket. None if it is absent."""
    if isinstance(store, Bucket):
        return next(
            ((size, etag) for name, size, etag in store.objects(path) if name == path), None
        )
    found = store.stamp(path)
    return (found[0], found[1]) if found else None
