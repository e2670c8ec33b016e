"""One split of one part: its files as a single run of tokens, and the documents in it."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rp2_utils.blends.files import Expected, Files, Recent
from rp2_utils.blends.token_files import MASK_SUFFIX, StartOf, TokenFile
from rp2_utils.errors import CorruptFileError
from rp2_utils.read.arrays import Ints

# For so many files of ids, the parsed footer is kept.
_MOST_ID_FILES = 16


class Piece(NamedTuple):
    """The part of a document that lies in some range of the split's tokens."""

    file: TokenFile
    # The document's place in its file.
    number: int
    # These count from the start of the range.
    start: int
    stop: int


def _pieces(file: TokenFile, low: int, high: int, shift: int, start_of: StartOf) -> list[Piece]:
    """The pieces in a file's tokens from `low` up to `high`, with `shift` added to their places."""
    pieces = []
    number = bisect_right(range(file.documents), low, key=start_of) - 1
    while low < high:
        end = min(start_of(number + 1), high) if number + 1 < file.documents else high
        if end > low:  # another tool may store an empty document
            pieces.append(Piece(file, number, low + shift, end + shift))
        low, number = max(low, end), number + 1
    return pieces


class Split:
    def __init__(
        self, files: Files, token_files: Sequence[TokenFile], ids: dict[str, Expected]
    ) -> None:
        """`ids` are a build's files of ids. Training does without them, so they are opened late."""
        self.files, self.token_files, self._ids = files, token_files, ids
        # The place of each file's first token, and then the number of tokens.
        self.starts = list(accumulate((one.tokens for one in token_files), initial=0))
        self._id_files = Recent[tuple[Any, list[int]]](_MOST_ID_FILES)

    @property
    def tokens(self) -> int:
        return self.starts[-1]

    def read(self, start: int, stop: int) -> Ints:
        found = []
        for file, _, low, high in self._ranges(start, stop):
            width = file.dtype.itemsize
            found.append(self.files.read(file.path, low * width, high * width).view(file.dtype))
        return np.concatenate(found, dtype=np.int64)

    def without_loss(self, start: int, stop: int) -> NDArray[np.bool]:
        """Which of these tokens the files' loss masks leave out. The files must have masks."""
        ranges = self._ranges(start, stop)
        masks = [
            self.files.read(file.path + MASK_SUFFIX, low, high) for file, _, low, high in ranges
        ]
        return np.concatenate(masks) == 0  # type: ignore[no-any-return]

    def pieces(self, start: int, stop: int) -> Iterator[Piece]:
        """The documents that have tokens from `start` up to `stop`, in their order."""
        for file, offset, low, high in self._ranges(start, stop):
            yield from file.search_index(
                self.files, partial(_pieces, file, low, high, offset - start)
            )

    def _ranges(self, start: int, stop: int) -> Iterator[tuple[TokenFile, int, int, int]]:
        """Each file with some of these tokens, its first token's place, and the range within it."""
        number = bisect_right(self.starts, start) - 1
        while (offset := self.starts[number]) < stop:
            file = self.token_files[number]
            yield file, offset, max(start - offset, 0), min(stop - offset, file.tokens)
            number += 1

    def ids(self, file: TokenFile, first: int, stop: int) -> list[dict[str, str | None]]:
        """The `doc_id` and `url` of a file's documents from `first` up to `stop`."""
        import pyarrow as pa

        unknown = dict.fromkeys(("doc_id", "url"))
        if not self._ids:
            return [unknown] * (stop - first)
        path = f"ids/{file.stem}.parquet"
        self.files.read(file.path, 0, 1)  # raises if another build has taken this one's place
        try:
            parquet, starts = self._id_files.get(path, lambda: self._open_ids(path))
            groups = range(bisect_right(starts, first) - 1, bisect_right(starts, stop - 1))
            columns = [name for name in parquet.schema_arrow.names if name in unknown]
            table = parquet.read_row_groups(groups, columns, use_threads=False)
        except (pa.ArrowException, OSError) as error:
            cause = f"it cannot be read ({error}). Run the same build again to restore it."
            raise CorruptFileError.about(f"{self.files.store.label}/{path}", cause) from None
        rows = table.slice(first - starts[groups[0]], stop - first).to_pylist()
        return [unknown | row for row in rows]

    def _open_ids(self, path: str) -> tuple[Any, list[int]]:
        """The parquet file, and the first document of each of its row groups."""
        import pyarrow.parquet as pq

        file = Files.open(self.files.store, {path: self._ids[path]}).as_file(path)
        parquet = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=True)
        groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        return parquet, list(accumulate((group.num_rows for group in groups), initial=0))
