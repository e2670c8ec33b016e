"""A shard's minhash file."""

from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import BANDS, MINHASH, Shard
from rp2_utils.read.arrays import Ints, as_numpy
from rp2_utils.read.ids import rows_of
from rp2_utils.read.parquet import parquet_batches, text_column
from rp2_utils.transfer.damage import Damage


def read_minhash(
    file: IO[bytes], shard: Shard, similarities: Iterable[str]
) -> Iterator[tuple[Ints, list[tuple[Ints, pa.Array]]]]:
    """Blocks of all rows and, for each similarity, the rows that have bands with their bands."""
    path = shard.path(MINHASH)
    columns = {f"signature_sim{similarity}": BANDS[similarity] for similarity in similarities}
    seen = [np.empty(0, np.int64)]
    for batch in parquet_batches(file, path, ["id", *columns]):
        seen.append(rows := rows_of(text_column(batch, "id", path), shard, path))
        yield rows, [_bands(rows, batch, name, count, path) for name, count in columns.items()]
    rows = np.sort(np.concatenate(seen))
    if not len(rows):
        raise Damage("has no rows", path)
    if (rows[1:] == rows[:-1]).any():
        raise Damage("lists an id twice", path)


def _bands(
    rows: Ints, batch: pa.RecordBatch, name: str, count: int, path: str
) -> tuple[Ints, pa.Array]:
    column = batch.column(name)
    if column.null_count == len(column):
        return rows[:0], pa.nulls(0, pa.binary())
    if column.type != pa.list_(pa.binary()):
        try:
            column = column.cast(pa.list_(pa.binary()))
        except pa.ArrowException:
            raise Damage(f"has the wrong columns: {name} is {column.type}", path) from None
    lengths, bands = np.diff(as_numpy(column.offsets, np.int32)), column.flatten()
    if bands.null_count or ((lengths != count) & (lengths != 0)).any():
        raise Damage(f"a signature in {name} does not have {count} band(s)", path)
    return rows[lengths > 0], bands
