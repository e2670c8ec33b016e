"""The `.ds` files that nanotron reads through datatrove's `DatatroveFolderDataset`."""

from collections.abc import Iterable, Sequence
from typing import IO

import numpy as np
import pyarrow as pa
from tqdm import tqdm

from rp2_utils.writers.tokens import token_bytes, write_tokens
from rp2_utils.writers.writer import Writer


class Nanotron(Writer):
    suffixes = (".ds", ".ds.index", ".ds.metadata")
    holds_tokens_alone = True

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        tokens, index, metadata = files
        ends = np.cumsum(write_tokens(batches, schema, tokens))
        index.write(ends.astype("<u8").data)
        name, count = schema.metadata[b"tokenizer_name"].decode(), int(ends[-1])
        lines = [f"{name}|{token_bytes(schema)}", str(count), tqdm.format_sizeof(count, "T")]
        metadata.write("\n".join(lines).encode())
