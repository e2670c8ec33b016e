"""Resumable work in a work folder, for jobs that need more than one pass.

`Staging` reads shards, and saves each one's rows there. `Stages` runs the tasks that follow, such
as the rounds of a shuffle. Both keep a record of each finished task, and skip it on a rerun.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import IO, Any, Generic, TypeVar

import msgspec
import pyarrow as pa

from rp2_utils.corpus.estimates import Counts, counts_of
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.destination import check_seen
from rp2_utils.dest.records import load_record, save_in_place
from rp2_utils.dest.reuse import Basis, ShardBases, StoredFiles, can_reuse
from rp2_utils.digests import digest_of
from rp2_utils.errors import Rp2Error, StorageError, storage_errors
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.run.loop import JobLoop, Progress
from rp2_utils.steps.continuing import has_unidentified_steps
from rp2_utils.storage.fetch import put_struct
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Store
from rp2_utils.stored.records import FileEntry, Record
from rp2_utils.timing import OTHER, WRITING, Part

_RECORDS_SAMPLED = 32

Note = TypeVar("Note")

Item = TypeVar("Item")
# A task gets an item, and a stem with which to start its files' paths. It returns their entries.
Task = Callable[[Item, str], list[FileEntry]]


class Notes(ABC, Generic[Note]):
    """What a job works out from the rows while they are staged, for its second pass."""

    @property
    def needs(self) -> Sequence[str]:
        """The columns that `of_source` reads."""
        return ()

    @abstractmethod
    def paths(self, shard: Shard) -> list[str]:
        """The files that a staged shard must have."""

    def of_source(self, rows: Rows) -> list[Note]:
        """Any notes on rows as the source has them, before a step drops or changes some."""
        return []

    @abstractmethod
    def of_batch(self, rows: Rows, batch: pa.RecordBatch, tally: Tally) -> Note: ...

    @abstractmethod
    def save(self, folder: Folder, shard: Shard, notes: list[Note]) -> list[FileEntry]:
        """Write any files beside the rows. Returns their entries, after that of the rows."""


@dataclass(frozen=True)
class Stager:
    """The task that a worker runs to stage a shard: it saves the rows, and the job's notes."""

    reader: Reader
    folder: Folder
    schema: pa.Schema
    notes: Notes[Any]
    compression: str | None = "zstd"

    @cached_property
    def reading(self) -> Reader:
        """The reader with the columns that the notes need, which decide no staged row."""
        return self.reader.with_steps([], (*self.reader.columns, *self.notes.needs))

    def record_of(self, shard: Shard) -> Record:
        return load_record(self.folder, _record_path(shard))

    def __call__(self, shard: Shard) -> Outcome[list[FileEntry]] | Rp2Error:
        """Stage a shard. An error is returned, since a build may not need the shard."""
        try:
            with self.folder.scratch() as file:
                notes: list[Any] = []
                outcome = self.reading.read_rows(
                    shard,
                    partial(self._write, file, notes),
                    before_steps=lambda rows: notes.extend(self.notes.of_source(rows)),
                )
                self.folder.delete(_record_path(shard))
                if outcome.value is None:
                    return Outcome(None, outcome.tally, outcome.error)
                self.folder.put(rows_path(shard), file)
        except StorageError:
            raise
        except Rp2Error as error:
            return error
        files = self.notes.save(self.folder, shard, outcome.value)
        return Outcome(files, outcome.tally, None, outcome.inputs)

    def _write(
        self, file: IO[bytes], notes: list[Any], blocks: Iterator[Rows], tally: Tally
    ) -> list[Any]:
        file.truncate(file.seek(0))
        notes.clear()
        with batch_writer(file, self.schema, self.compression) as writer:
            for rows in blocks:
                writer.write_batch(batch := rows.to_batch(self.schema))
                notes.append(self.notes.of_batch(rows, batch, tally))
        return notes


