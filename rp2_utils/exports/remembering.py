"""Writing what a pool remembers. `steps.remembered` describes it, and reads it."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import structs

from rp2_utils.corpus.columns import REAL_URL, ROW, text_column
from rp2_utils.corpus.selection import Selection, SelectionBuilder
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.records import entry_of, outcome_of
from rp2_utils.errors import storage_errors
from rp2_utils.read import arrays
from rp2_utils.read.export import ExportOrigin
from rp2_utils.read.reader import Reader
from rp2_utils.run.loop import JobLoop
from rp2_utils.steps.document_keys import KEYS, KeyColumns, text_digests, url_hashes
from rp2_utils.steps.exclude import EXCLUDED_COPY
from rp2_utils.steps.excluded_builds import has_digests
from rp2_utils.steps.recipe import DUPLICATE, EXCLUDED
from rp2_utils.steps.remembered import (
    FOLDER,
    INDEX,
    SCHEMA,
    UNCOMPARED,
    Remembered,
    checked_copy,
    digest_of_data,
)
from rp2_utils.storage.copies import sha256_at
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.source import Store, sha256_of
from rp2_utils.stored.codec import encode
from rp2_utils.stored.records import FileEntry, Record, RememberedFile, RememberedIndex
from rp2_utils.timing import WRITING

# The start of the name by which the members of a cluster are linked to its survivor.
_CLUSTER = "cluster:"
# The files are parquet. Under that name, a pattern such as DEST/**/*.parquet would take them too.
_SUFFIX = ".rows"
_NOT_FILTERS = {DUPLICATE, EXCLUDED, EXCLUDED_COPY}


def is_remembered_file(entry: FileEntry) -> bool:
    return entry.path.startswith(f"{FOLDER}/")


@dataclass(frozen=True)
class Remembering:
    """How one export differs from its source, as far as a takedown must know."""

    columns: KeyColumns
    masks: bool
    has_clusters: bool
    # If the export has no digests, so that its rows must be known by their text: that column.
    linked_text: str | None

    @classmethod
    def of(cls, reader: Reader, similarity: str | None) -> Self:
        text = None if has_digests(reader.columns) else text_column(reader.columns, reader.added)
        columns = replace(KeyColumns.of(reader.origin), doc_id=None)
        return cls(columns, bool(reader.options.mask), bool(similarity), text)

    @property
    def links_texts(self) -> bool:
        return self.linked_text is not None

    @property
    def compares_urls(self) -> bool:
        return self.masks and self.columns.url == REAL_URL

    @property
    def written_columns(self) -> list[str]:
        """The columns that `ShardChanges.note_written` needs, beside the export's own."""
        return [ROW, *["url"] * self.compares_urls]

    def needs_file(self, has_dropped_rows: bool) -> bool:
        return has_dropped_rows or self.masks or self.has_clusters or self.links_texts


@dataclass
class ShardChanges:
    """Collects the keys of the rows that a shard had, and of those that were written."""

    how: Remembering
    read: list[pa.RecordBatch] = field(default_factory=list)
    # The rows that near-dedupe never saw.
    uncompared: list[int] = field(default_factory=list)
    _written: list[pa.RecordBatch] = field(default_factory=list)

    def clear(self) -> None:
        self.read.clear()
        self._written.clear()

    def note_written(self, batch: pa.RecordBatch) -> None:
        nulls = pa.nulls(len(batch), pa.string())
        urls = batch.column("url") if self.how.compares_urls else nulls
        text = self.how.linked_text
        digests = text_digests(batch.column(text)) if text else nulls
        keys = [batch.column(ROW), nulls, urls, digests]
        self._written.append(pa.RecordBatch.from_arrays(keys, schema=KEYS))

    def save(
        self, store: Store, shard: Shard, survivors: Mapping[int, str], leaders: Iterable[int]
    ) -> FileEntry:
        """`survivors` has the id of each near-duplicate's survivor, by its row.

        `leaders` are the rows of the shard that are the survivors of near-duplicates.
        """
        path = f"{FOLDER}/{shard.tag}{_SUFFIX}"
        batches = self._batches(shard, survivors, list(leaders)) if self.read else ()
        with store.scratch() as file, storage_errors(f"{store.label}/{path}"):
            pq.write_table(
                pa.Table.from_batches(batches, SCHEMA),
                file,
                compression="zstd",
                use_dictionary=False,
                write_statistics=False,
            )
            size, checksum = file.tell(), sha256_of(file)
            store.put(path, file)
        return structs.replace(entry_of(store, path, sha256=checksum), bytes=size)

    def _batches(
        self, shard: Shard, survivors: Mapping[int, str], leaders: list[int]
    ) -> Iterator[pa.RecordBatch]:
        import pyarrow.compute as pc

        read = arrays.joined(self.read)
        numbers = arrays.as_numpy(read.column(ROW), np.int64)
        is_shown = np.zeros(len(read), bool)
        if self._written:
            written = arrays.joined(self._written)
            places = numbers.searchsorted(arrays.as_numpy(written.column(ROW), np.int64))
            is_shown[places], before = True, read.take(arrays.numbers(places))
            if self.how.compares_urls:
                is_masked = pc.not_equal(before.column("url"), written.column("url"))
                is_shown[places[arrays.as_mask(is_masked)]] = False
            if self.how.links_texts:
                is_new = pc.not_equal(before.column("digest"), written.column("digest"))
                yield _links(*(one.column("digest").filter(is_new) for one in (before, written)))
        hidden = read.filter(arrays.booleans(~is_shown))
        urls = pa.nulls(len(hidden), pa.uint64())
        if self.how.columns.url == REAL_URL:
            urls = arrays.numbers(url_hashes(hidden.column("url")))
        clusters = pa.nulls(len(hidden), pa.string())
        if survivors or self.uncompared:
            names = {row: _CLUSTER + one for row, one in survivors.items()}
            names |= dict.fromkeys(self.uncompared, UNCOMPARED)
            clusters = arrays.strings(list(map(names.get, numbers[~is_shown].tolist())))
        columns = [hidden.column(ROW), urls, hidden.column("digest"), clusters]
        yield pa.RecordBatch.from_arrays(columns, schema=SCHEMA)
        if leaders:
            led = arrays.strings([f"{_CLUSTER}{shard.id_prefix}{row}" for row in leaders])
            places = arrays.numbers(numbers.searchsorted(leaders))
            yield _links(led, read.column("digest").take(places))


