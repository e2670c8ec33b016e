"""A shard's duplicates file."""

from collections.abc import Sequence
from typing import IO

import numpy as np

from rp2_utils.corpus.shard import DUPLICATES, Shard
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.ids import check_within, disagreement, rows_of
from rp2_utils.read.parquet import parquet_batches, text_column
from rp2_utils.transfer.damage import Damage


class Duplicates:
    """The rows that are listed as duplicates, each with the digest that it should have."""

    def __init__(self, file: IO[bytes] | None, shard: Shard) -> None:
        self.shard = shard
        self.digests: dict[int, str] = {}
        path = shard.path(DUPLICATES)
        for batch in parquet_batches(file, path, ("shard_id", "doc_id", "digest")) if file else ():
            rows = rows_of(text_column(batch, "doc_id", path), shard, path).tolist()
            if set(text_column(batch, "shard_id", path)) - {shard.id_prefix.rstrip("/")}:
                raise Damage("holds the shard_id of another shard", path)
            expected = len(self.digests) + len(rows)
            self.digests.update(zip(rows, text_column(batch, "digest", path), strict=True))
            # An altered byte can turn one id into another that is listed too.
            if len(self.digests) != expected:
                raise Damage("lists an id twice", path)

    def mark(self, rows: Ints) -> Mask:
        return np.fromiter(map(self.digests.__contains__, rows.tolist()), bool, len(rows))

    def check_digests(self, rows: Ints, digests: Sequence[str]) -> None:
        """Parquet has no checksum, so the digest is what exposes an altered id."""
        for row, digest in zip(rows.tolist(), digests, strict=True):
            listed = self.digests.get(row)
            if listed is not None and listed.removeprefix("sha1:") != digest.removeprefix("sha1:"):
                raise disagreement(self.shard, DUPLICATES, f"row {row} has another digest")

    def check_end(self, lines: int) -> None:
        check_within(max(self.digests, default=-1), lines, self.shard, DUPLICATES)
