"""JSON lines."""

from collections.abc import Iterable, Sequence
from typing import IO

import msgspec
import pyarrow as pa
from isal import igzip

from rp2_utils.writers.writer import Writer


class JsonLines(Writer):
    suffixes: tuple[str, ...] = (".jsonl",)

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        encoder = msgspec.json.Encoder()
        for batch in batches:
            files[0].write(encoder.encode_lines(batch.to_pylist()))


class GzippedJsonLines(JsonLines):
    suffixes = (".jsonl.gz",)

    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        with igzip.IGzipFile("", "wb", fileobj=files[0], mtime=0) as compressed:
            super().write(batches, schema, [compressed])
