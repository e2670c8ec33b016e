"""The documents of a finished build, for `exclude` and `rp2 find`."""

import gzip
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Self

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.digests import digest_of
from rp2_utils.errors import FileError, Rp2Error, UsageError
from rp2_utils.read import arrays
from rp2_utils.steps.document_keys import KEYS
from rp2_utils.steps.key_sets import KeySet
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.manifests import MANIFEST
from rp2_utils.storage.source import Store, sha256_of
from rp2_utils.stored.manifests import BuildManifest, may_edit_text
from rp2_utils.stored.settings import Settings

_ROWS_AT_ONCE = 1 << 16


class _Row(msgspec.Struct, gc=False):
    """What we read of a line of a build, or of its `meta`."""

    doc_id: str | None = None
    url: str | None = None
    digest: str | None = None
    meta: str | None = None


_decode = msgspec.json.Decoder(_Row).decode


def has_digests(columns: Collection[str]) -> bool:
    return "digest" in columns or "meta" in columns


@dataclass(frozen=True)
class ExcludedBuild:
    store: Store
    # The SHA-256 of each file that holds ids, by its path, and the columns of those files.
    files: dict[str, str]
    columns: tuple[str, ...]
    shards: Selection  # those that the build used
    documents: int
    # False if it has no digests, or has ours of the texts of a source that had none.
    has_corpus_digests: bool
    # Those of the pool that it was made from, if any.
    source_settings: Settings
    source_may_be_edited: bool

    @classmethod
    def of(cls, store: Store, manifest: BuildManifest) -> Self:
        columns, entries = manifest.settings.columns, manifest.files
        if "doc_id" not in columns:
            raise UsageError(
                f"the build in {store.label} has no doc_id column, so its documents are "
                "not known. Build it again to another DEST, with doc_id among its columns."
            )
        if of_ids := [one for one in entries if one.path.startswith("ids/")]:
            columns, entries = manifest.id_columns, of_ids
        parent = manifest.parent
        distinct = sum(sum(split.values()) for split in manifest.distinct_rows.values())
        return cls(
            store,
            {entry.path: entry.sha256 for entry in entries},
            tuple(columns),
            Selection.of(filter(None, map(Shard.named, manifest.used_shards))),
            distinct or sum(entry.rows or 0 for entry in entries),
            has_digests(columns) and (not parent or has_digests(parent.settings.columns)),
            parent.settings.published() if parent else Settings(),
            may_edit_text(manifest.lineage[:-1]),
        )

    @property
    def digest(self) -> str:
        """It is the same for a copy of the build."""
        return digest_of(self.files)

    def offers(self, key: str) -> bool:
        return key in self.columns or "meta" in self.columns

    @property
    def index(self) -> KeySet:
        """Its ids and digests. They come from `files` alone, which `digest` covers."""
        about = f"the {self.documents:,} documents of {self.store.label}"
        return KeySet(self.digest, self._ids_and_digests, about)

    def _ids_and_digests(self) -> Iterator[pa.Array]:
        for path in self.files:
            for keys in self.keys_in(path, ("doc_id", "digest")):
                yield from (keys.column("doc_id"), keys.column("digest"))

    def keys_in(self, path: str, wanted: Collection[str]) -> Iterator[pa.RecordBatch]:
        """The keys of one file's documents. Those that are not wanted or not there are null."""
        stored = [name for name in wanted if name in self.columns]
        in_meta = [name for name in wanted if name not in stored and "meta" in self.columns]
        for columns in self._columns_in(path, stored + ["meta"] * bool(in_meta)):
            if in_meta:
                columns |= _fields(list(map(_decode, columns["meta"].to_pylist())), in_meta)
            count = len(columns["doc_id"])
            yield pa.RecordBatch.from_arrays(
                [columns.get(field.name) or pa.nulls(count, field.type) for field in KEYS],
                schema=KEYS,
            )

    def _columns_in(self, path: str, names: list[str]) -> Iterator[dict[str, pa.Array]]:
        try:
            file = local_copy(self.store, path)
        except FileError as error:
            raise self._unusable(path, error.cause.rstrip(".")) from None
        with file:
            if sha256_of(file) != self.files[path]:
                raise self._unusable(path, f"its SHA-256 is not the one in {MANIFEST}")
            file.seek(0)
            if path.endswith(".parquet"):
                parquet = pq.ParquetFile(file, pre_buffer=False)
                for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
                    yield dict(zip(batch.schema.names, batch.columns, strict=True))
            else:
                lines = gzip.GzipFile(fileobj=file)
                while some := lines.readlines(16 << 20):
                    yield _fields(list(map(_decode, some)), names)

    def _unusable(self, path: str, cause: str) -> Rp2Error:
        """This is no FileError, since `on_error="skip"` must not pass over it."""
        return Rp2Error(
            f"{self.store.label}/{path}: {cause}. If the file is lost or damaged, run that build's "
            "command again to restore it."
        )


def _fields(rows: list[_Row], names: list[str]) -> dict[str, pa.Array]:
    return {name: arrays.strings([getattr(row, name) for row in rows]) for name in names}
