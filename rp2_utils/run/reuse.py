"""The one answer to "may this earlier work be used again?\""""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Protocol

from rp2_utils.corpus.shard import MINHASH, Shard
from rp2_utils.errors import MissingFileError
from rp2_utils.reports import Failure
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.reader import Reader
from rp2_utils.request.request import Request
from rp2_utils.run.records import FileEntry, Record
from rp2_utils.transfer.damage import local_copy
from rp2_utils.transfer.fingerprint import fingerprint_of, sha256_of
from rp2_utils.transfer.folder import Folder
from rp2_utils.transfer.source import Bucket

# Up to this many shards are looked up in their own folders of a bucket, and more by snapshot.
_FEW_SHARDS = 100

log = logging.getLogger("rp2_utils")


class FilePlace(Protocol):
    """Where the files of some work are."""

    def stamp(self, path: str) -> list[int] | None: ...


@dataclass(frozen=True)
class Basis:
    """What a piece of work would be made from if it were done now. See `Record` for the fields."""

    identity: str | None = None
    listed: list[str] | str | None = None
    after: str | None = None
    # For work on one shard: whether the source still has the files that a record names.
    has_same_inputs: Callable[[Record], bool] = lambda _: True


def can_reuse(record: Record, basis: Basis, place: FilePlace | None) -> bool:
    """Whether doing the work again would give what the record's files hold.

    A record from an earlier release is judged by what it recorded. With no `place`, its files are
    not looked at.
    """
    pairs = (
        (record.identity, basis.identity),
        (record.listed, basis.listed),
        (record.after, basis.after),
    )
    return (
        record.files is not None
        and all(recorded is None or recorded == now for recorded, now in pairs)
        and (place is None or not any(changed_files(record.files, place)))
        and basis.has_same_inputs(record)
    )


def changed_files(files: Iterable[FileEntry], place: FilePlace) -> Iterator[FileEntry]:
    """Those that are not as they were made. A file is read only if its time has changed."""
    for entry in files:
        stamp = place.stamp(entry.path)
        if stamp is None or stamp[0] != entry.bytes:
            yield entry
        elif isinstance(place, Folder) and entry.mtime not in (None, stamp[1]):
            with place.open_in_place(entry.path) as file:
                is_same = entry.sha256 is not None and sha256_of(file) == entry.sha256
            if not is_same:
                yield entry


class ShardBases:
    """The basis of each shard of one request."""

    def __init__(self, request: Request, reader: Reader | None = None) -> None:
        """`reader` is the one that reads the source, if that is not the request's own."""
        self._request, self._reader = request, reader or request.reader
        self._is_same_corpus: dict[str | None, bool] = {}

    @cached_property
    def _identities(self) -> dict[str, str]:
        return self._request.identity_by_language()

    def of(self, shard: Shard, looks_at_source: bool = True) -> Basis:
        """Without `looks_at_source`, a mirror is taken not to have changed since the record."""
        inputs = partial(self._has_same_inputs, shard, looks_at_source)
        return Basis(self._identities[shard.language], self._reader.listed(shard), None, inputs)

    def record(self, basis: Basis, outcome: Outcome[list[FileEntry]]) -> Record:
        if outcome.error:
            return Record(error=Failure.of(outcome.error))
        return Record(
            files=outcome.value or [],
            identity=basis.identity,
            source=self._reader.source.label,
            inputs=outcome.inputs,
            listed=basis.listed,
            after=basis.after,
            tally=outcome.tally.to_json(),
        )

    def _has_same_inputs(self, shard: Shard, looks_at_source: bool, record: Record) -> bool:
        if record.inputs is None:
            return True
        origin, is_from_here = self._reader.origin, record.source == self._reader.source.label
        paths = set(self._reader.paths(shard))
        # A minhash file that the host has lost is read only while a mirror holds it.
        if is_from_here and self._request.scope.index.presumes_lost(shard, MINHASH):
            paths |= record.inputs.keys() & {shard.path(MINHASH)}
        if record.inputs.keys() != paths:
            return False
        if is_from_here and not looks_at_source and not self._request.scope.export:
            return True
        if origin.can_compare_files:
            found = (origin.is_unchanged(*pair) for pair in record.inputs.items())
            # An absent file counts as unchanged: users delete a mirror to make room.
            return all(is_from_here if same is None else same for same in found)
        if is_from_here or not record.inputs:  # a web server's files are taken not to change
            return True
        if record.source not in self._is_same_corpus:
            self._is_same_corpus[record.source] = self._fetch_and_compare(shard, record)
        return self._is_same_corpus[record.source]

    def _fetch_and_compare(self, shard: Shard, record: Record) -> bool:
        """One shard stands for all that came from the same earlier source."""
        log.warning("Comparing %s with its copy from %s.", shard.tag, record.source)
        for path, recorded in (record.inputs or {}).items():
            try:
                with local_copy(self._reader.source, path) as file:
                    if fingerprint_of(file, path) != recorded:
                        return False
            except MissingFileError:
                return False
        return True


def digest_of_inputs(request: Request, with_etags: bool = True) -> str:
    """One digest of the selection's files, for work that is reused whole or not at all."""
    reader, export, digest = request.reader, request.scope.export, hashlib.sha256()
    found: Iterable[object] = ()
    if export:
        found = map(export.sha256, request.selection)
    elif isinstance(reader.source, Folder):
        paths = (path for shard in request.selection for path in reader.paths(shard))
        found = map(reader.source.fingerprint, paths)
    elif isinstance(reader.source, Bucket) and reader.origin.can_compare_files:
        found = (one if with_etags else one[:2] for one in _objects_in(reader.source, request))
    for one in found:
        digest.update(str(one).encode())
    return digest.hexdigest()


def _objects_in(bucket: Bucket, request: Request) -> Iterator[tuple[str, int, str]]:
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
        for found in bucket.objects(f"{folder}/"):
            if (shard := Shard.named(found[0])) and shard in selection:
                yield found
