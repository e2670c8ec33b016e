"""Checking an export or a build against its manifest."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

from rp2_utils.errors import CorruptFileError, MissingFileError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.large_fetch import tell_of_fetch
from rp2_utils.reports import Failure, VerifyReport
from rp2_utils.run.loop import job_loop
from rp2_utils.steps import remembered
from rp2_utils.storage.copies import sha256_at, with_file
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.manifests import MANIFEST, manifest_name
from rp2_utils.storage.source import BUILD_FOLDERS, TOKENIZER_FOLDER, Store
from rp2_utils.stored.codec import Damaged
from rp2_utils.stored.manifest_files import (
    check_no_field_twice,
    damaged_manifest,
    listed_in,
    read_manifest,
)
from rp2_utils.stored.manifests import BuildManifest, ExportManifest, ListedFile

_CURE = "Delete it, and run the same command again."
_STRAY_CURE = "Run the same command again or, if the file is your own, move it away."
_FOLDERS = ("data", "clusters", *BUILD_FOLDERS)
# A file that is not in the manifest is reported only if a tool would take it for data.
_DATA_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".bin", ".ds")


class _Expected(NamedTuple):
    path: str
    sha256: str


def verify_against_manifest(store: Store, options: Options) -> VerifyReport:
    if options.repair:
        raise UsageError(
            f"{store.label} is not a mirror, so it cannot be repaired. Delete its damaged files, "
            "and run the command that made it again."
        )
    if store.size(MANIFEST) is None:
        raise MissingFileError.about(MANIFEST, f"not in {store.label}. Run the same command again.")
    try:
        return with_file(store, MANIFEST, lambda manifest: _verify(store, manifest, options))
    except Damaged as error:
        raise CorruptFileError.about(
            MANIFEST, str(error).removeprefix(f"{manifest_name(store)} is ")
        ) from None


def _verify(store: Store, file: IO[bytes], options: Options) -> VerifyReport:
    head = read_manifest(file, name := manifest_name(store))
    listed: Iterable[ListedFile]
    stale: Iterable[ListedFile] = ()
    if isinstance(head, BuildManifest):  # an unfinished one does not know how many shards it needs
        unfinished, listed = 0 if head.complete else 1, head.all_files
        tell_of_fetch(store, sum(entry.bytes for entry in head.all_files), None)
    elif head:
        unfinished = head.shards.selected - head.shards.finished
        each = partial(listed_in, file, name, head)
        if not isinstance(store, Folder):  # which spares a folder's long list a second reading
            tell_of_fetch(store, sum(entry.bytes for entry in each(ExportManifest.FILES)), None)
        listed = chain(each(ExportManifest.FILES), each(ExportManifest.CLUSTER_FILES))
        stale = each(ExportManifest.STALE_FILES)
        check_no_field_twice(file, name)
        deque(each(ExportManifest.SKIPPED), 0)  # reading a list checks it
    else:
        raise damaged_manifest(name, "it is not that of an export or a build")
    # The paths in the manifest, as hashes, since millions of paths would take a gigabyte.
    named: set[int] = set()
    absent: list[str] = []
    damaged: list[Failure] = []

    def entries() -> Iterator[_Expected]:
        for entry in listed:
            folder, *rest = entry.path.split("/")
            if folder not in (*_FOLDERS, TOKENIZER_FOLDER) or ".." in rest:
                raise damaged_manifest(name, f"{entry.path} is outside the data folders")
            named.add(hash(entry.path))
            yield _Expected(entry.path, entry.sha256)

    def record(entry: _Expected, digest: str | None) -> None:
        if digest is None:
            absent.append(entry.path)
        elif digest != entry.sha256:
            damaged.append(
                Failure.about(entry.path, f"its SHA-256 is not the recorded one. {_CURE}")
            )

    def remembered_files() -> Iterator[_Expected]:
        try:
            index = remembered.stored_index(store)
        except remembered.UnusableRecord:
            damaged.append(Failure.about(remembered.INDEX, f"damaged. {_CURE}"))
            return
        if index:
            yield from dict.fromkeys(_Expected(one.path, one.sha256) for one in index.files)
        elif any(store.walk(remembered.FOLDER)):
            absent.append(remembered.INDEX)

    with job_loop(options.running) as loop, loop.progress("verify", None, "file") as progress:
        loop.check_workers_see(store)
        loop.run(partial(_sha256, store), entries(), record, progress, name_of=lambda one: one.path)
        intact = len(named) - len(absent) - len(damaged)
        # The index of what a pool remembers is written when no shard is outstanding.
        if isinstance(head, ExportManifest) and not head.shards.outstanding:
            loop.run(partial(_sha256, store), remembered_files(), record)
    # Stale files are not strays: their shards are already counted as unfinished.
    named.update(hash(entry.path) for entry in stale)
    for folder in _FOLDERS:
        for path in store.walk(folder):
            if path.endswith(_DATA_SUFFIXES) and hash(path) not in named:
                damaged.append(Failure.about(path, f"not in the manifest. {_STRAY_CURE}"))
    return VerifyReport(store.label, intact, [], sorted(absent), sorted(damaged), [], unfinished)


def _sha256(store: Store, entry: _Expected) -> str | None:
    try:
        return sha256_at(store, entry.path)
    except MissingFileError:
        return None
