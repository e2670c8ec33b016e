"""A finished build that `exclude` names, and an index of its documents by shard.

A build's ids are in shuffled order, and there can be hundreds of millions. So they are read once
on each machine, into a file in the cache with a bit for each row of each shard. A worker reads only
the bits of the shard at hand. The file starts with the offset of each shard's bits, and their end.
"""

import gzip
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

import filelock
import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.versions import cache_folder, digest_of
from rp2_utils.errors import FileError, Rp2Error, UsageError, storage_errors
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.reports import advise
from rp2_utils.storage.damage import local_copy
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.manifests import MANIFEST
from rp2_utils.storage.source import Store, sha256_of

# The number is the format version of the files in this folder of the cache.
_FOLDER = "excluded-1"
# How many ids, and how many bytes of the index, are in memory at once.
_IDS_AT_ONCE, _INDEX_BYTES_AT_ONCE = 1 << 17, 32 << 20


class _Identified(msgspec.Struct):
    doc_id: str


@dataclass(frozen=True)
class ExcludedBuild:
    store: Store
    # The SHA-256 of each file that holds ids, by its path.
    files: dict[str, str]
    # Of the shards that the build used, in rising order.
    ordinals: Ints
    documents: int

    @classmethod
    def of(cls, store: Store, manifest: dict[str, Any]) -> Self:
        if "doc_id" not in manifest["settings"]["columns"]:
            raise UsageError(
                f"exclude: the build in {store.label} has no doc_id column, so its documents are "
                "not known. Build it again to another DEST, with doc_id among its columns."
            )
        entries = manifest["files"]
        entries = [one for one in entries if one["path"].startswith("ids/")] or entries
        shards = filter(None, map(Shard.named, manifest["used_shards"]))
        return cls(
            store,
            {entry["path"]: entry["sha256"] for entry in entries},
            np.unique([shard.ordinal for shard in shards]),
            sum(entry["rows"] for entry in entries),
        )

    @property
    def digest(self) -> str:
        """It is the same for a copy of the build."""
        return digest_of(self.files)


@dataclass(frozen=True)
class BuildIndex:
    """Says which rows of a shard an excluded build holds."""

    build: ExcludedBuild
    digest: str

    def holds(self, shard: Shard, numbers: Ints) -> Mask:
        ordinals = self.build.ordinals
        place = int(ordinals.searchsorted(shard.ordinal))
        if place == len(ordinals) or ordinals[place] != shard.ordinal:
            return np.zeros(len(numbers), bool)
        with storage_errors(path := self.made()), path.open("rb") as file:
            start, stop = _offsets(file, place, 2)
            file.seek(start)
            bits = np.unpackbits(np.frombuffer(file.read(stop - start) + b"\0", np.uint8))
        held: Mask = bits[numbers.clip(max=len(bits) - 1)].view(bool)
        return held

    def made(self) -> Path:
        """The file's path, after making it if this machine's cache does not have it whole."""
        folder = replace(Folder.at(cache_folder().absolute() / _FOLDER), temporary=".")
        path = folder.root / f"{self.digest}.bits"
        with storage_errors(f"{folder.root} (set by RP2_CACHE)"):
            if not self._is_whole(path):
                folder.root.mkdir(parents=True, exist_ok=True)
                with filelock.FileLock(path.with_suffix(".lock")):
                    if not self._is_whole(path):  # another worker may have made it meanwhile
                        self._write(folder, path.name)
        return path

    def _is_whole(self, path: Path) -> bool:
        try:
            with path.open("rb") as file:
                return _offsets(file, len(self.build.ordinals), 1) == [file.seek(0, os.SEEK_END)]
        except (FileNotFoundError, ValueError):
            return False

    def _write(self, folder: Folder, name: str) -> None:
        build, began = self.build, time.monotonic()
        last_rows = np.full(len(build.ordinals), -1, np.int64)
        with folder.scratch() as pairs, folder.scratch() as file:
            for places, rows in _places_and_rows(build):
                np.maximum.at(last_rows, places, rows)
                pairs.write(np.stack([places, rows], 1).astype(np.uint32).data)
            offsets = np.cumsum(np.append(8 * (len(last_rows) + 1), last_rows // 8 + 1))
            file.write(offsets.astype("<i8").data)
            for first in range(offsets[0], offsets[-1], _INDEX_BYTES_AT_ONCE):
                size = min(_INDEX_BYTES_AT_ONCE, offsets[-1] - first)
                file.write(_bits(pairs, offsets - first, size))
            folder.put(name, file)
        advise(
            "Read the %s ids of %s in %.1f s. Later jobs find them in %s.",
            *(f"{build.documents:,}", build.store.label, time.monotonic() - began, folder.label),
        )


def _offsets(file: IO[bytes], first: int, count: int) -> list[int]:
    file.seek(8 * first)
    found: list[int] = np.frombuffer(file.read(8 * count), "<i8").tolist()
    return found


def _bits(pairs: IO[bytes], offsets: Ints, size: int) -> memoryview:
    """`size` bytes of the index. `offsets` count from their start, and may lie outside them."""
    bits = np.zeros(size, np.uint8)
    pairs.seek(0)
    while block := pairs.read(8 * _IDS_AT_ONCE):
        places, rows = np.frombuffer(block, np.uint32).reshape(-1, 2).T
        at = offsets[places] + (rows >> 3)
        inside = (at >= 0) & (at < size)
        np.bitwise_or.at(bits, at[inside], (128 >> (rows[inside] & 7)).astype(np.uint8))
    return bits.data


def _places_and_rows(build: ExcludedBuild) -> Iterator[tuple[Ints, Ints]]:
    """For each document, its shard's place among the build's shards, and its row number."""
    import pyarrow.compute as pc

    tags = arrays.strings([Shard.at(ordinal).tag for ordinal in build.ordinals.tolist()])
    for path, checksum in build.files.items():
        for ids in _ids_in(build.store, path, checksum):
            # pc.list_element would import pandas.
            halves, even = pc.split_pattern(ids, ".json.gz/").flatten(), 2 * np.arange(len(ids))
            places = pc.index_in(halves.take(arrays.numbers(even)), value_set=tags)
            if places.null_count:
                raise _unusable(build.store, path, f"it has ids of a shard that {MANIFEST} lacks")
            rows = halves.take(arrays.numbers(even + 1)).cast(pa.int64())
            yield arrays.as_numpy(places, np.int32), arrays.as_numpy(rows, np.int64)


def _ids_in(store: Store, path: str, checksum: str) -> Iterator[pa.Array]:
    try:
        file = local_copy(store, path)
    except FileError as error:
        raise _unusable(store, path, error.cause.rstrip(".")) from None
    with file:
        if sha256_of(file) != checksum:
            raise _unusable(store, path, f"its SHA-256 is not the one in {MANIFEST}")
        file.seek(0)
        if path.endswith(".parquet"):
            parquet = pq.ParquetFile(file, pre_buffer=False)
            for batch in parquet.iter_batches(_IDS_AT_ONCE, columns=["doc_id"], use_threads=False):
                yield batch.column(0)
        else:
            lines, decode = gzip.GzipFile(fileobj=file), msgspec.json.Decoder(_Identified).decode
            while some := lines.readlines(16 << 20):
                yield arrays.strings([decode(line).doc_id for line in some])


def _unusable(store: Store, path: str, cause: str) -> Rp2Error:
    """This is no FileError, since `on_error="skip"` must not pass over it."""
    return Rp2Error(
        f"exclude: {store.label}/{path}: {cause}. If the file is lost or damaged, run that build's "
        "command again to restore it."
    )
