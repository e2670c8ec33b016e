"""Rows from the files of an export. Only the stored columns that a job needs are decoded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.columns import META_FIELDS
from rp2_utils.corpus.shard import DUPLICATES, SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.errors import CorruptFileError, storage_errors
from rp2_utils.read import arrays
from rp2_utils.read.column_scores import ColumnScores
from rp2_utils.read.export_columns import FROM_SHARD, NEVER_NULL_SIGNALS, ExportColumns
from rp2_utils.read.ids import rows_of
from rp2_utils.read.origin import Origin
from rp2_utils.read.rows import MARKS, Rows
from rp2_utils.read.schema import schema_of
from rp2_utils.read.scores import Scores
from rp2_utils.read.signal_join import signal_fields
from rp2_utils.read.signals import WHOLE, cells_of, pick
from rp2_utils.read.tally import Tally
from rp2_utils.selecting.exported import ExportSource
from rp2_utils.transfer.damage import Files
from rp2_utils.transfer.fingerprint import sha256_of
from rp2_utils.transfer.source import Source

# A batch is about this many bytes, by the averages of its file.
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class ExportOrigin(Origin):
    source: Source
    export: ExportSource

    def paths(self, shard: Shard, columns: Collection[str]) -> list[str]:
        return [self.export.path(shard)]

    def listed(self, shard: Shard, columns: Collection[str]) -> list[str]:
        return []

    def rows(
        self, shard: Shard, files: Files, columns: Collection[str], tally: Tally, sort: bool
    ) -> Iterator[Rows]:
        [(path, file)] = files.items()
        stored = ExportColumns(self.export).to_read(columns)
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
                rows = _rows_of(batch, shard, path, columns, tally.rows_read)
                tally.rows_read += len(rows)
                if signal_fields(columns) and shard.has(SIGNALS):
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


def _rows_of(
    batch: pa.RecordBatch, shard: Shard, path: str, wanted: Collection[str], start: int
) -> Rows:
    built = dict(zip(batch.schema.names, batch.columns, strict=True))
    count, numbers = len(batch), np.arange(start, start + len(batch))
    if "doc_id" in built:
        numbers = rows_of(built["doc_id"].to_pylist(), shard, path)
    fields = [name for name in META_FIELDS if name in wanted and name not in built]
    if fields and "meta" in built:
        metas = list(map(msgspec.json.decode, built["meta"].to_pylist()))
        built |= {name: arrays.strings([meta[name] for meta in metas]) for name in fields}
    for name in FROM_SHARD:
        if name not in built and (name in wanted or "meta" in wanted):
            built[name] = arrays.strings([getattr(shard, name)] * count)

    typed = {name: built.pop(name) for name in ALL_SIGNALS if name in built}
    marks: list[Any] = [False if shard.has(DUPLICATES) else None] * count
    scores: Scores | ColumnScores
    if WHOLE in built:
        maps, marks = _without_marks(built.pop(WHOLE))
        names = tuple(name for name in signal_fields(wanted) if name != WHOLE)
        present = np.array([one != b"{}" for one in maps])
        scores = Scores(cells_of([maps, *pick(maps, names)], count), present, (WHOLE, *names), path)
    else:
        witness = next((typed[name] for name in NEVER_NULL_SIGNALS if name in typed), None)
        present = (
            np.full(count, shard.has(SIGNALS)) if witness is None else arrays.is_valid(witness)
        )
        scores = ColumnScores.from_arrow(typed, present, path)
    if "is_duplicate" not in built:
        known = np.array([mark is not None for mark in marks])
        built["is_duplicate"] = arrays.booleans(np.array(marks, bool), known)
    return Rows(shard, numbers, None, scores, built)


def _without_marks(column: pa.Array) -> tuple[list[bytes], list[bool | None]]:
    """The maps of signals as the producer wrote them, and the `is_duplicate` that we added."""
    maps, marks = [], []
    for text in column.view(pa.binary()).to_pylist():
        mark = next(mark for mark, ending in MARKS.items() if text.endswith(ending[1:]))
        maps.append((text[: -len(MARKS[mark])] or b"{") + b"}")
        marks.append(mark)
    return maps, marks
