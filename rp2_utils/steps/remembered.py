"""What a pool remembers of the rows that it does not show as its source had them.

A takedown may name a row that the pool dropped, or one whose URL it masked, while the text is still
in the pool. So each shard has a file of such rows in `.rp2/`, and an index lists those files.
`exports.remembering` writes both.

A row of such a file is also a link if it has `stands_for`: whatever names its `digest` also names
that. A near-duplicate links to its cluster, and the cluster to its survivor. In a pool with no
digests, a row's digest links to our digest of the text that the pool holds.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Self

import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.columns import ROW
from rp2_utils.digests import digest_of
from rp2_utils.errors import MissingFileError, Rp2Error
from rp2_utils.read import arrays
from rp2_utils.read.export import ExportOrigin
from rp2_utils.steps.key_sets import KeySet
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.fetch import fetch_struct
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import Store, sha256_of
from rp2_utils.stored.codec import Damaged
from rp2_utils.stored.records import REMEMBERED_METADATA, RememberedFile, RememberedIndex

INDEX, FOLDER = f"{RECORDS}/remembered.json", f"{RECORDS}/remembered"
# It stands for a row that was dropped before near-dedupe, and whose cluster is thus not known.
UNCOMPARED = "uncompared"
SCHEMA = pa.schema(
    [
        (ROW, pa.int64()),  # with the file's shard, the row's id
        ("url_hash", pa.uint64()),  # null if the pool shows the URL, or never knew it
        ("digest", pa.string()),
        ("stands_for", pa.string()),
    ],
    REMEMBERED_METADATA,
)


def digest_of_data(checksums: bytes) -> str:
    """From the SHA-256 of each data file, in row order."""
    return hashlib.sha256(checksums).hexdigest()[:16]


@dataclass(frozen=True)
class Remembered:
    """All that a source remembers, since a row of any shard may have a copy in the selection."""

    store: Store
    index: RememberedIndex
    # Whether the pool is near-deduplicated, or is being so.
    meets_clusters: bool

    @classmethod
    def of(cls, origin: ExportOrigin, for_near_dedupe: bool = False) -> Self:
        index = stored_index(origin.source)
        if not index or index.data != digest_of_data(origin.checksums):
            index = _index_of_nothing(origin)
        return cls(origin.source, index, index.has_clusters or for_near_dedupe)

    @property
    def links(self) -> int:
        """The longest chain among those that `links_in` gives."""
        return max(self.index.links, int(any(map(self._is_uncompared, self.index.files))))

    def _is_uncompared(self, entry: RememberedFile) -> bool:
        return self.meets_clusters and entry.is_filtered

    def rows_in(self, entry: RememberedFile) -> Iterator[pa.RecordBatch]:
        with checked_copy(self.store, entry) as file:
            yield from pq.ParquetFile(file, pre_buffer=False).iter_batches(use_threads=False)

    def links_in(self, entry: RememberedFile) -> Iterator[tuple[pa.Array, pa.Array]]:
        """Digests, and what stands for each."""
        for rows in self.rows_in(entry):
            links = rows.filter(arrays.booleans(arrays.is_valid(rows.column("stands_for"))))
            yield links.column("digest"), links.column("stands_for")
            if self._is_uncompared(entry):
                digests = rows.column("digest").filter(rows.column(ROW).is_valid())
                yield digests, arrays.strings([UNCOMPARED] * len(digests))

    def standing_for(self, build: KeySet) -> KeySet | None:
        """All that stands for a digest of the build. None if the pool has no links."""
        linked = None
        files = [(one.sha256, self._is_uncompared(one)) for one in self.index.files]
        for hops in range(self.links):
            name = digest_of([build.name, hops, files])
            about = f"what {self.store.label} remembers of {build.about}"
            linked = KeySet(name, _Linked(self, (build, *filter(None, [linked]))), about)
        return linked


@dataclass(frozen=True)
class _Linked:
    """The keys that are one link away from those in some sets."""

    pool: Remembered
    sets: tuple[KeySet, ...]

    def __call__(self) -> Iterator[pa.Array]:
        for entry in self.pool.index.files:
            for digests, targets in self.pool.links_in(entry):
                for keys in self.sets:
                    yield targets.filter(arrays.booleans(keys.holds(digests)))


@contextmanager
def checked_copy(store: Store, entry: RememberedFile) -> Iterator[IO[bytes]]:
    try:
        file = local_copy(store, entry.path)
    except MissingFileError:
        raise _unusable(store, entry.path, "it is lost") from None
    with file:
        if sha256_of(file) != entry.sha256:
            raise _unusable(store, entry.path, "it is damaged")
        file.seek(0)
        yield file


class UnusableRecord(Rp2Error):
    """This is no FileError, since `on_error="skip"` must not pass over it."""


def _unusable(store: Store, path: str, cause: str) -> UnusableRecord:
    return UnusableRecord(
        f"{store.label}/{path} tells which rows the export left out, and {cause}. Delete it if it "
        f"is there, and run the command that made the export again. To do without, delete {INDEX} "
        f"and {FOLDER}/ there: entries of a list that have no hit are then reported as unknown."
    )


def stored_index(store: Store) -> RememberedIndex | None:
    if not store.holds(INDEX):
        return None
    with suppress(Damaged):
        return fetch_struct(RememberedIndex, store, INDEX)
    raise _unusable(store, INDEX, "it is damaged")


def _index_of_nothing(origin: ExportOrigin) -> RememberedIndex:
    """For a pool with no index, such as a copy without `.rp2/`. Its manifest tells a little."""
    has_masks = origin.head.may_have_masks
    return RememberedIndex(
        data="",
        is_whole=not (origin.lacks_rows or has_masks),
        shards=list(origin.shards.runs),
        knows_digests=origin.offers("digest"),
        links=0,
        has_clusters=origin.head.may_have_clusters,
        has_masks=has_masks,
        files=[],
    )
