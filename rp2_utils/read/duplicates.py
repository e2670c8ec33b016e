"""A shard's duplicates file."""

from collections.abc import Iterable, Mapping

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import DUPLICATES
from rp2_utils.read import arrays
from rp2_utils.read.component import ComponentFile
from rp2_utils.read.ids import check_within, disagreement, rows_of
from rp2_utils.read.parquet import parquet_batches, text_column
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.storage.damage import Damage


class DuplicatesFile(ComponentFile):
    """`digests` has the rows that are listed as duplicates, each with the digest it should have."""

    def open(self) -> None:
        self.digests: dict[int, str] = {}
        if self.file is None:
            return
        shard, path = self.shard, self.shard.path(DUPLICATES)
        for batch in parquet_batches(self.file, path, ("shard_id", "doc_id", "digest")):
            rows = rows_of(text_column(batch, "doc_id", path), shard, path).tolist()
            if set(text_column(batch, "shard_id", path)) - {shard.id_prefix.rstrip("/")}:
                raise Damage("holds the shard_id of another shard", path)
            expected = len(self.digests) + len(rows)
            self.digests.update(zip(rows, text_column(batch, "digest", path), strict=True))
            # An altered byte can turn one id into another that is listed too.
            if len(self.digests) != expected:
                raise Damage("lists an id twice", path)

    def join(self, rows: Rows, stop: int, tally: Tally) -> Rows:
        if self.is_unread or not self.shard.has(DUPLICATES):
            return rows.with_column("is_duplicate", pa.nulls(len(rows), pa.bool_()))
        numbers = rows.numbers.tolist()
        marks = np.fromiter(map(self.digests.__contains__, numbers), bool, len(rows))
        if (documents := rows.documents) is not None:
            listed = np.flatnonzero(marks).tolist()
            self._compare((numbers[place], documents[place].digest) for place in listed)
        return rows.with_column("is_duplicate", arrays.booleans(marks))

    def finish(self, document_lines: int | None, tally: Tally) -> None:
        check_within(self.check_alone(), document_lines, self.shard, DUPLICATES)

    def check_alone(self) -> int:
        return max(self.digests, default=-1)

    def check_digests(self, digests: Mapping[int, str]) -> None:
        self._compare((row, digests[row]) for row in self.digests if row in digests)

    def _compare(self, documents: Iterable[tuple[int, str]]) -> None:
        """Parquet has no checksum, so the digest is what exposes an altered id."""
        for row, digest in documents:
            if self.digests[row].removeprefix("sha1:") != digest.removeprefix("sha1:"):
                raise disagreement(self.shard, DUPLICATES, f"row {row} has another digest")
