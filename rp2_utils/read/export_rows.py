"""Rows from the files of an export. Only the stored columns that a job needs are decoded."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import IO, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.columns import (
    ALL_COLUMNS,
    META_FIELDS,
    REAL_URL,
    ROW,
    TEXT,
    TEXT_ALIAS,
    UPSTREAM,
    text_column,
)
from rp2_utils.corpus.shard import BANDS, DUPLICATES, SIGNALS, Shard, bands_column
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS
from rp2_utils.errors import UsageError
from rp2_utils.read import arrays
from rp2_utils.read.documents import rows_of
from rp2_utils.read.joins import signal_fields
from rp2_utils.read.json_lines import JsonValues
from rp2_utils.read.rows import MARKS, Rows
from rp2_utils.read.scores import JsonScores, NumberScores, Scores
from rp2_utils.read.signals import WHOLE, picked
from rp2_utils.stored.manifests import ExportManifest

# A shard's name gives these.
FROM_SHARD = ("language", "bucket")
FROM_TEXT = ("length", "nlines")
_COMPUTED = (*ALL_SIGNALS, WHOLE, *map(bands_column, BANDS))
# A row has signals if and only if it has any one of these.
NEVER_NULL_SIGNALS = (
    "ccnet_length",
    "ccnet_nlines",
    "ccnet_bucket",
    "rps_doc_word_count",
    "rps_doc_num_sentences",
)


@dataclass(frozen=True)
class ExportColumns:
    """The columns that an export offers: those that it holds, and those that follow from them."""

    head: ExportManifest
    label: str
    compute: str | None

    @property
    def held(self) -> list[str]:
        return list(self.head.settings.columns)

    @property
    def text(self) -> str | None:
        """The stored column that has the documents' text, if any."""
        return text_column(self.held, self.head.column_types)

    @property
    def has_own_text_column(self) -> bool:
        """Whether it holds a `text` that a user's step made."""
        return TEXT_ALIAS in self.held and TEXT_ALIAS in self.head.column_types

    def _holders(self, column: str) -> list[str] | None:
        """The stored columns to read for this one, or None if the export cannot give it."""
        if not (self.compute and column in _COMPUTED and self.text):
            return self._stored_in(column)
        fields = [*FIELD_SIGNALS, *FIELD_SIGNALS.values()]
        return [
            self.text,
            *(self._stored_in(column) or ()),
            *(one for one in fields if one in self.held),
        ]

    def stores(self, column: str) -> bool:
        return self._stored_in(column) is not None

    def _stored_in(self, column: str) -> list[str] | None:
        held = self.held
        if column == TEXT or (column == TEXT_ALIAS and not self.has_own_text_column):
            return [self.text] if self.text else None
        if column in held:
            return [column]
        if column == REAL_URL:
            return self._stored_in("url")
        if column == ROW:  # without ids, a row's place in its file stands in for its number
            return ["doc_id"] if "doc_id" in held else []
        if column in FROM_SHARD or (column == "is_duplicate" and self.head.settings.dedupe is True):
            return []
        if column in META_FIELDS and "meta" in held:
            return ["meta"]
        if column in (*ALL_SIGNALS, "is_duplicate") and WHOLE in held:
            return [WHOLE]
        if column == "meta" and all(name in (*held, *FROM_SHARD) for name in META_FIELDS):
            return [name for name in META_FIELDS if name in held]
        return None

    def offers(self, column: str) -> bool:
        return self._holders(column) is not None

    def to_read(self, columns: Collection[str]) -> list[str]:
        wanted = {name for column in (*columns, ROW) for name in self._holders(column) or ()}
        if WHOLE not in wanted and wanted & set(ALL_SIGNALS) and (witness := self._witness()):
            wanted.add(witness)
        return [name for name in self.held if name in wanted] or self.held[:1]

    @property
    def shows_who_lacks_signals(self) -> bool:
        return bool(self._witness()) or not self.head.gaps.get("rows_without_signals")

    def _witness(self) -> str | None:
        """A column that tells a row with no signals from one with a signal that is null."""
        return next((name for name in (*NEVER_NULL_SIGNALS, WHOLE) if name in self.held), None)

    def check(self, columns: Collection[str], for_rules: Collection[str] = ()) -> None:
        """Refuse the columns that cannot be had, and say how to export them."""
        named = dict.fromkeys("url" if name == REAL_URL else name for name in columns)
        lacking = [name for name in named if not self.offers(name)]
        # Computing cannot make up for a field that the export has in no form.
        for signal, name in FIELD_SIGNALS.items():
            is_lost = not (name in FROM_TEXT or self.stores(name) or self.stores(signal))
            if self.compute and signal in for_rules and is_lost:
                lacking.append(name)
        if for_rules and not self.compute and not lacking and not self.shows_who_lacks_signals:
            lacking = [NEVER_NULL_SIGNALS[0]]
        if not lacking:
            return
        shown = ", ".join(lacking[:5]) + (f" and {len(lacking) - 5} more" if lacking[5:] else "")
        known = (*ALL_COLUMNS, TEXT_ALIAS, *self.held)
        wanted = [name for name in (*self.held, *lacking) if name in known]
        layout = "" if set(wanted) <= {*UPSTREAM, TEXT_ALIAS} else "--layout typed "
        is_misleading = TEXT in lacking and self.has_own_text_column
        own = f"Its column {TEXT_ALIAS} was made by a step, so it does not count as the text. "
        raise UsageError(
            f"the export {self.label} does not hold {shown}, which this job needs. "
            f"{own if is_misleading else ''}"
            f"Export again to a new DEST with {layout}--columns {','.join(wanted)}, or use the "
            "export's own source."
        )


