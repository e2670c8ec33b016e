"""Reading a parquet file that may be damaged. Its magic numbers prove nothing."""

import io
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.storage.damage import Damage, wrong_start
from rp2_utils.storage.source import MAX_FILE_BYTES, MAX_ROWS

_BATCH_ROWS = 8192


def parquet_batches(file: IO[bytes], path: str, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    file.seek(0)
    if file.read(4) != b"PAR1":
        raise wrong_start(file, "parquet", path)
    file.seek(-4, io.SEEK_END)
    if file.read() != b"PAR1":
        raise Damage("a parquet file that is truncated, or has junk after its end", path)
    try:
        parquet = pq.ParquetFile(file, page_checksum_verification=True, pre_buffer=False)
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
