"""Rows from the files of an export. Only the stored columns that a job needs are decoded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.columns import META_FIELDS, TEXT
from rp2_utils.corpus.shard import DUPLICATES, SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS
from rp2_utils.errors import CorruptFileError, storage_errors
from rp2_utils.read import arrays
from rp2_utils.read.arrays import schema_of
from rp2_utils.read.documents import rows_of
from rp2_utils.read.export_source import (
    FROM_SHARD,
    FROM_TEXT,
    NEVER_NULL_SIGNALS,
    ExportColumns,
    ExportSource,
)
from rp2_utils.read.joins import signal_fields
from rp2_utils.read.origin import Origin
from rp2_utils.read.rows import MARKS, Rows, Tally
from rp2_utils.read.scores import JsonScores, NumberScores, Scores
from rp2_utils.read.signals import WHOLE, cells_of, pick
from rp2_utils.storage.damage import Files
from rp2_utils.storage.source import Fingerprint, Source, end_of, sha256_of


def rows_from_batch(
    batch: pa.RecordBatch, shard: Shard, offered: ExportColumns, wanted: Collection[str], start: int
) -> Rows:
    built, path = (
        dict(zip(batch.schema.names, batch.columns, strict=True)),
        offered.export.path(shard),
    )
    count, numbers = len(batch), np.arange(start, start + len(batch))
    if "doc_id" in built:
        numbers = rows_of(built["doc_id"].to_pylist(), shard, path)
    fields = [name for name in META_FIELDS if name in wanted and name not in built]
    if fields and "meta" in built:
        metas = list(map(msgspec.json.decode, built["meta"].to_pylist()))
        built |= {name: arrays.strings([meta[name] for meta in metas]) for name in fields}
    for name in FROM_SHARD:
        if name not in built:
            built[name] = arrays.strings([getattr(shard, name)] * count)

    typed = {name: built.pop(name) for name in ALL_SIGNALS if name in built}
    # Without a stored mark: an export has no duplicates if it dropped them, or else it is unknown.
    is_known = offered.export.settings["dedupe"] is True and shard.has(DUPLICATES)
    marks: list[Any] = [False if is_known else None] * count
    scores: Scores
    if WHOLE in built:
        maps, marks = _without_marks(built.pop(WHOLE))
        also = FIELD_SIGNALS if offered.compute else {}
        names = tuple(name for name in ALL_SIGNALS if name in wanted or name in also)
        present = np.array([one != b"{}" for one in maps])
        cells = cells_of([maps, *pick(maps, names)], count)
        scores = JsonScores(present, path, cells, (WHOLE, *names))
    else:
        present = np.full(count, shard.has(SIGNALS) or offered.export.has_computed_signals)
        if witness := next((name for name in NEVER_NULL_SIGNALS if name in typed), None):
            present = arrays.is_valid(typed[witness])
        scores = NumberScores.from_arrow(typed, present, path)
    if "is_duplicate" not in built:
        known = np.array([mark is not None for mark in marks])
        built["is_duplicate"] = arrays.booleans(np.array(marks, bool), known)
    rows = Rows(shard, numbers, None, scores, built)
    return _for_computing(rows, offered, wanted) if offered.compute and TEXT in built else rows


def _for_computing(rows: Rows, offered: ExportColumns, wanted: Collection[str]) -> Rows:
    """The rows with the fields that `ccnet_` signals repeat, and without signals that won't do."""
    for signal, name in FIELD_SIGNALS.items():
        if name in rows.built:
            continue
        values = np.full(len(rows), np.nan)
        if rows.scores.has(signal):
            values = rows.scores.of_documents(signal)
        if name in FROM_TEXT:
            texts = rows.values(TEXT)
            found = [len(text) if name == "length" else text.count("\n") + 1 for text in texts]
            values = np.where(np.isnan(values), found, values)
        rows = rows.with_column(name, arrays.floats(values))
    has_all = offered.shows_who_lacks_signals and all(map(offered.stores, signal_fields(wanted)))
    if offered.compute == "missing" and has_all:
        return rows
    return replace(rows, scores=replace(rows.scores, present=np.zeros(len(rows), bool)))


def _without_marks(column: pa.Array) -> tuple[list[bytes], list[bool | None]]:
    """The maps of signals as the producer wrote them, and the `is_duplicate` that we added."""
    maps, marks = [], []
    for text in column.view(pa.binary()).to_pylist():
        mark = next(mark for mark, ending in MARKS.items() if text.endswith(ending[1:]))
        maps.append((text[: -len(MARKS[mark])] or b"{") + b"}")
        marks.append(mark)
    return maps, marks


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

    def fingerprints(self, shard: Shard, files: Files) -> dict[str, Fingerprint]:
        return dict.fromkeys(files, self.export.sha256(shard))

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
