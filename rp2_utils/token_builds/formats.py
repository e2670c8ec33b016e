"""The formats of a build. A token format is all ids end to end, with an index or a header."""

import io
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from rp2_utils.corpus.columns import INPUT_IDS
from rp2_utils.dest.writers import GzippedJsonLines, ParquetForRanks, Writer
from rp2_utils.errors import UsageError
from rp2_utils.read.arrays import Ints, as_numpy
from rp2_utils.stored.settings import Settings

# The header of Megatron's index: the magic, the version, the type of the ids, and the lengths of
# its arrays.
HEADER = struct.Struct("<9sQBQQ")
MAGIC, VERSION = b"MMIDIDX\0\0", 1
_TYPE_CODES = {2: 8, 4: 4}  # Megatron's codes for uint16 and int32, by bytes per token
# An index is written in pieces of this many documents, so that memory does not grow with the file.
_PIECE = 1 << 16

LLMC = "llmc"
# llm.c's header is 256 int32: a magic number, a version, the number of tokens, and zeros.
LLMC_HEADER = struct.Struct("<3i1012x")
LLMC_STARTS = {2: (20240520, 1), 4: (20240801, 7)}  # the first two, by bytes per token
MOST_LLMC_TOKENS = 2**31 - 1


class Megatron(Writer):
    """Megatron-LM's indexed dataset. The index has each document's length and first byte."""

    suffixes = (".bin", ".idx")
    holds_tokens_alone = True

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        tokens, index = files
        count, width = 0, token_bytes(schema)
        index.seek(HEADER.size)
        for lengths in write_tokens(batches, schema, tokens):
            index.write(lengths.astype("<i4").data)
            count += len(lengths)
        index.seek(0)
        index.write(HEADER.pack(MAGIC, VERSION, _TYPE_CODES[width], count, count + 1))
        offset = 0
        for first in range(0, count, _PIECE):
            index.seek(HEADER.size + 4 * first)
            piece = np.frombuffer(index.read(4 * min(_PIECE, count - first)), "<i4")
            sizes = piece.astype(np.int64) * width
            index.seek(0, io.SEEK_END)
            index.write((offset + np.cumsum(sizes) - sizes).astype("<i8").data)
            offset += int(sizes.sum())
        for first in range(0, count + 1, _PIECE):
            index.write(np.arange(first, min(first + _PIECE, count + 1), dtype="<i8").data)


class Nanotron(Writer):
    """The format that nanotron and datatrove read. The index has where each document ends."""

    suffixes = (".ds", ".ds.index", ".ds.metadata")
    holds_tokens_alone = True

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        tokens, index, metadata = files
        name, count = schema.metadata[Settings.tokenizer_name.encode()].decode(), 0
        for lengths in write_tokens(batches, schema, tokens):
            index.write((count + np.cumsum(lengths)).astype("<u8").data)
            count += int(lengths.sum())
        lines = [f"{name}|{token_bytes(schema)}", str(count), tqdm.format_sizeof(count, "T")]
        metadata.write("\n".join(lines).encode())


class Llmc(Writer):
    """The format of llm.c and modded-nanogpt. A document's last token is put before it."""

    suffixes = (".bin",)
    holds_tokens_alone = True

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        [file], count, width = files, 0, token_bytes(schema)
        file.seek(LLMC_HEADER.size)
        for batch in batches:
            ids = as_numpy(batch.column(INPUT_IDS).flatten(), f"<u{width}")
            if (count := count + len(ids)) > MOST_LLMC_TOKENS:
                raise UsageError(
                    f"an llmc file would get more than the {MOST_LLMC_TOKENS:,} tokens that its "
                    "header can count, since very long documents make the files uneven. Pass a "
                    "smaller file_size (--file-size): a rerun reuses the shards that were read."
                )
            # All documents end with the same token, so moving the last one moves them all.
            file.write(ids[-1:].data)
            file.write(ids[:-1].data)
        file.seek(0)
        file.write(LLMC_HEADER.pack(*LLMC_STARTS[width], count))


BUILD_FORMATS: dict[str, Writer] = {
    "megatron": Megatron(),
    "nanotron": Nanotron(),
    LLMC: Llmc(),
    "parquet": ParquetForRanks(),
    "jsonl": GzippedJsonLines(),
}


def write_tokens(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema, file: IO[bytes]
) -> Iterator[Ints]:
    """Write all ids end to end. For each batch, yields its documents' numbers of tokens."""
    for batch in batches:
        column = batch.column(INPUT_IDS)
        file.write(as_numpy(column.flatten(), f"<u{token_bytes(schema)}").data)
        yield np.diff(as_numpy(column.offsets, np.int32)).astype(np.int64)


def token_bytes(schema: pa.Schema) -> int:
    return int(schema.field(INPUT_IDS).type.value_type.bit_width) // 8
