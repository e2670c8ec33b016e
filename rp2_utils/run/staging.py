"""The first of two passes: each shard's rows go to a work folder, with a record beside them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Generic, TypeVar

import pyarrow as pa
from msgspec import structs

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import Rp2Error, StorageError, storage_errors
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.request.request import Request
from rp2_utils.run.destination import check_seen
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.progress import Progress
from rp2_utils.run.records import FileEntry, Record
from rp2_utils.run.reuse import ShardBases, StoredFiles, can_reuse
from rp2_utils.storage.folder import Folder

Note = TypeVar("Note")


def rows_path(shard: Shard) -> str:
    return f"rows/{shard.tag}.arrow"


def _record_path(shard: Shard) -> str:
    return f"rows/{shard.tag}.json"


def batch_writer(file: IO[bytes], schema: pa.Schema, compression: str | None = "zstd") -> Any:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    return pa.ipc.new_stream(file, schema, options=options)


def batches_in(folder: Folder, path: str) -> Iterator[pa.RecordBatch]:
    with storage_errors(folder.root / path), pa.OSFile(str(folder.root / path)) as file:
        yield from pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))


class Notes(ABC, Generic[Note]):
    """What a job works out from the rows while they are staged, for its second pass."""

    @abstractmethod
    def paths(self, shard: Shard) -> list[str]:
        """The files that a staged shard must have."""

    @abstractmethod
    def of_batch(self, rows: Rows, batch: pa.RecordBatch, tally: Tally) -> Note: ...

    @abstractmethod
    def save(self, folder: Folder, shard: Shard, notes: list[Note]) -> list[FileEntry]:
        """Write any files beside the rows. Returns the entries of all `paths`, in their order."""


@dataclass(frozen=True)
class Stager:
    reader: Reader
    folder: Folder
    schema: pa.Schema
    notes: Notes[Any]
    compression: str | None = "zstd"

    def record_of(self, shard: Shard) -> Record:
        record = Record.load(self.folder, _record_path(shard))
        if record.files is None and record.tally:  # the first release did not list the files
            paths = filter(self.folder.holds, self.notes.paths(shard))
            return structs.replace(record, files=[FileEntry.of(self.folder, one) for one in paths])
        return record

    def __call__(self, shard: Shard) -> Outcome[list[FileEntry]] | Rp2Error:
        """An error is returned, since a build may turn out not to need the shard."""
        try:
            with self.folder.scratch() as file:
                outcome = self.reader.read_rows(shard, partial(self._write, file))
                if outcome.value is None:
                    return Outcome(None, outcome.tally, outcome.error)
                self.folder.delete(_record_path(shard))
                self.folder.put(rows_path(shard), file)
        except StorageError:
            raise
        except Rp2Error as error:
            return error
        files = self.notes.save(self.folder, shard, outcome.value)
        return Outcome(files, outcome.tally, None, outcome.inputs)

    def _write(self, file: IO[bytes], blocks: Iterator[Rows], tally: Tally) -> list[Any]:
        file.truncate(file.seek(0))
        notes = []
        with batch_writer(file, self.schema, self.compression) as writer:
            for rows in blocks:
                writer.write_batch(batch := rows.to_batch(self.schema))
                notes.append(self.notes.of_batch(rows, batch, tally))
        return notes


class Staging:
    """Stages the shards that are not staged yet. One that was skipped is tried again."""

    def __init__(self, request: Request, stager: Stager) -> None:
        self._stager, self._bases = stager, ShardBases(request)
        self._may_reuse = not request.unidentified_steps

    def run(
        self,
        loop: JobLoop,
        shards: Iterable[Shard],
        finished: Callable[[Shard, Record | Rp2Error], None],
        progress: Progress | None = None,
    ) -> None:
        """`finished` is called for every shard, whether it was staged now or earlier."""
        stager, folder = self._stager, self._stager.folder
        stored = StoredFiles(folder)

        def is_done(shard: Shard) -> bool:
            record = stager.record_of(shard)
            has_all = {entry.path for entry in record.files or ()} >= set(stager.notes.paths(shard))
            is_usable = self._may_reuse and has_all
            if is_usable := is_usable and can_reuse(record, self._bases.of(shard), stored):
                finished(shard, record)
            return is_usable

        def save(shard: Shard, outcome: Outcome[list[FileEntry]] | Rp2Error) -> None:
            if isinstance(outcome, Rp2Error):
                return finished(shard, outcome)
            check_seen(outcome.value or (), folder)
            record = self._bases.record(self._bases.of(shard), outcome)
            record.save(folder, _record_path(shard))
            return finished(shard, record)

        loop.run(stager, shards, save, progress, is_done, stager.reader)
