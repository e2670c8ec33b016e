"""What jobs keep for themselves, in `.rp2/`, in work folders and in caches."""

from typing import ClassVar

from msgspec import Struct

from rp2_utils.reports import Failure, ReadReport

# A file's size and the CRC of its end, or else its SHA-256.
Fingerprint = list[int] | str
# Shards, as the first ordinal and the length of each run.
Runs = list[tuple[int, int]]


class Counts(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """What became of some rows. See `reports.ReadReport` for the groups."""

    rows_read: int
    rows_written: int
    dropped: dict[str, int]
    gaps: dict[str, int]
    cluster_sizes: dict[int, int]
    contaminated: dict[str, int] = {}
    edited: dict[str, int] = {}
    masked: dict[str, int] = {}
    computed: dict[str, int] = {}
    excluded: dict[str, int] = {}


class Size(Struct, frozen=True):
    """The size of some documents. `bytes` are those that they take in memory."""

    rows: int = 0
    tokens: int = 0
    bytes: int = 0

    def __add__(self, other: "Size") -> "Size":
        return Size(self.rows + other.rows, self.tokens + other.tokens, self.bytes + other.bytes)


class FileEntry(Struct, frozen=True, omit_defaults=True):
    """A file that a job wrote, with what is needed to tell later whether it is intact."""

    path: str
    bytes: int
    sha256: str | None = None  # only for a file in DEST
    # What changes whenever the file is written: its time in a folder, and its ETag in a bucket.
    stamp: int | str | None = None
    rows: int | None = None
    # For a work file of dedupe or of the shuffle: the range of keys or buckets that it holds.
    part: tuple[int, int] | None = None
    # For a build's staged shard: its size in each split.
    splits: dict[str, Size] | None = None
    # With `copies`: the same, with each document counted once.
    distinct: dict[str, Size] | None = None


class Record(Struct, frozen=True, omit_defaults=True):
    """The files that a piece of work made, and what they were made from. `dest.reuse` judges it.

    A field is None where it does not apply, or is not known.
    """

    HAS_CHECKSUM: ClassVar = True

    # None if the work has never been finished.
    files: list[FileEntry] | None = None
    # A digest of the options that decide the rows.
    identity: str | None = None
    source: str | None = None
    # Each file of the source that was read.
    inputs: dict[str, Fingerprint] | None = None
    # The components that the index of missing files left out. Where rows are compared across
    # shards, this is a digest of those of all shards.
    listed: list[str] | str | None = None
    # A digest of the other work that this builds on.
    after: str | None = None
    tally: Counts | None = None
    # The edition of the rules under which the rows were made. See `migrations.EDITION`.
    edition: int | None = None
    # Why the latest try skipped the shard. An export keeps the `files` of an earlier try.
    error: Failure | None = None
    # The kind of that error, in words that a manifest may publish.
    skipped_as: str | None = None
    # Set by an export that found the work unusable, so that no rank's manifest counts it.
    is_stale: bool = False

    @property
    def is_finished(self) -> bool:
        return self.files is not None and not self.error and not self.is_stale


class ShardLook(Struct, frozen=True):
    """What a look found in one shard. It has hashes alone, since it may lie in the cache."""

    HAS_CHECKSUM: ClassVar = True

    record: Record
    # The hash of an entry's name, and that of the digest of a document which it names.
    hits: list[tuple[int, int]]


class CheckedFiles(Struct, frozen=True):
    """The size and time of each of a shard's files in a mirror, when it passed its checks."""

    HAS_CHECKSUM: ClassVar = True

    stamps: dict[str, list[int] | None]


class CacheReceipt(Struct, frozen=True):
    """The files of a dataset in the cache of `datasets`, and the report of each split."""

    HAS_CHECKSUM: ClassVar = True

    record: Record
    reports: dict[str, ReadReport]


class RememberedFile(Struct, frozen=True, omit_defaults=True):
    ordinal: int  # of its shard
    path: str
    sha256: str
    # Whether a filter or a step dropped some of its rows, in a pool from before any near-dedupe.
    is_filtered: bool = False


class RememberedIndex(Struct, frozen=True):
    """The list of the files in which a pool remembers rows. See `steps.remembered`."""

    HAS_CHECKSUM: ClassVar = True

    # A digest of the pool's data files, so that an index of other rows is not used.
    data: str
    # Whether each row that went into the pool, or into those before it, is shown or remembered.
    is_whole: bool
    # The shards of which that is so.
    shards: Runs
    # Whether the corpus's digest of each row is in the pool, or is linked to the row's text.
    knows_digests: bool
    # The longest chain of links.
    links: int
    # Whether near-dedupe, or a mask, went into making the pool.
    has_clusters: bool
    has_masks: bool
    files: list[RememberedFile]


# The metadata of the parquet files that the index lists.
REMEMBERED_METADATA = {"format_version": "1"}


class FoldedSizes(Struct, frozen=True):
    """Describes the table of a folded classifier in the cache. See `kernels.scoring`."""

    HAS_CHECKSUM: ClassVar = True

    # The XXH3-64 of the table's file.
    table: str
    slot_count: int
    slot_mask: int
    words: int
    buckets: int
    width: int
    word_ngrams: int
    # The lengths of its character n-grams. `longest` is 0 if it has none.
    shortest: int
    longest: int


class KeepsClaims(Struct, frozen=True):
    """It has no fields. If DEST has this file, each file of the job has a claim or a record."""


class WorkFolderNote(Struct, frozen=True):
    """A work folder that lies outside DEST."""

    dest: str
    folder: str


class BucketHolder(Struct, frozen=True):
    """The run that may write one rank's share of a bucket."""

    holder: str
    run: str


class AskedFor(Struct, frozen=True):
    """What one `rp2 download` was asked to bring."""

    components: list[str]
    runs: Runs


class Withdrawn(Struct, frozen=True):
    """The shards whose documents a mirror no longer expects."""

    runs: Runs


class PartialNote(Struct, frozen=True):
    """Where a partial download comes from, with the fields of a `storage.source.Version`."""

    source: str
    version: tuple[str, str, int | None, str]


class MissingFiles(Struct, frozen=True):
    """The index of missing files, or one component's part of it."""

    source: str
    date: str
    files: list[str]
