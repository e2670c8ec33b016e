"""Writing rows to files: the interface of a format, and the parquet and JSON lines formats."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from rp2_utils.corpus.columns import TEXT, TEXT_ALIAS
from rp2_utils.options import values
from rp2_utils.options.parsed import parse_value
from rp2_utils.read.arrays import value_bytes

_ROW_GROUP_BYTES, _ROW_GROUP_ROWS = 16 << 20, 1000
# Nearly every value in these columns is different, so a dictionary would only cost time.
_UNIQUE = (TEXT, TEXT_ALIAS, "doc_id", "meta", "quality_signals", "url", "title", "digest")
_NO_STATISTICS = (TEXT, TEXT_ALIAS, "meta", "quality_signals")


class Writer(ABC):
    """Writes some rows as one file, or as a few files that belong together."""

    # The end of each file's name.
    suffixes: tuple[str, ...]
    # True for a token format. Its batches have only `input_ids`, and a build writes the documents'
    # ids to a file of their own.
    holds_tokens_alone = False
    # Ends the name of the work that writes a build's files, so that earlier files are not reused.
    work_suffix = ""

    @abstractmethod
    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        """Fill an empty file for each suffix. The same batches must give the same bytes."""


class Parquet(Writer):
    suffixes = (".parquet",)

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        with pq.ParquetWriter(
            files[0],
            schema,
            compression="zstd",
            use_dictionary=[name for name in schema.names if name not in _UNIQUE],
            write_statistics=[name for name in schema.names if name not in _NO_STATISTICS],
        ) as writer:
            for group in self.row_groups(batches):
                writer.write_table(group)
                del group  # or it would stay in memory while the next is gathered

    def row_groups(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        held: list[pa.RecordBatch] = []
        size = 0
        for batch in batches:
            held.append(batch)
            if (size := size + batch.get_total_buffer_size()) >= _ROW_GROUP_BYTES:
                yield pa.Table.from_batches(held)
                held, size = [], 0
        if held:
            yield pa.Table.from_batches(held)


class ParquetForRanks(Parquet):
    """Row groups that a trainer can deal out to its ranks: 1,000 rows, or fewer if they are large.

    They are cut by the rows' values, so the bytes do not depend on how a batch was allocated.
    """

    work_suffix = f"-{_ROW_GROUP_ROWS}-rows"

    def row_groups(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        held: list[pa.RecordBatch] = []
        rows = size = 0
        for batch in batches:
            sizes, start = np.sum(list(map(value_bytes, batch.columns)), axis=0), 0
            while start < len(batch):
                totals = size + np.cumsum(sizes[start : start + _ROW_GROUP_ROWS - rows])
                count = min(len(totals), int(totals.searchsorted(_ROW_GROUP_BYTES)) + 1)
                held.append(batch.slice(start, count))
                start, rows, size = start + count, rows + count, int(totals[count - 1])
                if rows == _ROW_GROUP_ROWS or size >= _ROW_GROUP_BYTES:
                    yield pa.Table.from_batches(held)
                    held, rows, size = [], 0, 0
        if held:
            yield pa.Table.from_batches(held)


class JsonLines(Writer):
    suffixes: tuple[str, ...] = (".jsonl",)

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        encoder = msgspec.json.Encoder()
        for batch in batches:
            files[0].write(encoder.encode_lines(batch.to_pylist()))


class GzippedJsonLines(JsonLines):
    suffixes = (".jsonl.gz",)

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        with igzip.IGzipFile("", "wb", fileobj=files[0], mtime=0) as compressed:
            super().write(batches, schema, [compressed])


def format_named(written: str, formats: Mapping[str, Writer]) -> str:
    """The name of the format that the user typed, which must be one of `formats`."""
    return str(parse_value("format", written, values.choice(*formats)))
