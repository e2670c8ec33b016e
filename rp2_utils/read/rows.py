"""A batch of one shard's rows. A column is built only when something asks for it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import META_FIELDS, ROW, TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.column_scores import ColumnScores
from rp2_utils.read.documents import Document, line_ids_of
from rp2_utils.read.fast.unescape import json_strings
from rp2_utils.read.schema import type_of
from rp2_utils.read.scores import Scores

_BUILDERS: dict[pa.DataType, Callable[[Any], pa.Array]] = {
    pa.string(): arrays.strings,
    pa.int64(): arrays.integers,
    pa.float64(): arrays.floats,
}
_ORIGINAL = "_original_text"
_DECODED_FIELDS = set(Document.__struct_fields__) - {TEXT, "line_ids"}
# How the `quality_signals` column ends.
MARKS = {mark: b',"is_duplicate":%b}' % msgspec.json.encode(mark) for mark in (True, False, None)}


@dataclass(frozen=True)
class Rows:
    shard: Shard
    numbers: Ints  # each row's number in its shard
    documents: list[Document] | None  # None if the documents file is not read
    scores: Scores | ColumnScores
    built: dict[str, pa.Array] = field(default_factory=dict)
    # For a column that was built before some rows were dropped, the places of those that are left.
    places: dict[str, Ints] = field(default_factory=dict)
    # Every column that the job or one of its steps will ask for.
    needed: Collection[str] = ()

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, keep: Mask) -> "Rows":
        if keep.all():
            return self
        places = np.flatnonzero(keep)
        documents = self.documents and list(map(self.documents.__getitem__, places.tolist()))
        left = {
            name: self.places[name][places] if name in self.places else places
            for name in self.built
        }
        scores = self.scores.of(places)
        return Rows(
            self.shard, self.numbers[places], documents, scores, dict(self.built), left, self.needed
        )

    def with_column(self, name: str, column: pa.Array) -> "Rows":
        places = {other: found for other, found in self.places.items() if other != name}
        return replace(self, built=self.built | {name: column}, places=places)

    def with_text(self, texts: pa.Array) -> "Rows":
        return self.with_column(_ORIGINAL, self.original_text()).with_column(TEXT, texts)

    def original_text(self) -> pa.Array:
        """The text before any step edited it."""
        return self.column(_ORIGINAL if _ORIGINAL in self.built else TEXT)

    @property
    def has_text(self) -> bool:
        return self.documents is not None or TEXT in self.built

    def column(self, name: str) -> pa.Array:
        if name not in self.built:
            self.built[name] = self._build(name)
        elif name in self.places:
            self.built[name] = self.built[name].take(arrays.numbers(self.places.pop(name)))
        return self.built[name]

    def values(self, name: str) -> list[Any]:
        """A column as Python values."""
        if name not in self.built and name in _DECODED_FIELDS:
            return list(map(attrgetter(name), self.documents or ()))
        values: list[Any] = self.column(name).to_pylist()
        return values

    def to_batch(self, schema: pa.Schema) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(list(map(self.column, schema.names)), schema=schema)

    def _build(self, name: str) -> pa.Array:
        if name == TEXT:
            return json_strings([document.raw_content for document in self.documents or ()])
        if name == "doc_id":
            template = self.shard.id_prefix.encode() + b"%d"
            return arrays.encoded([template % row for row in self.numbers.tolist()])
        if name == "line_ids":
            return arrays.integer_lists(list(map(line_ids_of, self.documents or ())))
        if name == "meta":
            return self._meta()
        if name == "quality_signals":
            return self._signals_with_mark()
        if name == ROW:
            return arrays.numbers(self.numbers)
        if name in DOCUMENT_SIGNALS:
            return arrays.floats(self.scores.of_documents(name))
        if name in LINE_SIGNALS:
            lines = self.scores.of_lines(name)
            return arrays.lists(arrays.floats(lines.scores), lines.offsets, lines.present)
        return _BUILDERS[type_of(name)](list(map(attrgetter(name), self.documents or ())))

    def _meta(self) -> pa.Array:
        partition = "tail" if self.shard.is_tail else "head_middle"
        metas = (
            {
                "url": url,
                "partition": partition,
                "language": language,
                "source_domain": domain,
                "date_download": date,
                "digest": digest,
            }
            for url, language, domain, date, digest in zip(
                *map(self.values, META_FIELDS), strict=True
            )
        )
        return arrays.encoded(list(map(msgspec.json.encode, metas)))

    def _signals_with_mark(self) -> pa.Array:
        """The producer's own bytes, with `is_duplicate` in place of the closing brace."""
        parts: list[bytes | memoryview] = []
        maps, present = self.scores.json_maps(), self.scores.present.tolist()
        for raw, found, mark in zip(maps, present, self.values("is_duplicate"), strict=True):
            if not found or _is_empty_map(raw):
                parts += (b"{", MARKS[mark][1:])
            else:
                parts += (memoryview(raw)[:-1], MARKS[mark])
        return arrays.utf8(b"".join(parts), arrays.offsets_of(parts)[::2])


def _is_empty_map(raw: Any) -> bool:
    view = memoryview(raw)
    return view[1] != ord('"') and not bytes(view[1:-1]).strip()
