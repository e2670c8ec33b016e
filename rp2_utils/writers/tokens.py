"""What the two token formats share: all ids end to end, and an index of the documents."""

from collections.abc import Iterable
from typing import IO

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import INPUT_IDS
from rp2_utils.read.arrays import Ints, as_numpy


def token_bytes(schema: pa.Schema) -> int:
    return int(schema.field(INPUT_IDS).type.value_type.bit_width) // 8


def write_tokens(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> Ints:
    """Returns each document's number of tokens."""
    lengths = [np.empty(0, np.int32)]
    for batch in batches:
        column = batch.column(INPUT_IDS)
        file.write(as_numpy(column.flatten(), f"<u{token_bytes(schema)}").data)
        lengths.append(np.diff(as_numpy(column.offsets, np.int32)))
    return np.concatenate(lengths, dtype=np.int64)
