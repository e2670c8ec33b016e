"""Deciding whether earlier work may be used again. Every job asks `can_reuse`."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from msgspec import structs

from rp2_utils.corpus.columns import INPUT_IDS
from rp2_utils.corpus.shard import BANDS, MINHASH, Shard, bands_column
from rp2_utils.dest.records import size_and_stamp, skip_of
from rp2_utils.errors import MissingFileError
from rp2_utils.read.json_lines import STRAY_LINES
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome
from rp2_utils.read.signals import WHOLE
from rp2_utils.reports import advise
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.compute import ComputeSignals
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.steps.mask import is_maskable, mask_in
from rp2_utils.storage.copies import local_copy, sha256_at
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Bucket, Store, fingerprint_of
from rp2_utils.stored.migrations import EDITION, Job, correction_of, is_current
from rp2_utils.stored.records import FileEntry, Record

# In a bucket, a selection of up to this many shards is found by listing the shards' own folders.
# For a larger one, whole snapshots are listed.
_FEW_SHARDS = 100


@dataclass(frozen=True)
class Basis:
    """What a piece of work would be made from if it were done now. See `Record` for the fields."""

    identity: str | None = None
    listed: list[str] | str | None = None
    after: str | None = None
    # For work on one shard: whether the source still has the files that a record names.
    has_same_inputs: Callable[[Record], bool] = lambda _: True
    # For work that made rows: the correction of our rules, if any, that would change them.
    correction_of: Callable[[Record], str | None] = lambda _: None


class FilePlace(Protocol):
    """Where the files of some work are."""

    def has_intact(self, entry: FileEntry) -> bool: ...


def can_reuse(record: Record, basis: Basis, place: FilePlace | None) -> bool:
    """Whether doing the work again would give what the record's files hold.

    A record is judged by the fields that it has. With no `place`, its files are not looked at.
    """
    pairs = (
        (record.identity, basis.identity),
        (record.listed, basis.listed),
        (record.after, basis.after),
    )
    return (
        record.files is not None
        and all(recorded is None or recorded == now for recorded, now in pairs)
        and not basis.correction_of(record)
        and (place is None or all(map(place.has_intact, record.files)))
        and basis.has_same_inputs(record)
    )


@dataclass
class DestState:
    """What an export has found out about DEST. See `migrations.Job` for the fields."""

    has_superseded_settings: bool = False
    keeps_manifest: bool = False


class ShardBases:
    """Gives the Basis of each shard of one job, and the Record of a shard that has been read."""

    def __init__(
        self, reader: Reader, fetching: Reader | None = None, dest: DestState | None = None
    ) -> None:
        """`fetching` is the reader that reads the source, if it has more columns than `reader`."""
        self._identity_reader, self._reader = reader, fetching or reader
        self._is_same_corpus: dict[str | None, bool | None] = {}
        self._dest = dest or DestState()

    @cached_property
    def _identities(self) -> dict[str, str]:
        return self._identity_reader.identity_by_language()

    def of(self, shard: Shard, if_absent: bool = False, trusts_mirror: bool = False) -> Basis:
        """The shard's basis.

        If a record is from another source, and this source lacks one of its files, the inputs count
        as the same only with `if_absent`. With `trusts_mirror`, a mirror is taken not to have
        changed since the record was made.
        """

        def has_same_inputs(record: Record) -> bool:
            verdict = self._compare_inputs(shard, record, trusts_mirror)
            return if_absent if verdict is None else verdict

        def correction(record: Record) -> str | None:
            return None if is_current(record) else correction_of(record, self._job(shard))

        listed = self._reader.listed(shard)
        return Basis(self._identities[shard.language], listed, None, has_same_inputs, correction)

    def _job(self, shard: Shard) -> Job:
        # The reader of a first pass lacks the exclusion.
        reader, exclusion = self._reader, exclusion_in(self._identity_reader.steps)
        needed = reader.needs(shard)
        has_strings = any(
            one.name == INPUT_IDS or is_maskable(one.name, one.type) for one in reader.schema
        )
        computing = (step for step in reader.steps if isinstance(step, ComputeSignals))
        return Job(
            identity=self._identities[shard.language],
            stray_lines=STRAY_LINES,
            is_near_dedupe=not needed.isdisjoint(map(bands_column, BANDS)),
            drops_exact_copies=reader.options.dedupe == "selection",
            excludes_lists=bool(exclusion and exclusion.entries),
            excludes_builds=bool(exclusion and exclusion.builds),
            excludes_copies=bool(exclusion and exclusion.takes_copies),
            masks_columns=bool(mask_in(reader.steps)) and has_strings,
            edits_text=any(step.changes_text for step in reader.steps),
            gives_signal_spans=WHOLE in needed,
            filters_by_address=any(
                isinstance(one, ApplyRecipe) and one.recipe.lists for one in reader.steps
            ),
            has_superseded_settings=self._dest.has_superseded_settings,
            keeps_manifest=self._dest.keeps_manifest,
            decontaminates=bool(reader.options.decontaminate),
            word_list_suffixes={
                path.suffix.lower() for step in computing for path in step.paths.values()
            },
        )

    def absent_input(self, record: Record) -> str | None:
        """A file that the record was made from, and that the source is known to lack now."""
        origin = self._reader.origin
        inputs = (record.inputs or {}) if origin.can_compare_files else {}
        return next(
            (path for path in inputs if origin.is_unchanged(path, inputs[path]) is None), None
        )

    def record(self, basis: Basis, outcome: Outcome[list[FileEntry]]) -> Record:
        if outcome.error:
            return skip_of(outcome.error)
        return Record(
            files=outcome.value or [],
            identity=basis.identity,
            source=self._reader.source.label,
            inputs=outcome.inputs,
            listed=basis.listed,
            after=basis.after,
            tally=outcome.tally.to_counts(),
            edition=EDITION,
        )

    def _compare_inputs(self, shard: Shard, record: Record, trusts_mirror: bool) -> bool | None:
        """Whether the shard's files are those that the record was made from.

        None if that cannot be known, because the record is from another source and this one lacks a
        file.
        """
        if record.inputs is None:
            return True
        origin, is_from_here = self._reader.origin, record.source == self._reader.source.label
        paths = set(self._reader.paths(shard))
        # A minhash file that the host has lost is read only while a mirror holds it.
        if is_from_here and origin.index.presumes_lost(shard, MINHASH):
            paths |= record.inputs.keys() & {shard.path(MINHASH)}
        if record.inputs.keys() != paths:
            return False
        if is_from_here and trusts_mirror and not origin.checksum(shard):
            return True
        if origin.can_compare_files:
            found = {origin.is_unchanged(*pair) for pair in record.inputs.items()}
            if False in found:
                return False
            # A file that has gone from the record's own source counts as unchanged, since users
            # delete a mirror to make room.
            return True if is_from_here or None not in found else None
        if is_from_here or not record.inputs:  # a web server's files are taken not to change
            return True
        if record.source not in self._is_same_corpus:
            self._is_same_corpus[record.source] = self._fetch_and_compare(shard, record)
        return self._is_same_corpus[record.source]

    def _fetch_and_compare(self, shard: Shard, record: Record) -> bool | None:
        """Fetch a shard's files, and compare them with those from the record's source.

        The answer for this one shard is used for all that came from that source.
        """
        advise("Comparing %s with its copy from %s.", shard.tag, record.source)
        for path, recorded in (record.inputs or {}).items():
            try:
                with local_copy(self._reader.source, path) as file:
                    if fingerprint_of(file, path) != recorded:
                        return False
            except MissingFileError:
                return None
        return True


class StoredFiles:
    """Checks files in a folder or a bucket against their entries, with few requests."""

    def __init__(self, store: Store) -> None:
        self._store = store
        # A bucket is listed a folder at a time. This has the latest listing under each top folder.
        self._listed: dict[str, tuple[str, dict[str, tuple[int, str]]]] = {}
        # The files that had to be read because their stamps had changed, as in a copy.
        self.new_stamps: dict[str, int | str] = {}

    def _size_and_stamp(self, path: str) -> tuple[int, int | str] | None:
        if isinstance(self._store, Bucket):
            top, folder = path.partition("/")[0], "/".join(path.split("/")[:-1][:2])
            if self._listed.get(top, ("",))[0] != folder:
                objects = self._store.objects(f"{folder}/")
                self._listed[top] = folder, {name: (size, etag) for name, size, etag in objects}
            if path in self._listed[top][1]:  # if not, another rank may since have written it
                return self._listed[top][1][path]
        return size_and_stamp(self._store, path)

    def has_at_its_size(self, entry: FileEntry) -> bool:
        found = self._size_and_stamp(entry.path)
        return found is not None and found[0] == entry.bytes

    def has_intact(self, entry: FileEntry) -> bool:
        """Whether the file is as recorded. It is read only if its stamp has changed."""
        found = self._size_and_stamp(entry.path)
        if found is None or found[0] != entry.bytes:
            return False
        if entry.stamp in (None, found[1]):
            return True
        if entry.sha256 is None or sha256_at(self._store, entry.path) != entry.sha256:
            return False
        self.new_stamps[entry.path] = found[1]
        return True

    def restamped(self, files: Iterable[FileEntry]) -> list[FileEntry]:
        """The entries with their new stamps, so that the next run need not read the files again."""
        return [
            structs.replace(entry, stamp=self.new_stamps.pop(entry.path, entry.stamp))
            for entry in files
        ]


def digest_of_inputs(reader: Reader) -> str:
    """One digest of the selection's files, for work that is reused whole or not at all."""
    digest = hashlib.sha256()
    found: Iterable[object] = ()
    if reader.origin.checksum(reader.selection[0]):
        found = map(reader.origin.checksum, reader.selection)
    elif isinstance(reader.source, Folder):
        paths = (path for shard in reader.selection for path in reader.paths(shard))
        found = map(reader.source.fingerprint, paths)
    elif isinstance(reader.source, Bucket) and reader.origin.can_compare_files:
        found = _objects_in(reader.source, reader)
    for one in found:
        digest.update(str(one).encode())
    return digest.hexdigest()


def _objects_in(bucket: Bucket, reader: Reader) -> Iterator[tuple[str, int, str]]:
    """The name, size and ETag of the selection's files.

    Whole folders are listed, since a request for each file would take longer.
    """
    selection = reader.selection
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
        for found in bucket.objects(f"{folder}/"):
            if (shard := Shard.named(found[0])) and shard in selection:
                yield found
