"""A build's first pass: each shard's rows go to the work folder, tokenised and counted."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import INPUT_IDS
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import Rp2Error, StorageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.request.freshness import FileEntry, entry_for
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.reader import Reader
from rp2_utils.run.staged import batch_writer, receipt_path, rows_path
from rp2_utils.steps.validation import IS_HELD_OUT, TRAIN, VALIDATION
from rp2_utils.transfer.folder import Folder

# The rows, tokens and bytes in memory of some documents, under those three names.
Size = dict[str, int]
_UNITS = ("rows", "tokens", "bytes")


def sizes_of(batch: pa.RecordBatch) -> dict[str, Ints]:
    """Each row's size in each unit. It depends on the row alone, and not on its batch."""
    ones = np.ones(len(batch), np.int64)
    sizes = {"rows": ones, "tokens": 0 * ones, "bytes": 8 * batch.num_columns * ones}
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if pa.types.is_string(column.type):
            sizes["bytes"] += np.diff(arrays.bytes_of(column)[1])
        elif pa.types.is_list(column.type):
            lengths = np.diff(arrays.as_numpy(column.offsets, np.int32)).astype(np.int64)
            item = column.type.value_type
            sizes["bytes"] += lengths * (item.bit_width // 8 if pa.types.is_primitive(item) else 8)
            if name == INPUT_IDS:
                sizes["tokens"] = lengths
    return sizes


def total_of(sizes: dict[str, Ints], chosen: Mask) -> Size:
    return {unit: int(sizes[unit][chosen].sum()) for unit in _UNITS}


def added(*sizes: Size) -> Size:
    return {unit: sum(size[unit] for size in sizes) for unit in _UNITS}


def in_split(batch: pa.RecordBatch, split: str) -> Mask:
    held_out = arrays.as_mask(batch.column(IS_HELD_OUT))
    return held_out if split == VALIDATION else ~held_out


@dataclass(frozen=True)
class Stager:
    reader: Reader
    folder: Folder
    compression: str | None

    def __call__(self, shard: Shard) -> Outcome[list[FileEntry]] | Rp2Error:
        """An error is returned, since it counts only if the budget turns out to need the shard."""
        try:
            return self._stage(shard)
        except StorageError:
            raise
        except Rp2Error as error:
            return error

    def _stage(self, shard: Shard) -> Outcome[list[FileEntry]]:
        self.folder.delete(receipt_path(shard))
        with self.folder.scratch() as file:
            outcome = self.reader.read_rows(shard, partial(self._write, file))
            if outcome.error:
                return Outcome(None, outcome.tally, outcome.error)
            self.folder.put(rows_path(shard), file)
        entry = entry_for(self.folder, rows_path(shard)) | {"splits": outcome.value}
        return Outcome([entry], outcome.tally, None, outcome.inputs)

    def _write(self, file: IO[bytes], blocks: Iterator[Rows], tally: Tally) -> dict[str, Size]:
        totals, schema = {TRAIN: added(), VALIDATION: added()}, self.reader.schema
        file.truncate(file.seek(0))
        with batch_writer(file, schema, self.compression) as writer:
            for rows in blocks:
                writer.write_batch(batch := rows.to_batch(schema))
                sizes = sizes_of(batch)
                for split, total in totals.items():
                    totals[split] = added(total, total_of(sizes, in_split(batch, split)))
        return totals
