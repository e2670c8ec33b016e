"""Joining a shard's signals, duplicates and minhash to its documents, by id."""

import io
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Self

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.shard import (
    BANDS,
    DUPLICATES,
    MINHASH,
    SIGNALS,
    Shard,
    bands_column,
)
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.read import arrays
from rp2_utils.read.agreement import COMPARED, DocumentFacts, check_agreement
from rp2_utils.read.arrays import Ints
from rp2_utils.read.documents import (
    check_within,
    disagreement,
    read_documents,
    rows_if_sound,
    rows_of,
)
from rp2_utils.read.json_lines import JsonValues
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.scores import JsonScores
from rp2_utils.read.signals import WHOLE, SignalLines, strings_in
from rp2_utils.storage.damage import Damage, past_limit, wrong_start
from rp2_utils.storage.source import MAX_FILE_BYTES, MAX_ROWS, scratch_errors, temporary_file


class OutOfOrder(Exception):
    """A file's lines are not in row order, so the shard must be read again with `sort`."""


@dataclass(frozen=True)
class CheckedDocuments:
    """What a shard's other files must agree with, once its documents file has been closed."""

    lines: int
    digests: dict[int, str]
    facts: DocumentFacts

    @classmethod
    def read(cls, file: IO[bytes], shard: Shard) -> Self:
        parts, digests, counts = [], [], []
        for block in read_documents(file, shard, Counter()):
            facts = DocumentFacts.of(block.rows, block.documents)
            counts.append(facts.count_characters(np.arange(len(block.rows))))
            parts.append((facts.rows, facts.urls, facts.lengths))
            digests += block.documents.column("digest").to_pylist()
        rows, urls, lengths = zip(*parts, strict=True)
        facts = DocumentFacts(
            np.concatenate(rows),
            pa.concat_arrays(urls),
            np.concatenate(lengths),
            np.concatenate(counts).take,
        )
        return cls(block.stop, dict(zip(facts.rows.tolist(), digests, strict=True)), facts)


@dataclass
class ComponentFile(ABC):
    """One shard's file. Every method may raise Damage."""

    file: IO[bytes] | None  # None where the source has none
    shard: Shard
    columns: Collection[str] = ()  # all that the job needs, of any component
    sort: bool = False
    is_computed: bool = False  # whether a step will fill in the rows that the file lacks
    is_unread: bool = False  # whether the file may exist, and was not requested

    def __post_init__(self) -> None:
        self.open()

    @abstractmethod
    def open(self) -> None:
        """Prepare to read. A small file may be read whole here."""

    @abstractmethod
    def join(self, rows: Rows, stop: int, tally: Tally) -> Rows:
        """The rows with this component's columns. No row before `stop` comes again."""

    @abstractmethod
    def finish(self, document_lines: int | None, tally: Tally) -> None:
        """Check the rest of the file, after the last `join`."""

    @abstractmethod
    def check(self, documents: CheckedDocuments | None) -> None:
        """Check the whole file without joining it, and against the documents if they are known."""


_BATCH_ROWS = 8192
# With a buffer, a column is read page by page. Without one, all of it is first copied to memory.
_BUFFER_BYTES = 1 << 16


