"""The formats of a build. A token format is all ids end to end, and an index of the documents."""

import struct
from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from rp2_utils.corpus.columns import INPUT_IDS
from rp2_utils.dest.writers import GzippedJsonLines, ParquetForRanks, Writer
from rp2_utils.read.arrays import Ints, as_numpy
from rp2_utils.stored.settings import Settings

# The header of Megatron's index: the magic, the version, the type of the ids, and the lengths of
# its arrays.
HEADER = struct.Struct("<9sQBQQ")
MAGIC, VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {2: 8, 4: 4}  # Megatron's codes for uint16 and int32, by bytes per token


class Megatron(Writer):
    """Megatron-LM's indexed dataset. The index has each document's length and first byte."""

    suffixes = (".bin", ".idx")
    holds_tokens_alone = True

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        tokens, index = files
        lengths, width = write_tokens(batches, schema, tokens), token_bytes(schema)
        count = len(lengths)
        index.write(HEADER.pack(MAGIC, VERSION, _TYPE_CODES[width], count, count + 1))
        index.write(lengths.astype("<i4").data)
        index.write(((np.cumsum(lengths) - lengths) * width).astype("<i8").data)
        index.write(np.arange(count + 1, dtype="<i8").data)


class Nanotron(Writer):
    """The format that nanotron and datatrove read. The index has where each document ends."""

    suffixes = (".ds", ".ds.index", ".ds.metadata")
    holds_tokens_alone = True

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        tokens, index, metadata = files
        ends = np.cumsum(write_tokens(batches, schema, tokens))
        index.write(ends.astype("<u8").data)
        name, count = schema.metadata[Settings.tokenizer_name.encode()].decode(), int(ends[-1])
        lines = [f"{name}|{token_bytes(schema)}", str(count), tqdm.format_sizeof(count, "T")]
        metadata.write("\n".join(lines).encode())


BUILD_FORMATS: dict[str, Writer] = {
    "megatron": Megatron(),
    "nanotron": Nanotron(),
    "parquet": ParquetForRanks(),
    "jsonl": GzippedJsonLines(),
}


def write_tokens(batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]) -> Ints:
    """Write all ids end to end, and return each document's number of tokens."""
    lengths = [np.empty(0, np.int32)]
    for batch in batches:
        column = batch.column(INPUT_IDS)
        file.write(as_numpy(column.flatten(), f"<u{token_bytes(schema)}").data)
        lengths.append(np.diff(as_numpy(column.offsets, np.int32)))
    return np.concatenate(lengths, dtype=np.int64)


def token_bytes(schema: pa.Schema) -> int:
    return int(schema.field(INPUT_IDS).type.value_type.bit_width) // 8
