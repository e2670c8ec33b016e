"""The `.bin` and `.idx` pair that Megatron's `IndexedDataset` reads. A document is a sequence."""

import struct
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np
import pyarrow as pa

from rp2_utils.writers.tokens import token_bytes, write_tokens
from rp2_utils.writers.writer import Writer

# The magic, the version, the type of the ids, and the lengths of the index's arrays.
HEADER = struct.Struct("<9sQBQQ")
_MAGIC, _VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {2: 8, 4: 4}  # by bytes: uint16 and int32


class Megatron(Writer):
    suffixes = (".bin", ".idx")
    holds_tokens_alone = True

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        tokens, index = files
        lengths, width = write_tokens(batches, schema, tokens), token_bytes(schema)
        count = len(lengths)
        index.write(HEADER.pack(_MAGIC, _VERSION, _TYPE_CODES[width], count, count + 1))
        index.write(lengths.astype("<i4").data)
        index.write(((np.cumsum(lengths) - lengths) * width).astype("<i8").data)
        index.write(np.arange(count + 1, dtype="<i8").data)
