"""Writing one split of a build: shuffle it, and cut it into files."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.builds.drawing import Drawn
from rp2_utils.builds.shuffle import Shuffle
from rp2_utils.builds.staging import added
from rp2_utils.errors import storage_errors
from rp2_utils.options.parsed import Options
from rp2_utils.read import arrays
from rp2_utils.read.schema import schema_of
from rp2_utils.request.freshness import FileEntry, publish
from rp2_utils.run.stages import Stages
from rp2_utils.run.work_folder import spare_bytes
from rp2_utils.transfer.source import Store
from rp2_utils.writers.writer import Writer

# Sorting and writing a bucket takes several times its size. Larger ones are no faster.
_COPIES_IN_MEMORY, _MOST_BUCKET_BYTES = 6, 32 << 20
_BATCH_BYTES = 4 << 20
# About what compression leaves of text.
_COMPRESSED_SHARE = 0.4
_IDS = schema_of(["doc_id"])


@dataclass(frozen=True)
class Output:
    """Where and how a build is written."""

    store: Store
    writer: Writer
    schema: pa.Schema
    options: Options
    id_type: np.dtype[Any] | None

    @property
    def work_compression(self) -> str | None:
        """Token ids hardly compress."""
        return None if self.writer.holds_tokens_alone else "zstd"

    def write_split(self, split: str, drawn: Sequence[Drawn], stages: Stages) -> list[FileEntry]:
        size = added(*(one.sizes[split] for one in drawn))
        if not size["rows"]:
            return []
        on_disk = size["bytes"] * (1 if self.writer.holds_tokens_alone else _COMPRESSED_SHARE)
        # Each file takes an equal range of the shuffle's keys, whatever the memory.
        count = min(size["rows"], math.ceil(on_disk / self.options.file_size))
        bucket_bytes = min(_MOST_BUCKET_BYTES, spare_bytes(self.options) // _COPIES_IN_MEMORY)
        per_file = math.ceil(size["bytes"] / count / bucket_bytes)
        shuffle = Shuffle(
            stages.folder,
            split,
            self.options.seed,
            count * per_file,
            bucket_bytes,
            self.work_compression,
            self.id_type,
        )
        buckets = shuffle.run(drawn, stages)
        files = groupby(buckets, lambda bucket: bucket // per_file)
        contents = [[buckets[bucket] for bucket in of_file] for _, of_file in files]
        batch_rows = max(1, _BATCH_BYTES * size["rows"] // size["bytes"])
        task = _FileWriter(self.store, self.writer, self.schema, shuffle, batch_rows)
        return stages.run(f"write-{split}", task, enumerate(contents), self.store)


@dataclass(frozen=True)
class _FileWriter:
    store: Store
    writer: Writer
    schema: pa.Schema
    shuffle: Shuffle
    batch_rows: int

    def __call__(self, numbered: tuple[int, list[list[str]]], _: str) -> list[FileEntry]:
        stem, rows = f"{self.shuffle.split}/{numbered[0]:05d}", 0
        paths = [stem + suffix for suffix in self.writer.suffixes]
        with ExitStack() as stack, storage_errors(f"{self.store.label}/{stem}"):
            files = [stack.enter_context(self.store.scratch()) for _ in paths]
            own_files, ids = list(files), None
            if self.writer.holds_tokens_alone:
                paths.append(f"ids/{stem}.parquet")
                files.append(stack.enter_context(self.store.scratch()))
                ids = stack.enter_context(pq.ParquetWriter(files[-1], _IDS, compression="zstd"))

            def batches() -> Iterator[pa.RecordBatch]:
                nonlocal rows
                for batch in _in_even_batches(
                    map(self.shuffle.sorted_bucket, numbered[1]), self.batch_rows
                ):
                    rows += len(batch)
                    if ids:
                        ids.write_batch(batch.select(_IDS.names))
                    yield batch.select(self.schema.names).cast(self.schema)

            self.writer.write(batches(), self.schema, own_files)
            if ids:
                ids.close()
            return [
                {"path": path, "rows": rows} | publish(self.store, path, file)
                for path, file in zip(paths, files, strict=True)
            ]


def _in_even_batches(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """So that a writer sees the same batches, and writes the same bytes, for any bucket size."""
    held: list[pa.RecordBatch] = []
    room = rows
    for batch in batches:
        while len(batch) >= room:
            yield arrays.joined([*held, batch.slice(0, room)])
            batch, held, room = batch.slice(room), [], rows
        if len(batch):
            held.append(arrays.joined([batch]))  # a copy, so that the bucket can be freed
            room -= len(batch)
    if held:
        yield arrays.joined(held)