def rows_from_batch(
    batch: pa.RecordBatch, shard: Shard, offered: ExportColumns, wanted: Collection[str], start: int
) -> Rows:
    built = dict(zip(batch.schema.names, batch.columns, strict=True))
    if offered.text == TEXT_ALIAS and TEXT_ALIAS in built:
        built[TEXT] = built.pop(TEXT_ALIAS)
    path = f"data/{shard.tag}.{offered.head.settings.format}"
    count, numbers = len(batch), np.arange(start, start + len(batch))
    if "doc_id" in built:
        numbers = rows_of(built["doc_id"].to_pylist(), shard, path)
    if REAL_URL in wanted:
        wanted = {*wanted, "url"}
    fields = [name for name in META_FIELDS if name in wanted and name not in built]
    if fields and "meta" in built:
        metas = list(map(msgspec.json.decode, built["meta"].to_pylist()))
        built |= {name: arrays.strings([meta[name] for meta in metas]) for name in fields}
    for name in FROM_SHARD:
        if name not in built:
            built[name] = arrays.strings([getattr(shard, name)] * count)

    typed = {name: built.pop(name) for name in ALL_SIGNALS if name in built}
    # Without a stored mark: an export has no duplicates if it dropped them, or else it is unknown.
    is_known = offered.head.settings.dedupe is True and shard.has(DUPLICATES)
    marks: list[Any] = [False if is_known else None] * count
    scores: Scores
    if WHOLE in built:
        maps, marks = _without_marks(built.pop(WHOLE))
        also = FIELD_SIGNALS if offered.compute else {}
        names = tuple(name for name in ALL_SIGNALS if name in wanted or name in also)
        present = np.array([one != b"{}" for one in maps])
        columns = {WHOLE: maps} | (picked(maps, names, path) if names else {})
        scores = JsonScores(present, path, JsonValues.of(columns, count))
    else:
        present = np.full(count, shard.has(SIGNALS) or bool(offered.head.computed_signals))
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


def stored_batches(file: IO[bytes], path: str, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    file.seek(0)
    return (_parquet_batches if path.endswith(".parquet") else _json_batches)(file, schema)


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
