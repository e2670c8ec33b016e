"""The record of one piece of finished work, and the totals of a job.

Exports, builds, dedupe and the `datasets` cache all store this one type. `reuse` judges it.
"""

import json
from dataclasses import dataclass, field
from typing import Any, Self

import msgspec

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import FileError, MissingFileError, storage_errors
from rp2_utils.read.rows import Outcome, Tally
from rp2_utils.reports import Failure, warn_of_failures
from rp2_utils.steps.exclude import ListSize
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Bucket, Fingerprint, Store

FORMAT_VERSION = 3


class FileEntry(msgspec.Struct, frozen=True, omit_defaults=True):
    """A file that a job wrote, with what is needed to tell later whether it is intact."""

    path: str
    bytes: int
    sha256: str | None = None  # only for a file in DEST
    # What changes whenever the file is written: its time in a folder, and its ETag in a bucket.
    stamp: int | str | None = None
    rows: int | None = None
    # For a work file of dedupe or of the shuffle: the range of keys or buckets that it holds.
    part: tuple[int, int] | None = None
    # For a build's staged shard: its rows, tokens and bytes in each split.
    splits: dict[str, dict[str, int]] | None = None

    @classmethod
    def of(cls, store: Store, path: str, **details: Any) -> Self:
        """The entry of a file that has just been written."""
        size, stamp = size_and_stamp(store, path) or (0, None)
        return cls(path, size, stamp=stamp, **details)

    def for_manifest(self) -> dict[str, Any]:
        return {"path": self.path, "rows": self.rows, "bytes": self.bytes, "sha256": self.sha256}


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """The files that a piece of work made, and what they were made from.

    A field is None where it does not apply, or where an earlier release did not record it.
    """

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
    # The counts of rows, as `Tally.to_json` gives them.
    tally: dict[str, Any] | None = None
    # The edition of the rules under which the rows were made: see `corrections`.
    edition: int = 1
    # Why the latest try skipped the shard. An export keeps the `files` of an earlier try.
    error: Failure | None = None
    # Set by an export that found the work unusable, so that no rank's manifest counts it.
    is_stale: bool = False

    @property
    def is_finished(self) -> bool:
        return self.files is not None and not self.error and not self.is_stale

    def outcome(self) -> Outcome[None]:
        if self.error:
            cause = self.error.error.removeprefix(f"{self.error.path}: ")
            return Outcome(None, Tally(), FileError.about(self.error.path, cause))
        assert self.tally
        return Outcome(None, Tally.from_json(self.tally), None, self.inputs or {})

    def to_json(self) -> dict[str, Any]:
        return dict(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        return msgspec.convert(_from_version_1(stored), cls)

    def save(self, store: Store, path: str) -> None:
        put_bytes(store, path, self._stored())

    def save_in_place(self, folder: Folder, path: str) -> None:
        """Save it with no temporary file, and without waiting for the disk.

        A crash can leave it cut or absent, so this is for work that may then be redone. Delete
        any earlier record first, since that may be a link.
        """
        with storage_errors(target := folder.root / path):
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(self._stored())

    def _stored(self) -> bytes:
        return json.dumps({"format_version": FORMAT_VERSION} | self.to_json()).encode()

    @classmethod
    def load(cls, store: Store, path: str) -> Self:
        """Read a record. An absent, damaged or too new one is empty, so its work is redone."""
        try:
            stored = dict(json.loads(fetch_bytes(store, path)))
            is_known = stored.get("format_version", 1) <= FORMAT_VERSION
            return cls.from_json(stored) if is_known else cls()
        except (MissingFileError, ValueError, TypeError, msgspec.ValidationError):
            return cls()


def _from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
    """A stored record in the current format.

    Format version 1 had other names for some fields, and gave an error as a text or as a pair.
    """
    renamed = {"basis": "listed", "compared_with": "after"}
    stored = {renamed.get(key, key): value for key, value in stored.items()}
    if (error := stored.get("error")) and not isinstance(error, dict):
        path, cause = error.partition(": ")[::2] if isinstance(error, str) else error
        return {"error": {"path": path, "error": f"{path}: {cause}"}}
    if shards := stored.get("shards"):  # a finished build had a receipt for each shard
        used = [one for one in shards.values() if not one["error"]]
        stored["inputs"] = {path: found for one in used for path, found in one["inputs"].items()}
        stored["source"] = next((one["source"] for one in used), None)
    if stored.get("files"):
        stored["files"] = [{"stamp": one.get("mtime")} | one for one in stored["files"]]
    return stored


@dataclass
class Totals:
    """The sum of the outcomes of a job's shards."""

    tally: Tally = field(default_factory=Tally)
    failed: list[Failure] = field(default_factory=list)
    shards: int = 0

    def add(self, shard: Shard, outcome: Outcome[Any], is_new: bool = True) -> None:
        """Count a shard. Its warnings are given only if it `is_new`, that is, read by this run."""
        if is_new:
            outcome.tally.warn(shard)
        self.shards += 1
        self.tally.add(outcome.tally)
        if outcome.error:
            self.failed.append(Failure.of(outcome.error))

    @property
    def note(self) -> str:
        """The totals so far, for the progress line."""
        skipped = f", {len(self.failed):,} shards skipped" if self.failed else ""
        return f"{self.tally.rows_kept:,} rows{skipped}"

    def finish(self, lists: ListSize | None = None) -> dict[str, Any]:
        """Warn of the skipped shards, and return the fields of a ReadReport."""
        self.tally.warn_of_tokens()
        warn_of_failures("Skipped a shard.", failed := sorted(self.failed))
        counts = (lists or ListSize()).report_of(self.tally)
        return {"shards": self.shards, "failed": failed, **counts}


def size_and_stamp(store: Store, path: str) -> tuple[int, int | str] | None:
    """A file's size, and its time in a folder or its ETag in a bucket. None if it is absent."""
    if isinstance(store, Bucket):
        return next(
            ((size, etag) for name, size, etag in store.objects(path) if name == path), None
        )
    found = store.stamp(path)
    return (found[0], found[1]) if found else None
