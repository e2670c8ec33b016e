"""JSON lines."""

from collections.abc import Iterable, Sequence
from typing import IO

import msgspec
import pyarrow as pa

from rp2_utils.writers.writer import Writer


class JsonLines(Writer):
    suffixes = (".jsonl",)

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        encoder = msgspec.json.Encoder()
        for batch in batches:
            files[0].write(encoder.encode_lines(batch.to_pylist()))
