"""The one answer to "may this earlier work be used again?"

A receipt records what some work was made from, and what it made. It is checked against both.
Receipts that lack a field, as those of the first release do, are trusted for that field.
"""

import hashlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import IO, Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import MissingFileError
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.request import Request
from rp2_utils.transfer.damage import local_copy
from rp2_utils.transfer.fingerprint import Fingerprint, agree, fingerprint_of, sha256_of
from rp2_utils.transfer.source import Bucket, Store

Receipt = dict[str, Any]
# A file that was made: its `path` and `bytes`, and perhaps its `sha256` and `mtime`.
FileEntry = dict[str, Any]
_FEW_SHARDS = 100
log = logging.getLogger("rp2_utils")


def entry_for(store: Store, path: str) -> FileEntry:
    """For a file that has just been written."""
    stamp = store.stamp(path) or [0]
    return {"path": path, **dict(zip(("bytes", "mtime"), stamp, strict=False))}


def publish(store: Store, path: str, file: IO[bytes]) -> FileEntry:
    """Give a finished file its name. Its entry has a checksum, for a manifest."""
    entry = {"path": path, "bytes": file.seek(0, 2), "sha256": sha256_of(file)}
    store.put(path, file)
    return entry | entry_for(store, path) if store.keeps_times else entry


def are_intact(store: Store, files: Iterable[FileEntry]) -> bool:
    """Whether the files are as they were made. One is read only if its time has changed."""
    for entry in files:
        stamp = store.stamp(entry["path"])
        if stamp is None or stamp[0] != entry["bytes"]:
            return False
        if "mtime" in entry and stamp[1:] not in ([], [entry["mtime"]]):
            if "sha256" not in entry:
                return False
            with local_copy(store, entry["path"]) as file:
                if sha256_of(file) != entry["sha256"]:
                    return False
    return True


@dataclass
class Freshness:
    """Makes and judges the receipts of one request's shards."""

    request: Request

    def __post_init__(self) -> None:
        self._source = self.request.reader.source
        self._is_same_corpus: dict[str, bool] = {}

    @cached_property
    def _identities(self) -> dict[str, str]:
        return self.request.identity_by_language()

    def made_from(self, shard: Shard, outcome: Outcome[Any]) -> Receipt:
        """The fields of a receipt that `is_current` looks at."""
        return {
            "identity": self._identities[shard.language],
            "source": self._source.label,
            "inputs": outcome.inputs,
        }

    def has_same_options(self, shard: Shard, receipt: Receipt) -> bool:
        identity = self._identities[shard.language]
        return bool(receipt.get("identity", identity) == identity)

    def is_from_here(self, receipt: Receipt) -> bool:
        return bool(receipt.get("source", self._source.label) == self._source.label)

    def is_current(self, shard: Shard, receipt: Receipt) -> bool:
        """Whether the options and the source's files are those that the receipt records."""
        if not self.has_same_options(shard, receipt):
            return False
        inputs: dict[str, Fingerprint] = receipt.get("inputs", {})
        if self.request.reader.origin.can_fingerprint:
            return all(self._is_unchanged(*pair, receipt) for pair in inputs.items())
        if not inputs or self.is_from_here(receipt):  # a web server's files are taken not to change
            return True
        if receipt["source"] not in self._is_same_corpus:
            self._is_same_corpus[receipt["source"]] = self._refetch_and_compare(shard, receipt)
        return self._is_same_corpus[receipt["source"]]

    def _is_unchanged(self, path: str, recorded: Fingerprint, receipt: Receipt) -> bool:
        found = self.request.reader.origin.fingerprint(path)
        # Users delete a mirror's files once those are exported, to make room.
        return self.is_from_here(receipt) if found is None else agree(found, recorded)

    def _refetch_and_compare(self, shard: Shard, receipt: Receipt) -> bool:
        """One shard stands for all that came from the same earlier source."""
        log.warning("Comparing %s with its copy from %s.", shard.tag, receipt["source"])
        for path in receipt["inputs"].keys() & self.request.reader.paths(shard):
            try:
                with local_copy(self._source, path) as file:
                    if not agree(fingerprint_of(file, path), receipt["inputs"][path]):
                        return False
            except MissingFileError:
                return False
        return True


def stamp_of_inputs(request: Request) -> str:
    """One digest of the selection's files, for work that is reused whole or not at all."""
    reader, digest = request.reader, hashlib.sha256()
    if isinstance(reader.source, Bucket) and reader.origin.can_fingerprint:
        for found in _sizes_in_bucket(request, reader.source):
            digest.update(str(found).encode())
    elif reader.origin.can_fingerprint:
        for shard in request.selection:
            for path in reader.paths(shard):
                digest.update(str(reader.origin.fingerprint(path)).encode())
    return digest.hexdigest()


def _sizes_in_bucket(request: Request, bucket: Bucket) -> Iterator[tuple[str, int]]:
    """Lists whole folders, since a request for each file would take longer than the listing."""
    reader, selection = request.reader, request.selection
    is_small = len(selection) <= _FEW_SHARDS
    shards = selection if is_small else selection.examples()
    paths = {path for shard in shards for path in reader.paths(shard)}
    if is_small:
        folders = {path.rpartition("/")[0] for path in paths}
    else:
        tops = {path.partition("/")[0] for path in paths}
        folders = {
            f"{top}/{snapshot}" for top in tops for snapshot in selection.count_by("snapshot")
        }
    for folder in sorted(folders):
        for path, size in bucket.sizes(f"{folder}/"):
            shard = Shard.named(path) or Shard.named(path.rpartition(".")[0])
            if shard and shard in selection:
                yield path, size