def _links(digests: pa.Array, targets: pa.Array) -> pa.RecordBatch:
    nulls = [pa.nulls(len(digests), field.type) for field in list(SCHEMA)[:2]]
    return pa.RecordBatch.from_arrays([*nulls, digests, targets], schema=SCHEMA)


@dataclass(frozen=True)
class PoolIndex:
    """Writes an export's index, and its copy of what its source remembers."""

    store: Store
    reader: Reader
    similarity: str | None

    @cached_property
    def _parent(self) -> Remembered | None:
        origin = self.reader.origin
        return Remembered.of(origin) if isinstance(origin, ExportOrigin) else None

    def inherit(self, loop: JobLoop) -> None:
        """Copy this rank's share of the source's files, so that the source may be deleted."""
        if parent := self._parent:
            share = RankShare.of(self.reader.options.running)
            files = {one.sha256: one for one in parent.index.files}
            own = list(files.values())[share.rank :: share.world_size]
            left = (one for one in own if not self._has_copy(one))
            loop.run(partial(_copy, parent.store, self.store), left, lambda *_: None, part=WRITING)

    def _has_copy(self, entry: RememberedFile) -> bool:
        path = _inherited(entry).path
        return self.store.holds(path) and sha256_at(self.store, path) == entry.sha256

    def write(self, finished: Iterable[tuple[Shard, Record]]) -> None:
        """Write the index of the finished shards, unless the stored one is the same."""
        how, checksums = Remembering.of(self.reader, self.similarity), bytearray()
        shards, files = SelectionBuilder(), list[RememberedFile]()
        # With neither digests nor texts, the rows that are left cannot be told to be copies.
        is_whole = how.links_texts or has_digests(self.reader.columns)
        has_clusters = how.has_clusters or (self._parent and self._parent.index.has_clusters)
        for shard, record in finished:
            shards.add(shard)
            own = [one for one in record.files or () if is_remembered_file(one)]
            dropped = outcome_of(record).tally.dropped
            is_filtered = not has_clusters and not _NOT_FILTERS.issuperset(+dropped)
            files += [
                RememberedFile(shard.ordinal, one.path, one.sha256 or "", is_filtered)
                for one in own
            ]
            data = (one for one in record.files or () if one.path.startswith("data/"))
            checksums += b"".join(bytes.fromhex(one.sha256 or "") for one in data)
            if not own and how.needs_file(bool(dropped)):
                is_whole = False  # it left rows out, and has no file that remembers them
        knows_digests = is_whole or has_digests(self.reader.columns)
        links = 2 * how.has_clusters + how.links_texts
        runs, data_digest = list(shards.build().runs), digest_of_data(bytes(checksums))
        index = RememberedIndex(
            data_digest, is_whole, runs, knows_digests, links, how.has_clusters, how.masks, files
        )
        content = encode(self._with_inherited(index))
        if not (self.store.holds(INDEX) and fetch_bytes(self.store, INDEX) == content):
            put_bytes(self.store, INDEX, content)

    def _with_inherited(self, own: RememberedIndex) -> RememberedIndex:
        if not self._parent or not isinstance(origin := self.reader.origin, ExportOrigin):
            return own
        parent = self._parent.index
        emptied = (shard for shard in Selection(parent.shards) if shard not in origin.shards)
        return RememberedIndex(
            own.data,
            own.is_whole and parent.is_whole,
            list(Selection.of(chain(Selection(own.shards), emptied)).runs),
            own.knows_digests and parent.knows_digests,
            own.links + parent.links,
            own.has_clusters or parent.has_clusters,
            own.has_masks or parent.has_masks,
            [*map(_inherited, parent.files), *own.files],
        )


def _inherited(entry: RememberedFile) -> RememberedFile:
    return structs.replace(entry, path=f"{FOLDER}/inherited/{entry.sha256}{_SUFFIX}")


def _copy(source: Store, dest: Store, entry: RememberedFile) -> None:
    path = _inherited(entry).path
    with (
        checked_copy(source, entry) as original,
        dest.scratch() as file,
        storage_errors(f"{dest.label}/{path}"),
    ):
        shutil.copyfileobj(original, file)
        dest.put(path, file)
