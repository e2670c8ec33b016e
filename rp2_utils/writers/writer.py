"""What every format offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import IO

import pyarrow as pa


class Writer(ABC):
    """Writes some rows as one file, or as a few files that belong together."""

    # The end of each file's name.
    suffixes: tuple[str, ...]
    # If so, its batches have only `input_ids`, and a build puts the documents' ids beside it.
    holds_tokens_alone = False

    @abstractmethod
    def write(
        self, batches: Iterable[pa.RecordBatch], schema: pa.Schema, files: Sequence[IO[bytes]]
    ) -> None:
        """Fill an empty file for each suffix. The same batches must give the same bytes."""
