"""From a batch of an export's stored columns to rows, with what can be derived from them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import META_FIELDS, TEXT
from rp2_utils.corpus.shard import DUPLICATES, SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS
from rp2_utils.read import arrays
from rp2_utils.read.column_scores import ColumnScores
from rp2_utils.read.export_columns import FROM_SHARD, FROM_TEXT, NEVER_NULL_SIGNALS, ExportColumns
from rp2_utils.read.ids import rows_of
from rp2_utils.read.rows import MARKS, Rows
from rp2_utils.read.scores import Scores
from rp2_utils.read.signal_join import signal_fields
from rp2_utils.read.signals import WHOLE, cells_of, pick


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
    scores: Scores | ColumnScores
    if WHOLE in built:
        maps, marks = _without_marks(built.pop(WHOLE))
        also = FIELD_SIGNALS if offered.compute else {}
        names = tuple(name for name in ALL_SIGNALS if name in wanted or name in also)
        present = np.array([one != b"{}" for one in maps])
        scores = Scores(cells_of([maps, *pick(maps, names)], count), present, (WHOLE, *names), path)
    else:
        present = np.full(count, shard.has(SIGNALS) or offered.export.has_computed_signals)
        if witness := next((name for name in NEVER_NULL_SIGNALS if name in typed), None):
            present = arrays.is_valid(typed[witness])
        scores = ColumnScores.from_arrow(typed, present, path)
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
