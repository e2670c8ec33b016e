"""A batch of one shard's rows, and the counts of what was read, dropped and found wanting."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import Any, Generic, Self, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import META_FIELDS, REAL_URL, ROW, TEXT, TEXT_ALIAS
from rp2_utils.corpus.shard import BUCKETS, DOCUMENTS, MINHASH, SIGNALS, Shard
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, FIELD_SIGNALS, LINE_SIGNALS
from rp2_utils.errors import FileError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats, Ints, Mask, type_of
from rp2_utils.read.documents import Documents
from rp2_utils.read.scores import Scores
from rp2_utils.read.signals import WHOLE
from rp2_utils.stored.records import Counts, Fingerprint
from rp2_utils.timing import READING, spent, step_named

# A column is masked when it is asked for, and the time goes to the step of this name.
MASK_LABEL = "mask"

_ORIGINAL = "_original_text"
# How the `quality_signals` column ends.
MARKS = {mark: b',"is_duplicate":%b}' % msgspec.json.encode(mark) for mark in (True, False, None)}
# The start of a span, up to its score. A list that follows a colon is a signal's, and is no span.
_OFFSETS = re.compile(rb"\[(?<!:\[)(?<!: \[)\s*[-+.\deE]+\s*,\s*[-+.\deE]+\s*,")


class _Meta(msgspec.Struct, gc=False):
    """The `meta` column, in the order of its keys."""

    url: str | None
    partition: str
    language: str | None
    source_domain: str | None
    date_download: str | None
    digest: str | None


@dataclass(frozen=True)
class Rows:
    shard: Shard
    numbers: Ints  # each row's number in its shard
    documents: Documents | None  # None if the documents file is not read
    scores: Scores
    built: dict[str, pa.Array] = field(default_factory=dict)
    # For a column that was built before some rows were dropped, the places of those that are left.
    places: dict[str, Ints] = field(default_factory=dict)
    # Every column that the job or one of its steps will ask for.
    needed: Collection[str] = ()
    # Gives a named column without its addresses. It also covers the columns that are added later.
    mask: Callable[[str, pa.Array], pa.Array] | None = None
    _masked: dict[str, pa.Array] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.numbers)

    def where(self, keep: Mask) -> "Rows":
        if keep.all():
            return self
        places = np.flatnonzero(keep)
        documents = self.documents and self.documents.take(places)
        left = {
            name: self.places[name][places] if name in self.places else places
            for name in self.built
        }
        scores = self.scores.of(places)
        numbers, built = self.numbers[places], dict(self.built)
        return Rows(self.shard, numbers, documents, scores, built, left, self.needed, self.mask)

    def with_column(self, name: str, column: pa.Array) -> "Rows":
        places = {other: found for other, found in self.places.items() if other != name}
        return replace(self, built=self.built | {name: column}, places=places)

    def with_text(self, texts: pa.Array) -> "Rows":
        edited = self.with_column(_ORIGINAL, self.original_text()).with_column(TEXT, texts)
        for columns in (edited.built, edited.places):
            columns.pop(WHOLE, None)  # it is built again, without the offsets of edited rows
        return edited

    def original_text(self) -> pa.Array:
        """The text before any step edited it."""
        return self.unmasked(_ORIGINAL if _ORIGINAL in self.built else TEXT)

    @property
    def is_edited(self) -> bool:
        """Whether a step may have changed the text of some of them."""
        return _ORIGINAL in self.built

    @property
    def has_text(self) -> bool:
        return self.documents is not None or TEXT in self.built

    def column(self, name: str) -> pa.Array:
        # The alias is never built, so it cannot fall behind an edit. A built one is a step's own.
        if name == TEXT_ALIAS and name not in self.built:
            name = TEXT
        if self.mask is None:
            return self.unmasked(name)
        if name not in self._masked:
            with spent(step_named(MASK_LABEL)):
                self._masked[name] = self.mask(name, self.unmasked(name))
        return self._masked[name]

    def unmasked(self, name: str) -> pa.Array:
        """A column before `mask`, which must not reach an output."""
        if name not in self.built:
            with spent(READING):  # whichever step or writer is the first to ask
                self.built[name] = self._build(name)
        elif name in self.places:
            self.built[name] = self.built[name].take(arrays.numbers(self.places.pop(name)))
        return self.built[name]

    def values(self, name: str) -> list[Any]:
        """A column as Python values."""
        values: list[Any] = self.column(name).to_pylist()
        return values

    def to_batch(self, schema: pa.Schema) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(list(map(self.column, schema.names)), schema=schema)

    def _build(self, name: str) -> pa.Array:
        if name == "doc_id":
            template = self.shard.id_prefix.encode() + b"%d"
            return arrays.encoded([template % row for row in self.numbers.tolist()])
        if name == "meta":
            return self._meta()
        if name == WHOLE:
            return self._signals_with_mark()
        if name == REAL_URL:
            return self.unmasked("url")
        if name == ROW:
            return arrays.numbers(self.numbers)
        if name in DOCUMENT_SIGNALS:
            return arrays.floats(self.scores.of_documents(name))
        if name in LINE_SIGNALS:
            lines = self.scores.of_lines(name)
            return arrays.lists(arrays.floats(lines.scores), lines.offsets, lines.present)
        if self.documents is None:
            return pa.nulls(len(self), type_of(name))
        return self.documents.column(name)

    def _meta(self) -> pa.Array:
        partition = "tail" if self.shard.is_tail else "head_middle"
        urls, *others = (self.unmasked(name).to_pylist() for name in META_FIELDS)
        metas = map(_Meta, urls, repeat(partition), *others)
        return arrays.encoded(list(map(msgspec.json.encode, metas)))

    def _edited_places(self) -> list[int]:
        if _ORIGINAL not in self.built:
            return []
        import pyarrow.compute as pc

        is_edited = arrays.as_mask(pc.not_equal(self.original_text(), self.column(TEXT)))
        return list(np.flatnonzero(is_edited))

    def _signals_with_mark(self) -> pa.Array:
        """The producer's own bytes, with `is_duplicate` in place of the closing brace.

        In an edited row the spans would point into a text that is gone, so their offsets are null.
        """
        parts: list[bytes | memoryview] = []
        maps, present = self.scores.json_maps(), self.scores.present.tolist()
        for place in self._edited_places():
            maps[place] = _OFFSETS.sub(b"[null,null,", maps[place])
        for raw, found, mark in zip(maps, present, self.values("is_duplicate"), strict=True):
            if found and (raw.startswith(b'{"') or raw[1:-1].strip()):
                parts += (memoryview(raw)[:-1], MARKS[mark])
            else:  # the mark is the only key, so it needs no comma
                parts += (b"{", MARKS[mark][1:])
        return arrays.utf8(b"".join(parts), arrays.offsets_of(parts)[::2])


def field_signal(rows: Rows, signal: str) -> Floats:
    values = rows.values(FIELD_SIGNALS[signal])
    if signal == "ccnet_bucket":
        values = [BUCKETS.index(name) if name in BUCKETS else None for name in values]
    return np.array(values, float)


log = logging.getLogger("rp2_utils")
# The groups of counts in `Tally.details`. Each is a field of the reports.
DETAILS = ("contaminated", "edited", "masked", "computed", "excluded")

# Gaps that only reading can find, each with its file and what became of the rows.
_FOUND = {
    "bad_document_lines": (DOCUMENTS, "skipped %d line(s) that are not documents"),
    "rows_with_lone_surrogates": (DOCUMENTS, "lone surrogates became U+FFFD in %d document(s)"),
    "unreadable_signals": (SIGNALS, "%d signal(s) have values that are not spans, read as null"),
    "bad_signal_lines": (SIGNALS, "skipped %d line(s) that are not signals"),
    "rows_without_signals": (SIGNALS, "no signals for %d document(s)"),
    "rows_without_minhash": (MINHASH, "no row for %d document(s), so only exact copies are found"),
}


# Gaps that a tokenizer can find in nearly every shard, so that a job warns of each only once.
_TOKENS_FOUND = {
    "rows_with_end_token_inside": "the end token",
    "rows_with_unknown_token": "the unknown token",
    "rows_with_special_token_inside": "a special id",
}


@dataclass
class Tally:
    rows_read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    gaps: Counter[str] = field(default_factory=Counter)
    cluster_sizes: Counter[int] = field(default_factory=Counter)
    details: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def rows_kept(self) -> int:
        return self.rows_read - self.dropped.total()

    def keep(self, reason: str, rows: Rows, keep: Mask) -> Rows:
        """The rows that are kept. The others are counted as dropped for this reason."""
        kept = rows.where(keep)
        self.dropped[reason] += len(rows) - len(kept)
        return kept

    def edit(self, reason: str, rows: Rows, changes: Mapping[int, bytes]) -> Rows:
        """The rows with new texts at some places. `stats` overrides this to measure the edit."""
        return rows.with_text(arrays.replaced(rows.column(TEXT), changes)) if changes else rows

    def add(self, other: "Tally") -> None:
        self.rows_read += other.rows_read
        self.dropped += other.dropped
        self.gaps += other.gaps
        self.cluster_sizes += other.cluster_sizes
        for group, counts in other.details.items():
            self.details[group].update(counts)  # += would go through all earlier counts too

    def to_counts(self) -> Counts:
        return Counts(
            rows_read=self.rows_read,
            rows_written=self.rows_kept,
            dropped=dict(sorted((+self.dropped).items())),
            gaps=dict(sorted((+self.gaps).items())),
            cluster_sizes=dict(sorted(self.cluster_sizes.items())),
            **self._details(),
        )

    def _details(self) -> dict[str, dict[str, int]]:
        groups = (group for group in DETAILS if self.details.get(group))
        return {group: dict(sorted((+self.details[group]).items())) for group in groups}

    def to_report(self, entry_count: int = 0) -> dict[str, Any]:
        """The fields that the reports of all reading jobs share.

        `entry_count` is the number of entries in the job's exclusion lists.
        """
        counts = self.to_counts()
        return dict(
            rows_read=counts.rows_read,
            rows_kept=counts.rows_written,
            dropped=counts.dropped,
            gaps=counts.gaps,
            entries_without_hits=entry_count - len(counts.excluded),
            **{group: getattr(counts, group) for group in DETAILS},
        )

    @classmethod
    def of(cls, counts: Counts) -> Self:
        sizes = Counter(counts.cluster_sizes)
        tally = cls(counts.rows_read, Counter(counts.dropped), Counter(counts.gaps), sizes)
        for group in DETAILS:
            if found := getattr(counts, group):
                tally.details[group] = Counter(found)
        return tally

    def warn_of_tokens(self) -> None:
        for gap, token in _TOKENS_FOUND.items():
            if self.gaps[gap]:
                log.warning("The text of %d document(s) gives %s.", self.gaps[gap], token)

    def warn(self, shard: Shard) -> None:
        for gap, (component, text) in _FOUND.items():
            # A listed file was announced before the run.
            if self.gaps[gap] and not self.gaps[f"listed_{component}"]:
                log.warning(f"%s: {text}.", shard.path(component), self.gaps[gap])


T = TypeVar("T")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A value or, under `on_error="skip"`, the error that left the shard out."""

    value: T | None
    tally: Tally
    error: FileError | None = None
    # The files that it was made from.
    inputs: dict[str, Fingerprint] = field(default_factory=dict)

    def warn_if_skipped(self) -> None:
        if self.error:
            logging.getLogger("rp2_utils").warning("Skipped a shard. %s", self.error)
