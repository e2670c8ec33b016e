"""The sizes of a build's staged rows, in rows, tokens and bytes."""

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import INPUT_IDS
from rp2_utils.corpus.shard import Shard
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.run.records import FileEntry
from rp2_utils.run.staging import Notes, rows_path
from rp2_utils.steps.validation import IS_HELD_OUT, TRAIN, VALIDATION
from rp2_utils.storage.folder import Folder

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


class SplitSizes(Notes[dict[str, Size]]):
    """How much a staged shard gives to each split. It is kept in the entry of the rows' file."""

    def paths(self, shard: Shard) -> list[str]:
        return [rows_path(shard)]

    def of_batch(self, rows: Rows, batch: pa.RecordBatch, tally: Tally) -> dict[str, Size]:
        sizes = sizes_of(batch)
        return {split: total_of(sizes, in_split(batch, split)) for split in (TRAIN, VALIDATION)}

    def save(self, folder: Folder, shard: Shard, notes: list[dict[str, Size]]) -> list[FileEntry]:
        splits = {split: added(*(one[split] for one in notes)) for split in (TRAIN, VALIDATION)}
        return [FileEntry.of(folder, rows_path(shard), splits=splits)]
