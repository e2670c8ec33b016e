"""Writing one shard of an export. Its file gets its name only when the shard is known right."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import storage_errors
from rp2_utils.read.reader import Outcome, ShardReader
from rp2_utils.read.schema import schema_of
from rp2_utils.spill.survivors import Survivors
from rp2_utils.transfer.source import Store

_ROW_GROUP_BYTES = 16 << 20
# Nearly every value of these is different, so a dictionary would only cost time.
_UNIQUE = ("raw_content", "doc_id", "meta", "quality_signals", "url", "title", "digest")
_NO_STATISTICS = ("raw_content", "meta", "quality_signals")


def sha256_of(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _row_groups(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        held.append(batch)
        if (size := size + batch.get_total_buffer_size()) >= _ROW_GROUP_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def _parquet(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> None:
    with pq.ParquetWriter(
        file,
        schema,
        compression="zstd",
        use_dictionary=[name for name in schema.names if name not in _UNIQUE],
        write_statistics=[name for name in schema.names if name not in _NO_STATISTICS],
    ) as writer:
        for group in _row_groups(batches):
            writer.write_table(group)


def _jsonl(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> None:
    encoder = msgspec.json.Encoder()
    for batch in batches:
        file.write(encoder.encode_lines(batch.to_pylist()))


_WRITERS: dict[str, Callable[[Iterable[pa.RecordBatch], pa.Schema, IO[bytes]], None]] = {
    "parquet": _parquet,
    "jsonl": _jsonl,
}


@dataclass(frozen=True)
class ShardWriter:
    reader: ShardReader
    store: Store
    format: str

    def __call__(self, shard: Shard) -> Outcome[list[dict[str, Any]]]:
        """The value is the manifest's entry for each file written."""
        path, members_path = f"data/{shard.tag}.{self.format}", f"clusters/{shard.tag}.parquet"
        files = []
        with self.store.scratch() as file, storage_errors(f"{self.store.label}/{path}"):

            def write(batches: Iterable[pa.RecordBatch]) -> Any:
                file.truncate(file.seek(0))
                _WRITERS[self.format](batches, schema_of(self.reader.columns), file)

            outcome = self.reader.read(shard, write)
            # Some readers choke on a file with no rows.
            if rows := outcome.tally.rows_kept:
                files.append(self._publish(path, file, rows))
            else:
                self.store.delete(path)
        if isinstance(self.reader, Survivors) and self.reader.clusters:
            if outcome.error:
                self.store.delete(members_path)
            else:
                members = self.reader.dropped_members(shard)
                with self.store.scratch() as file, storage_errors(members_path):
                    _parquet([members], members.schema, file)
                    files.append(self._publish(members_path, file, len(members)))
        return replace(outcome, value=files)

    def _publish(self, path: str, file: IO[bytes], rows: int) -> dict[str, Any]:
        entry = {"path": path, "rows": rows, "bytes": file.tell(), "sha256": sha256_of(file)}
        self.store.put(path, file)
        return entry
