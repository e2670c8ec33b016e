"""A set of ids and digests that is too large for memory, as a hash table in the cache.

The file is a row of pages. Half of a key's 128-bit hash chooses its page, and the page holds the
other half. A lookup reads that one page and checks it, so damage is never trusted, and memory does
not grow with the set.
"""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import IO

import filelock
import numpy as np
import pyarrow as pa
from isal.isal_zlib import crc32
from xxhash import xxh3_128_digest

from rp2_utils.cache_folder import cache_folder
from rp2_utils.errors import StorageError, storage_errors
from rp2_utils.read.arrays import Mask
from rp2_utils.reports import advise
from rp2_utils.steps.document_keys import Hashes, utf8_of
from rp2_utils.storage.folder import Folder

FORMAT_VERSION = 2
_FOLDER = f"excluded-{FORMAT_VERSION}"
# The checksum also covers the version, the set's name, its number of pages and the page's place.
# A slot that is not used is zero.
PAGE = np.dtype([("checksum", "<u8"), ("slots", "<u8", 255)])
# At this average, the chance that a page needs more than its slots is under 1e-14.
_KEYS_A_PAGE = 150
_HASH_BYTES = 16
# These bound the memory that it takes to make the file.
_PAGES_AT_ONCE, _KEYS_AT_ONCE, _FAN_OUT = 1 << 10, 1 << 17, 64
_LOOKUPS_AT_ONCE = 1 << 9


class _Damaged(Exception):
    pass


@dataclass(frozen=True)
class KeySet:
    """`keys` gives the set's strings. It is called on a machine whose cache lacks a sound file."""

    # A digest of all that decides the keys.
    name: str
    keys: Callable[[], Iterable[pa.Array]]
    # What the keys are, for a message.
    about: str

    def holds(self, keys: pa.Array) -> Mask:
        hashes = _hashes(keys)
        with suppress(_Damaged):
            return self._holds(hashes)
        with storage_errors(f"{self._path.parent} (set by RP2_CACHE)"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self._path.with_suffix(".lock")):
                with suppress(_Damaged):  # another worker may have made it meanwhile
                    return self._holds(hashes)
                self._write()
                with suppress(_Damaged):
                    return self._holds(hashes)
        raise StorageError(
            f"{self._path} is damaged as soon as it is written. Set RP2_CACHE to another disk."
        )

    def prepare(self) -> None:
        """Make the file now if it is absent or cut, so that no worker has to."""
        self.holds(pa.nulls(1, pa.string()))

    @property
    def _path(self) -> Path:
        return cache_folder().absolute() / _FOLDER / f"{self.name}.keys"

    def _seed(self, page_count: int) -> int:
        return int(crc32(f"{FORMAT_VERSION} {self.name} {page_count}".encode()))

    def _holds(self, hashes: Hashes) -> Mask:
        found, size = np.zeros(len(hashes), bool), PAGE.itemsize
        with storage_errors(self._path), suppress(FileNotFoundError), self._path.open("rb") as file:
            descriptor, (count, rest) = file.fileno(), divmod(file.seek(0, os.SEEK_END), size)
            if rest or not count:
                raise _Damaged
            seed = self._seed(count)
            for start in range(0, len(hashes), _LOOKUPS_AT_ONCE):
                some = hashes[start : start + _LOOKUPS_AT_ONCE]
                places = _places(some, count).tolist()
                data = b"".join([os.pread(descriptor, size, place * size) for place in places])
                if len(data) != len(places) * size:
                    raise _Damaged
                pages = np.frombuffer(data, PAGE)
                if pages["checksum"].tolist() != _checksums(data, places, seed):
                    raise _Damaged
                found[start : start + len(some)] = (pages["slots"] == some[:, 1:]).any(axis=1)
            return found
        raise _Damaged

    def _write(self) -> None:
        folder, began = Folder.without_records(self._path.parent), time.monotonic()
        with folder.scratch() as hashes, folder.scratch() as file:
            for keys in self.keys():
                hashes.write(_hashes(keys.drop_null()).tobytes())
            count = hashes.tell() // _HASH_BYTES // _KEYS_A_PAGE + 1
            for places, pages in _pages(hashes, range(count), count, folder):
                pages["checksum"] = _checksums(pages.tobytes(), places, self._seed(count))
                file.write(pages.tobytes())
            folder.put(self._path.name, file)
        advise(
            "Read %s in %.1f s. Later jobs find them in %s.",
            *(self.about, time.monotonic() - began, folder.label),
        )


def _hashes(keys: pa.Array) -> Hashes:
    """A row of two halves for each key."""
    return np.frombuffer(b"".join(map(xxh3_128_digest, utf8_of(keys))), "<u8").reshape(-1, 2)


def _places(hashes: Hashes, page_count: int) -> Hashes:
    return hashes[:, 0] % np.uint64(page_count)


def _checksums(pages: bytes, places: Iterable[int], seed: int) -> list[int]:
    view, size, slots = memoryview(pages), PAGE.itemsize, PAGE["checksum"].itemsize
    return [
        crc32(view[start + slots : start + size], seed ^ place)
        for start, place in zip(range(0, len(pages), size), places, strict=True)
    ]


def _chunks(file: IO[bytes]) -> Iterator[Hashes]:
    file.seek(0)
    while block := file.read(_HASH_BYTES * _KEYS_AT_ONCE):
        yield np.frombuffer(block, "<u8").reshape(-1, 2)


def _pages(
    hashes: IO[bytes], places: range, page_count: int, folder: Folder
) -> Iterator[tuple[range, np.ndarray]]:
    """The pages at these places, some at a time, from a file of their keys' hashes."""
    if len(places) <= _PAGES_AT_ONCE:
        yield places, _filled(hashes, places, page_count)
        return
    ways = min(_FAN_OUT, -(-len(places) // _PAGES_AT_ONCE))
    edges = [places.start + len(places) * way // ways for way in range(ways + 1)]
    with ExitStack() as stack:
        parts = [stack.enter_context(folder.scratch()) for _ in range(ways)]
        for chunk in _chunks(hashes):
            targets = np.searchsorted(edges, _places(chunk, page_count).astype(np.int64), "right")
            order = np.argsort(targets.astype(np.uint8), kind="stable")
            cuts = targets[order].searchsorted(np.arange(2, ways + 1))
            for part, rows in zip(parts, np.split(chunk.take(order, axis=0), cuts), strict=True):
                part.write(rows.tobytes())
        hashes.truncate(0)
        for part, (start, stop) in zip(parts, pairwise(edges), strict=True):
            yield from _pages(part, range(start, stop), page_count, folder)
            part.truncate(0)


def _filled(hashes: IO[bytes], places: range, page_count: int) -> np.ndarray:
    distinct = np.empty((0, 2), np.uint64)
    for chunk in _chunks(hashes):  # one text may have a million copies
        both = np.concatenate([distinct, chunk])
        both = both.take(np.argsort(both[:, 1]), axis=0)
        distinct = both.compress(np.append(True, (both[1:] != both[:-1]).any(axis=1)), axis=0)
    targets = (_places(distinct, page_count) - np.uint64(places.start)).astype(np.uint16)
    order = np.argsort(targets, kind="stable")
    counts = np.bincount(targets, minlength=len(places))
    slots = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    pages = np.zeros(len(places), PAGE)
    pages["slots"][targets[order], slots] = distinct[:, 1][order]
    return pages