class Staging:
    """Stages the shards that are not staged yet. A shard that was skipped is tried again."""

    def __init__(self, stager: Stager) -> None:
        self._stager, self._bases = stager, ShardBases(stager.reader)
        self._may_reuse = not has_unidentified_steps(stager.reader)

    def usable_record(self, shard: Shard) -> Record | None:
        """The record of an earlier run, if the shard need not be staged again."""
        record, stored = self._stager.record_of(shard), StoredFiles(self._stager.folder)
        paths = {entry.path for entry in record.files or ()}
        may_reuse = self._may_reuse and paths >= set(self._stager.notes.paths(shard))
        return record if may_reuse and can_reuse(record, self._bases.of(shard), stored) else None

    def counts_done(self, selection: Selection) -> Counts:
        """About how many of these shards need no staging. Only a few records are checked."""
        staged = shards_with_record(self._stager.folder, selection)
        usable = [bool(self.usable_record(shard)) for shard in staged.sample(_RECORDS_SAMPLED)]
        counts = counts_of(staged).items()
        return Counts({kind: count * sum(usable) // len(usable) for kind, count in counts})

    def run(
        self,
        loop: JobLoop,
        shards: Iterable[Shard],
        finished: Callable[[Shard, Record | Rp2Error], None],
        progress: Progress | None = None,
    ) -> None:
        """Stage the shards, and call `finished` for each, even if an earlier run staged it."""
        stager, folder = self._stager, self._stager.folder

        def is_done(shard: Shard) -> bool:
            if record := self.usable_record(shard):
                finished(shard, record)
                return True
            return False

        def save(shard: Shard, outcome: Outcome[list[FileEntry]] | Rp2Error) -> None:
            if isinstance(outcome, Rp2Error):
                return finished(shard, outcome)
            check_seen(outcome.value or (), folder)
            record = self._bases.record(self._bases.of(shard), outcome)
            # This one thread saves the records of all workers, so it must not wait for the disk.
            save_in_place(folder, _record_path(shard), record)
            return finished(shard, record)

        loop.run(stager, shards, save, progress, is_done, stager.reading, WRITING)


@dataclass(frozen=True)
class Stages:
    """Runs stages one after another. A stage is one task, run on many items.

    An item is done again if its files have changed, or if those of any earlier stage have.
    """

    folder: Folder
    name: str
    loop: JobLoop
    # A digest of the first stage's inputs, and then one of each stage's files. All copies made by
    # `within` share the list.
    history: list[str] = field(default_factory=list)
    # What their time is charged to, unless a stage writes the job's result.
    part: Part = OTHER

    def within(self, name: str) -> "Stages":
        """The same stages, with their files in a subfolder."""
        return replace(self, name=f"{self.name}/{name}")

    def branch(self) -> "Stages":
        """A copy with its own history, for stages whose files no later stage depends on."""
        return replace(self, history=list(self.history))

    def run(
        self, name: str, task: Task[Item], items: Iterable[Item], store: Store | None = None
    ) -> list[FileEntry]:
        """Run one stage, and return the files of all its items, in the items' order.

        The task writes them to `store`, or by default to the work folder.
        """
        place, basis = f"{self.name}/{name}", Basis(after=digest_of(self.history))
        files: dict[int, list[FileEntry]] = {}
        stored = StoredFiles(store or self.folder)

        def is_done(numbered: tuple[int, Item]) -> bool:
            record = load_record(self.folder, f"{place}/{numbered[0]}.json")
            if is_usable := can_reuse(record, basis, stored):
                files[numbered[0]] = record.files or []
            elif record.files is not None:  # its files are about to be replaced
                self.folder.delete(f"{place}/{numbered[0]}.json")
            return is_usable

        def save(numbered: tuple[int, Item], made: list[FileEntry]) -> None:
            if isinstance(where := store or self.folder, Folder):
                check_seen(made, where)
            put_struct(self.folder, f"{place}/{numbered[0]}.json", Record(made, after=basis.after))
            files[numbered[0]] = made

        total = len(items) if isinstance(items, Sized) else None
        with self.loop.progress(name, total, "part") as progress:
            progress.leaves_a_line = False
            self.loop.run(
                partial(_run, task, place),
                enumerate(items),
                save,
                progress,
                is_done,
                part=WRITING if store else self.part,
                name_of=lambda numbered: f"part {numbered[0]}",
            )
        entries = [entry for number in sorted(files) for entry in files[number]]
        self.history.append(digest_of_files(entries))
        return entries


def _run(task: Task[Any], place: str, numbered: tuple[int, Any]) -> list[FileEntry]:
    return task(numbered[1], f"{place}/{numbered[0]}")


def rows_path(shard: Shard) -> str:
    return f"rows/{shard.tag}.arrow"


def has_staged(folder: Folder, snapshot: str) -> bool:
    return (folder.root / "rows" / snapshot).is_dir()


def shards_with_record(folder: Folder, selection: Selection) -> Selection:
    stems = (path.removesuffix(".json") for path in folder.walk("rows") if path.endswith(".json"))
    return Selection.of(one for one in map(Shard.named, stems) if one and one in selection)


def _record_path(shard: Shard) -> str:
    return f"rows/{shard.tag}.json"


def batch_writer(file: IO[bytes], schema: pa.Schema, compression: str | None = "zstd") -> Any:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    return pa.ipc.new_stream(file, schema, options=options)


def batches_in(folder: Folder, path: str) -> Iterator[pa.RecordBatch]:
    with storage_errors(folder.root / path), pa.OSFile(str(folder.root / path)) as file:
        yield from pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def digest_of_files(files: object) -> str:
    """A digest of a JSON value that may have file entries in it."""
    return digest_of(msgspec.to_builtins(files))
