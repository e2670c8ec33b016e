"""A shard's minhash file."""

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import BANDS, MINHASH, bands_column
from rp2_utils.read import arrays
from rp2_utils.read.component import ComponentFile
from rp2_utils.read.ids import check_within, rows_of
from rp2_utils.read.parquet import parquet_batches, text_column
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.storage.damage import Damage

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
                found.append(rows_of(text_column(batch, "id", path), self.shard, path))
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
        check_within(self.check_alone(), document_lines, self.shard, MINHASH)

    def check_alone(self) -> int:
        return int(self.numbers.max(initial=-1))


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
