"""Writing the splits of a build: shuffle each, and cut it into files."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from itertools import groupby
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.columns import LISTED_DIGEST, LISTED_URL
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.writers import Writer
from rp2_utils.digests import digest_of
from rp2_utils.errors import storage_errors
from rp2_utils.read.arrays import schema_of
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.memory import spare_bytes
from rp2_utils.steps.validation import TRAIN
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Store
from rp2_utils.stored.records import FileEntry, Size
from rp2_utils.stored.settings import Settings
from rp2_utils.timing import pass_named
from rp2_utils.token_builds.drawing import Drawn
from rp2_utils.token_builds.formats import BUILD_FORMATS, LLMC, MOST_LLMC_TOKENS
from rp2_utils.token_builds.from_options import ID_COLUMNS, BuildSetup
from rp2_utils.token_builds.shuffle import Shuffle
from rp2_utils.work.staging import Stages, digest_of_files

# Sorting and writing a bucket takes several times its size in memory. Buckets larger than the
# maximum are no faster.
_COPIES_IN_MEMORY, _MOST_BUCKET_BYTES = 6, 32 << 20
_BATCH_BYTES = 4 << 20
# The rough size of compressed text, as a share of its size in memory.
_COMPRESSED_SHARE = 0.4
# Chance decides which documents a file gets, so the average one stays well below llmc's limit.
_MEAN_LLMC_TOKENS = 0.9 * MOST_LLMC_TOKENS
_IDS = schema_of(ID_COLUMNS)

# A file's number, and the work files of each of its buckets.
_Contents = tuple[int, list[list[str]]]


def write_splits(
    setup: BuildSetup,
    drawn: Sequence[Drawn],
    work: Folder,
    loop: JobLoop,
    dest: Destination,
    before_writing: Callable[[list[str]], None] = lambda _: None,
    only: Collection[str] | None = None,
) -> list[FileEntry]:
    """Shuffle each split, write its files to `dest`, and return their entries.

    `before_writing` is called with the paths of all files, before the first is written. With
    `only`, just the numbered parts that have one of those paths are written.
    """
    inputs = [[one.record.files, one.highest_draw] for one in drawn]
    history = [digest_of_files([setup.settings, inputs])]
    stages = Stages(work, "build", loop, history, pass_named("shuffling"))
    # A file's bytes do not depend on how the shuffle was done, so the shuffle runs on a branch of
    # the history. Written files are then reused even if the shuffle is done again.
    shuffled = [_shuffled(setup, split, drawn, stages.branch(), dest) for split in setup.splits]
    tasks = list(filter(None, shuffled))
    before_writing([path for task, parts in tasks for n, _ in parts for path in task.paths(n)])
    files = []
    for task, parts in tasks:
        name = f"write-{task.shuffle.split}{setup.writer.work_suffix}"
        if only is not None:
            parts = [part for part in parts if any(path in only for path in task.paths(part[0]))]
            name += f"-{digest_of(sorted(only))}"
        files += stages.branch().run(name, task, parts, dest.store)
    return files


def write_copies(contents: Mapping[str, bytes], dest: Destination) -> list[FileEntry]:
    """Write small files, such as the tokenizer's. `contents` are by path."""
    entries = []
    for path, data in contents.items():
        with dest.store.scratch() as file, storage_errors(f"{dest.store.label}/{path}"):
            file.write(data)
            entries.append(dest.write(path, file))
    return entries


def scratch_for(store: Store, work: Folder) -> AbstractContextManager[IO[bytes]]:
    """A file to fill and put in `store`. A build's files may be too large for TMPDIR."""
    return (store if isinstance(store, Folder) else work).scratch()


def paths_of(writer: Writer, split: str, number: int) -> list[str]:
    """The files that hold one numbered part of a split."""
    stem = f"{split}/{number:05d}"
    ids = [f"ids/{stem}.parquet"] if writer.holds_tokens_alone else []
    return [*(stem + suffix for suffix in writer.suffixes), *ids]


def bytes_on_disk(format: str, size: Size) -> float:
    """Roughly what documents of this size take in files of this format."""
    return size.bytes * (1 if BUILD_FORMATS[format].holds_tokens_alone else _COMPRESSED_SHARE)


def file_count(settings: Settings, split: str, size: Size) -> int:
    count = math.ceil(bytes_on_disk(settings.format, size) / settings.file_size)
    if settings.format != LLMC:
        return count
    # modded-nanogpt begins by opening two files of the train split.
    return max(count, math.ceil(size.tokens / _MEAN_LLMC_TOKENS), 2 if split == TRAIN else 1)


def _shuffled(
    setup: BuildSetup, split: str, drawn: Sequence[Drawn], stages: Stages, dest: Destination
) -> tuple["_FileWriter", list[_Contents]] | None:
    """Shuffle a split. Returns the task that writes its files, and what goes into each."""
    size, options = sum((one.sizes[split] for one in drawn), Size()), setup.reader.options
    if not size.rows:
        return None
    # Each file takes an equal range of the shuffle's keys, whatever the memory.
    count = min(size.rows, file_count(setup.settings, split, size))
    bucket_bytes = min(_MOST_BUCKET_BYTES, spare_bytes(options.running) // _COPIES_IN_MEMORY)
    shuffle = Shuffle(
        stages.folder,
        split,
        options.seed,
        count * math.ceil(size.bytes / count / bucket_bytes),
        bucket_bytes,
        setup.work_compression,
        setup.tokenize.tokenizer.dtype if setup.tokenize else None,
    )
    if split != options.split:  # the budget does not cut the other split
        drawn = [replace(one, highest_draw=None) for one in drawn]
    bucket_count, buckets = shuffle.run(drawn, stages)
    files = groupby(buckets, lambda bucket: bucket // (bucket_count // count))
    contents = [[buckets[bucket] for bucket in of_file] for _, of_file in files]
    batch_rows = max(1, _BATCH_BYTES * size.rows // size.bytes)
    task = _FileWriter(dest, setup.writer, setup.schema, shuffle, batch_rows)
    return task, list(enumerate(contents))


@dataclass(frozen=True)
class _FileWriter:
    """The task that writes one numbered part of a split, from its buckets."""

    dest: Destination
    writer: Writer
    schema: pa.Schema
    shuffle: Shuffle
    batch_rows: int

    def paths(self, number: int) -> list[str]:
        return paths_of(self.writer, self.shuffle.split, number)

    def __call__(self, numbered: _Contents, _: str) -> list[FileEntry]:
        store, paths, rows = self.dest.store, self.paths(numbered[0]), 0
        with ExitStack() as stack, storage_errors(f"{store.label}/{paths[0]}"):
            files = [stack.enter_context(scratch_for(store, self.shuffle.folder)) for _ in paths]
            own_files, ids = files[: len(self.writer.suffixes)], None
            if self.writer.holds_tokens_alone:
                ids = stack.enter_context(
                    pq.ParquetWriter(files[-1], _IDS, compression="zstd", write_page_checksum=True)
                )

            def batches() -> Iterator[pa.RecordBatch]:
                nonlocal rows
                for batch in self.shuffle.in_order(numbered[1], self.batch_rows):
                    rows += len(batch)
                    if ids:
                        staged = batch.select(["doc_id", LISTED_URL, LISTED_DIGEST]).columns
                        ids.write_batch(pa.RecordBatch.from_arrays(staged, schema=_IDS))
                    yield batch.select(self.schema.names).cast(self.schema)

            self.writer.write(batches(), self.schema, own_files)
            if ids:
                ids.close()
            return [
                self.dest.write(path, file, rows) for path, file in zip(paths, files, strict=True)
            ]
