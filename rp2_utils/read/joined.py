"""Documents joined with their signals and duplicate marks, and the columns made from them."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import ROW
from rp2_utils.corpus.recipe import Rule
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.ids import disagreement
from rp2_utils.read.rules import kept_lines
from rp2_utils.read.schema import type_of
from rp2_utils.read.scores import Scores
from rp2_utils.read.signals import WHOLE
from rp2_utils.read.unescape import json_strings

_BUILDERS: dict[pa.DataType, Callable[[Any], pa.Array]] = {
    pa.string(): arrays.strings,
    pa.int64(): arrays.integers,
    pa.float64(): arrays.floats,
    pa.list_(pa.int64()): arrays.integer_lists,
}
META_FIELDS = ("language", "source_domain", "date_download")
_MARKS = {mark: b',"is_duplicate":%b}' % msgspec.json.encode(mark) for mark in (True, False, None)}


@dataclass(frozen=True)
class Joined:
    shard: Shard
    rows: Ints
    documents: list[Any]
    scores: Scores
    duplicate: Mask

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, positions: Ints) -> "Joined":
        return Joined(
            self.shard,
            self.rows[positions],
            [self.documents[n] for n in positions.tolist()],
            self.scores.of(positions),
            self.duplicate[positions],
        )

    def column(self, name: str, line_rules: tuple[Rule, ...]) -> pa.Array:
        scores = self.scores
        if name == "raw_content":
            texts = json_strings([document.raw_content for document in self.documents])
            return self._without_lines(texts, scores, line_rules) if line_rules else texts
        if name == "doc_id":
            template = self.shard.id_prefix.encode() + b"%d"
            return arrays.encoded([template % row for row in self.rows.tolist()])
        if name == "meta":
            return self._meta()
        if name == "quality_signals":
            return self._spliced_signals()
        if name == "is_duplicate":
            unknown = pa.nulls(len(self), pa.bool_())
            return unknown if self.shard.is_tail else arrays.booleans(self.duplicate)
        if name == ROW:
            return arrays.numbers(self.rows)
        if name in DOCUMENT_SIGNALS:
            return arrays.floats(scores.of_documents(name))
        if name in LINE_SIGNALS:
            lines = scores.of_lines(name)
            return arrays.lists(arrays.floats(lines.scores), lines.offsets, lines.present)
        return _BUILDERS[type_of(name)](list(map(attrgetter(name), self.documents)))

    def _meta(self) -> pa.Array:
        partition = "tail" if self.shard.is_tail else "head_middle"
        metas = (
            {
                "url": document.url,
                "partition": partition,
                "language": document.language,
                "source_domain": document.source_domain,
                "date_download": document.date_download,
                "digest": document.digest,
            }
            for document in self.documents
        )
        return arrays.encoded(list(map(msgspec.json.encode, metas)))

    def _spliced_signals(self) -> pa.Array:
        """The producer's own bytes, with `is_duplicate` in place of the closing brace."""
        marks = [None] * len(self) if self.shard.is_tail else self.duplicate.tolist()
        parts: list[bytes | memoryview] = []
        maps, present = self.scores.raw(WHOLE), self.scores.present.tolist()
        for raw, found, mark in zip(maps, present, marks, strict=True):
            if not found or _is_empty_map(raw):
                parts += (b"{", _MARKS[mark][1:])
            else:
                parts += (memoryview(raw)[:-1], _MARKS[mark])
        return arrays.utf8(b"".join(parts), arrays.offsets_of(parts)[::2])

    def _without_lines(self, texts: pa.Array, scores: Scores, rules: tuple[Rule, ...]) -> pa.Array:
        kept, edited = kept_lines(rules, scores), []
        all_spans = scores.spans(rules[0].signal)
        for n, (text, spans) in enumerate(zip(texts.to_pylist(), all_spans, strict=True)):
            if not spans or spans[-1].end != len(text):
                cause = f"the lines of row {self.rows[n]} do not cover its text"
                raise disagreement(self.shard, SIGNALS, cause)
            chosen = np.flatnonzero(kept.scores[kept.offsets[n] : kept.offsets[n + 1]])
            lines = "".join(text[int(spans[k].start) : int(spans[k].end)] for k in chosen)
            edited.append(lines if text.endswith("\n") else lines.removesuffix("\n"))
        return arrays.strings(edited)


def _is_empty_map(raw: Any) -> bool:
    view = memoryview(raw)
    return view[1] != ord('"') and not bytes(view[1:-1]).strip()
