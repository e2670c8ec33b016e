"""Rows from the files of an export. Only the stored columns that a job needs are decoded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.errors import CorruptFileError, storage_errors
from rp2_utils.read.export_columns import ExportColumns
from rp2_utils.read.export_rows import rows_from_batch
from rp2_utils.read.origin import Origin
from rp2_utils.read.rows import Rows
from rp2_utils.read.schema import schema_of
from rp2_utils.read.signal_join import signal_fields
from rp2_utils.read.tally import Tally
from rp2_utils.selecting.exported import ExportSource
from rp2_utils.storage.damage import Files
from rp2_utils.storage.source import Fingerprint, Source, end_of, sha256_of

# A batch is about this many bytes, by the averages of its file.
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class ExportOrigin(Origin):
    source: Source
    columns: ExportColumns

    @property
    def export(self) -> ExportSource:
        return self.columns.export

    def paths(self, shard: Shard, columns: Collection[str]) -> list[str]:
        return [self.export.path(shard)]

    def listed(self, shard: Shard, columns: Collection[str]) -> list[str]:
        return []

    def fingerprint_of(self, shard: Shard, path: str, file: IO[bytes]) -> Fingerprint:
        return self.export.sha256(shard)

    def is_unchanged(self, path: str, recorded: Fingerprint) -> bool | None:
        if isinstance(recorded, str):
            shard = Shard.named(path.rpartition(".")[0])
            return shard is not None and self.export.sha256(shard) == recorded
        # An earlier release recorded the file's end, which says nothing of earlier JSON lines.
        if path.endswith(".jsonl") and end_of(path, recorded[0]) > 0:
            return False
        return super().is_unchanged(path, recorded)

    def rows(
        self, shard: Shard, files: Files, columns: Collection[str], tally: Tally, sort: bool
    ) -> Iterator[Rows]:
        [(path, file)] = files.items()
        stored = self.columns.to_read(columns)
        schema = schema_of(stored, self.export.head.get("column_types"))
        with storage_errors(path):
            if sha256_of(file) != self.export.sha256(shard):
                raise CorruptFileError.about(
                    path,
                    f"its SHA-256 is not the one in the manifest of {self.source.label}. "
                    "Delete it, and run the command that made the export again.",
                )
            file.seek(0)
            is_parquet = path.endswith(".parquet")
            for batch in (_parquet_batches if is_parquet else _json_batches)(file, schema):
                rows = rows_from_batch(batch, shard, self.columns, columns, tally.rows_read)
                tally.rows_read += len(rows)
                if signal_fields(columns) and shard.has(SIGNALS) and not self.columns.compute:
                    tally.gaps["rows_without_signals"] += int((~rows.scores.present).sum())
                yield rows


def _parquet_batches(file: IO[bytes], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    parquet = pq.ParquetFile(file, pre_buffer=False)
    group = parquet.metadata.row_group(0)
    chunks = map(group.column, range(group.num_columns))
    read = (one for one in chunks if one.path_in_schema.partition(".")[0] in schema.names)
    row_bytes = max(
        8 * len(schema), sum(one.total_uncompressed_size for one in read) // group.num_rows
    )
    count = max(1, _BATCH_BYTES // row_bytes)
    for batch in parquet.iter_batches(count, columns=schema.names, use_threads=False):
        yield batch.cast(schema)  # parquet has another name for the items of a list


def _json_batches(file: IO[bytes], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    record = msgspec.defstruct(
        "Record",
        [f"column{n}" for n in range(len(schema))],
        rename={f"column{n}": name for n, name in enumerate(schema.names)},
    )
    decode = msgspec.json.Decoder(record).decode
    while lines := file.readlines(_BATCH_BYTES):
        values = zip(*map(msgspec.structs.astuple, map(decode, lines)), strict=True)
        columns = [
            pa.array(column, kind) for column, kind in zip(values, schema.types, strict=True)
        ]
        yield pa.RecordBatch.from_arrays(columns, schema=schema)
