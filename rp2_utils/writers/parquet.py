"""Parquet, with zstd."""

from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.writers.writer import Writer

_ROW_GROUP_BYTES = 16 << 20
# Nearly every value of these is different, so a dictionary would only cost time.
_UNIQUE = ("raw_content", "doc_id", "meta", "quality_signals", "url", "title", "digest")
_NO_STATISTICS = ("raw_content", "meta", "quality_signals")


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


class ParquetByBatch(Parquet):
    """Each batch is a row group, so that the bytes do not depend on how a batch was allocated."""

    def row_groups(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
        return (pa.Table.from_batches([batch]) for batch in batches)