def parquet_batches(file: IO[bytes], path: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    file.seek(0)
    if file.read(4) != b"PAR1":
        raise wrong_start(file, "parquet", path)
    file.seek(-4, io.SEEK_END)
    if file.read() != b"PAR1":
        raise Damage("a parquet file that is truncated, or has junk after its end", path)
    try:
        parquet = pq.ParquetFile(
            file, page_checksum_verification=True, pre_buffer=False, buffer_size=_BUFFER_BYTES
        )
        groups = [parquet.metadata.row_group(n) for n in range(parquet.metadata.num_row_groups)]
        rows = parquet.metadata.num_rows
        if rows > MAX_ROWS or sum(group.total_byte_size for group in groups) > MAX_FILE_BYTES:
            limit = f"past the limit of {MAX_ROWS:,} rows or {MAX_FILE_BYTES >> 30} GiB inflated"
            raise Damage(limit, path, final=True)
        if absent := [name for name in columns if name not in parquet.schema_arrow.names]:
            raise Damage(f"has the wrong columns: no {', '.join(absent)}", path)
        for batch in parquet.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            batch.validate(full=True)
            rows -= len(batch)
            yield batch
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        cause = " ".join(str(error).split())[:160].rstrip(".")
        raise Damage(f"a damaged parquet file ({cause})", path) from None
    if rows:
        raise Damage("a damaged parquet file (its rows do not add up)", path)


def text_column(batch: pa.RecordBatch, name: str, path: str) -> list[str]:
    values: list[str] = batch.column(name).to_pylist()
    if set(map(type, values)) - {str}:
        raise Damage(f"has the wrong columns: {name} is not all text", path)
    return values


def _rows_in(batch: pa.RecordBatch, name: str, shard: Shard, path: str) -> Ints:
    """The row numbers in a column of ids."""
    rows = rows_if_sound(batch.column(name), shard)
    return rows_of(text_column(batch, name, path), shard, path) if rows is None else rows


# Spans are 32 bits wide. These keep a block of signals below 2 GiB, even with the longest lines.
_SORTED_BLOCK, _MOST_HELD_BYTES = 8, 1 << 30


def signal_fields(columns: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in (WHOLE, *ALL_SIGNALS) if name in columns)


class SignalsFile(ComponentFile):
    """Hands out the signals of rising rows, holding about one block of lines at a time."""

    def open(self) -> None:
        self._fields = tuple(dict.fromkeys((*signal_fields(self.columns), *COMPARED)))
        self._lines = self.file and SignalLines(self.file, self.shard, self._fields)
        self._blocks: Iterator[tuple[Ints, JsonValues]] = iter(())
        if self._lines:
            self._blocks = _sorted(self._lines) if self.sort else iter(self._lines)
        self._rows: Ints = np.empty(0, np.int64)
        self._values = JsonValues.nulls(self._fields, 0)
        self._reached = -1
        self._unreadable = self._lines.unreadable if self._lines else set()

    def _advance(self) -> tuple[Ints, JsonValues] | None:
        if block := next(self._blocks, None):
            rows = block[0]
            if rows[0] <= self._reached or (rows[1:] <= rows[:-1]).any():
                raise OutOfOrder
            self._reached = int(rows[-1])
        return block

    def join(self, rows: Rows, stop: int, tally: Tally) -> Rows:
        blocks, size = [(self._rows, self._values)], 0
        while self._reached < stop - 1 and (block := self._advance()):
            blocks.append(block)
            if (size := size + len(block[1].block)) > _MOST_HELD_BYTES:
                limit = f"{_MOST_HELD_BYTES >> 30} GiB of signals for 2 MB of documents"
                raise past_limit(limit, self.shard.path(SIGNALS))
        held, values = self._rows, self._values
        if len(blocks) > 1:
            held = np.concatenate([numbers for numbers, _ in blocks])
            values = JsonValues.joined([part for _, part in blocks])
        places, end = held.searchsorted(rows.numbers), held.searchsorted(stop)
        self._rows, self._values = held[end:], values[end:]
        present = np.append(held, -1)[places] == rows.numbers
        spans = JsonValues.nulls(self._fields, len(rows)).spans
        spans[present] = values.spans[places[present]]
        values = replace(values, spans=spans)
        if self._lines and rows.documents:
            check_agreement(rows.numbers, rows.documents, values, self.shard)
        scores = JsonScores(present, self.shard.path(SIGNALS), values, self._unreadable)
        if self.shard.has(SIGNALS) and not self.is_computed:
            tally.gaps["rows_without_signals"] += len(rows) - int(scores.present.sum())
        return replace(rows, scores=scores)

    def finish(self, document_lines: int | None, tally: Tally) -> None:
        if not self._lines:
            return
        while self._advance():
            pass
        check_within(self._lines.last_row, document_lines, self.shard, SIGNALS)
        tally.gaps["bad_signal_lines"] += self._lines.bad_lines
        tally.gaps["unreadable_signals"] += len(self._unreadable)

    def check(self, documents: CheckedDocuments | None) -> None:
        for rows, values in self._blocks:
            if documents:
                known = documents.facts.rows
                is_known = np.isin(rows, known)
                facts = documents.facts.take(known.searchsorted(rows[is_known]))
                facts.check(values[is_known], self.shard)
        if documents:
            self.finish(documents.lines, Tally())


def rows_from_signals(
    file: IO[bytes], shard: Shard, columns: Collection[str], tally: Tally
) -> Iterator[Rows]:
    """The rows that have signals, without their documents, in the file's order."""
    fields = signal_fields(columns) + (("source_domain",) if "source_domain" in columns else ())
    lines = SignalLines(file, shard, fields)
    for numbers, values in lines:
        scores = JsonScores(np.ones(len(numbers), bool), lines.path, values, lines.unreadable)
        rows = Rows(shard, numbers, None, scores)
        if "source_domain" in fields:
            rows = rows.with_column("source_domain", strings_in(values, "source_domain"))
        yield rows
    tally.gaps["bad_signal_lines"] += lines.bad_lines
    tally.gaps["unreadable_signals"] += len(lines.unreadable)


def _sorted(lines: SignalLines) -> Iterator[tuple[Ints, JsonValues]]:
    """The same blocks in row order, by way of a temporary file."""
    with temporary_file() as spill, scratch_errors():
        places = []
        for rows, values in lines:
            for row, *cells in zip(rows.tolist(), *map(values.raw, lines.fields), strict=True):
                record = msgspec.msgpack.encode(cells)
                places.append((row, spill.tell(), spill.write(record)))
        places.sort()
        for start in range(0, len(places), _SORTED_BLOCK):
            block, records = places[start : start + _SORTED_BLOCK], []
            for _, offset, length in block:
                spill.seek(offset)
                records.append(msgspec.msgpack.decode(spill.read(length)))
            columns = dict(zip(lines.fields, zip(*records, strict=True), strict=True))
            yield np.array([place[0] for place in block]), JsonValues.of(columns, len(block))


class DuplicatesFile(ComponentFile):
    """`digests` has the rows that are listed as duplicates, each with the digest it should have."""

    def open(self) -> None:
        self.digests: dict[int, str] = {}
        if self.file is None:
            return
        shard, path = self.shard, self.shard.path(DUPLICATES)
        for batch in parquet_batches(self.file, path, ("shard_id", "doc_id", "digest")):
            rows = rows_of(text_column(batch, "doc_id", path), shard, path).tolist()
            if set(text_column(batch, "shard_id", path)) - {shard.id_prefix.rstrip("/")}:
                raise Damage("holds the shard_id of another shard", path)
            expected = len(self.digests) + len(rows)
            self.digests.update(zip(rows, text_column(batch, "digest", path), strict=True))
            # An altered byte can turn one id into another that is listed too.
            if len(self.digests) != expected:
                raise Damage("lists an id twice", path)

    def join(self, rows: Rows, stop: int, tally: Tally) -> Rows:
        if self.is_unread or not self.shard.has(DUPLICATES):
            return rows.with_column("is_duplicate", pa.nulls(len(rows), pa.bool_()))
        numbers = rows.numbers.tolist()
        marks = np.fromiter(map(self.digests.__contains__, numbers), bool, len(rows))
        if rows.documents is not None and marks.any():
            digests = rows.documents.take(np.flatnonzero(marks)).column("digest").to_pylist()
            self._compare(zip(rows.numbers[marks].tolist(), digests, strict=True))
        return rows.with_column("is_duplicate", arrays.booleans(marks))

    def finish(self, document_lines: int | None, tally: Tally) -> None:
        check_within(max(self.digests, default=-1), document_lines, self.shard, DUPLICATES)

    def check(self, documents: CheckedDocuments | None) -> None:
        if documents:
            self.finish(documents.lines, Tally())
            digests = documents.digests
            self._compare((row, digests[row]) for row in self.digests if row in digests)

    def _compare(self, documents: Iterable[tuple[int, str]]) -> None:
        """Parquet has no checksum, so the digest is what exposes an altered id."""
        for row, digest in documents:
            listed = self.digests[row]
            if listed != digest and listed.removeprefix("sha1:") != digest.removeprefix("sha1:"):
                raise disagreement(self.shard, DUPLICATES, f"row {row} has another digest")


BANDS_TYPE = pa.list_(pa.binary())


class MinhashFile(ComponentFile):
    """A bands column is null for a row that the file lacks, and empty for one with no signature.

    All four similarities are checked, whichever is needed.
    """

    def open(self) -> None:
        path = self.shard.path(MINHASH)
        stored = {similarity: f"signature_sim{similarity}" for similarity in BANDS}
        wanted = [similarity for similarity in BANDS if bands_column(similarity) in self.columns]
        parts = {similarity: [pa.nulls(0, BANDS_TYPE)] for similarity in wanted}
        found = [np.empty(0, np.int64)]
        if self.file:
            for batch in parquet_batches(self.file, path, ["id", *stored.values()]):
                found.append(_rows_in(batch, "id", self.shard, path))
                for similarity, name in stored.items():
                    bands = _bands(batch.column(name), name, BANDS[similarity], path)
                    if similarity in wanted:
                        parts[similarity].append(bands)
        self.bands = {bands_column(key): pa.concat_arrays(parts[key]) for key in wanted}
        self.numbers = np.concatenate(found)
        self._order = np.argsort(self.numbers, kind="stable")
        self._sorted = self.numbers[self._order]
        if self.file and not len(self.numbers):
            raise Damage("has no rows", path)
        if (self._sorted[1:] == self._sorted[:-1]).any():
            raise Damage("lists an id twice", path)

    def join(self, rows: Rows, stop: int, tally: Tally) -> Rows:
        places = self._sorted.searchsorted(rows.numbers)
        present = np.append(self._sorted, -1)[places] == rows.numbers
        positions = arrays.numbers(np.append(self._order, 0)[places], present)
        for name, bands in self.bands.items():
            rows = rows.with_column(name, bands.take(positions))
        return rows

    def finish(self, document_lines: int | None, tally: Tally) -> None:
        check_within(int(self.numbers.max(initial=-1)), document_lines, self.shard, MINHASH)

    def check(self, documents: CheckedDocuments | None) -> None:
        if documents:
            self.finish(documents.lines, Tally())


def _bands(column: pa.Array, name: str, count: int, path: str) -> pa.Array:
    if column.null_count == len(column):
        column = pa.nulls(len(column), BANDS_TYPE)
    elif column.type != BANDS_TYPE:
        try:
            column = column.cast(BANDS_TYPE)
        except pa.ArrowException:
            raise Damage(f"has the wrong columns: {name} is {column.type}", path) from None
    lengths = np.diff(arrays.as_numpy(column.offsets, np.int32)) * arrays.is_valid(column)
    bands = column.flatten()
    if bands.null_count or ((lengths != count) & (lengths != 0)).any():
        raise Damage(f"a signature in {name} does not have {count} band(s)", path)
    return arrays.lists(bands, np.append(0, np.cumsum(lengths)), None)


JOINED_FILES: dict[str, type[ComponentFile]] = {
    SIGNALS: SignalsFile,
    DUPLICATES: DuplicatesFile,
    MINHASH: MinhashFile,
}
