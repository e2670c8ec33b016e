"""What a pool remembers of the rows that it does not show as its source had them.

A takedown may name a row that the pool dropped, or one whose URL it masked, while the text is still
in the pool. So each shard has a file of such rows in `.rp2/`, and an index lists those files.
`exports.remembering` writes both.

A row of such a file is also a link if it has `stands_for`: whatever names its `digest` also names
that. A near-duplicate links to its cluster, and the cluster to its survivor. In a pool with no
digests, a row's digest links to our digest of the text that the pool holds.
"""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, Self

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import structs

from rp2_utils.corpus.columns import ROW
from rp2_utils.digests import digest_of
from rp2_utils.errors import MissingFileError, Rp2Error
from rp2_utils.read import arrays
from rp2_utils.read.export import ExportOrigin
from rp2_utils.steps.key_sets import KeySet
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.fetch import fetch_bytes
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import Store, sha256_of
from rp2_utils.stored.versions import check_version

FORMAT_VERSION = 1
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
    {"format_version": str(FORMAT_VERSION)},
)


class RememberedFile(msgspec.Struct, frozen=True, omit_defaults=True):
    ordinal: int  # of its shard
    path: str
    sha256: str
    # Whether a filter or a step dropped some of its rows, in a pool from before any near-dedupe.
    is_filtered: bool = False


class Index(msgspec.Struct, frozen=True):
    # A digest of the pool's data files, so that an index of other rows is not used.
    data: str
    # Whether each row that went into the pool, or into those before it, is shown or remembered.
    is_whole: bool
    # The shards of which that is so, as runs.
    shards: Sequence[tuple[int, int]]
    # Whether the corpus's digest of each row is in the pool, or is linked to the row's text.
    knows_digests: bool
    # The longest chain of links.
    links: int
    # Whether near-dedupe, or a mask, went into making the pool.
    has_clusters: bool
    has_masks: bool
    files: Sequence[RememberedFile]
    format_version: int = FORMAT_VERSION
    checksum: str = ""

    def sealed(self) -> Self:
        content = msgspec.json.encode(structs.replace(self, checksum=""))
        return structs.replace(self, checksum=hashlib.sha256(content).hexdigest())


def digest_of_data(checksums: bytes) -> str:
    """From the SHA-256 of each data file, in row order."""
    return hashlib.sha256(checksums).hexdigest()[:16]


@dataclass(frozen=True)
class Remembered:
    """All that a source remembers, since a row of any shard may have a copy in the selection."""

    store: Store
    index: Index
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


def stored_index(store: Store) -> Index | None:
    if not store.holds(INDEX):
        return None
    with suppress(msgspec.MsgspecError, UnicodeError):
        stored = msgspec.json.decode(fetch_bytes(store, INDEX))
        check_version(stored, FORMAT_VERSION, f"{store.label}/{INDEX}")
        if (index := msgspec.convert(stored, Index)).checksum == index.sealed().checksum:
            return index
    raise _unusable(store, INDEX, "it is damaged")


def _index_of_nothing(origin: ExportOrigin) -> Index:
    """For a pool of an earlier release, or a copy without `.rp2/`. Its manifest tells a little."""
    parent = origin.head.get("parent", {}).get("settings", {})
    stages, has_more_stages = (origin.settings, parent), "parent" in parent
    has_masks = has_more_stages or any(one.get("mask") for one in stages)
    return Index(
        data="",
        is_whole=not (origin.lacks_rows or has_masks),
        shards=origin.shards.runs,
        knows_digests=origin.offers("digest"),
        links=0,
        has_clusters=has_more_stages or any(one.get("similarity") for one in stages),
        has_masks=has_masks,
        files=(),
    )
