"""Checking an export or a build against its manifest."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from rp2_utils.errors import CorruptFileError, MissingFileError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.reports import Failure, VerifyReport
from rp2_utils.run.loop import job_loop
from rp2_utils.steps import remembered
from rp2_utils.storage.copies import with_file
from rp2_utils.storage.manifests import (
    BUILD,
    FORMAT_VERSION,
    MANIFEST,
    UNREADABLE,
    manifest_head,
    manifest_items,
)
from rp2_utils.storage.source import BUILD_FOLDERS, TOKENIZER_FOLDER, Store, sha256_of
from rp2_utils.stored.versions import check_version

_CURE = "Delete it, and run the same command again."
_STRAY_CURE = "Run the same command again or, if the file is your own, move it away."
_LISTS = ("files", "cluster_files", "tokenizer_files")
_FOLDERS = ("data", "clusters", *BUILD_FOLDERS)
# A file that is not in the manifest is reported only if a tool would take it for data.
_DATA_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".bin", ".ds")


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
    except UNREADABLE as error:
        cause = str(error).splitlines()[0]
        raise CorruptFileError.about(MANIFEST, f"damaged ({cause}). {_CURE}") from None


def _verify(store: Store, manifest: IO[bytes], options: Options) -> VerifyReport:
    head = check_version(manifest_head(manifest), FORMAT_VERSION, MANIFEST)
    if head.get("kind") == BUILD:  # an unfinished build does not know how many shards it needs
        unfinished = 0 if head["complete"] else 1
    else:
        unfinished = head["shards"]["selected"] - head["shards"]["finished"]
    # The paths in the manifest, as hashes, since millions of paths would take a gigabyte.
    named: set[int] = set()
    absent: list[str] = []
    damaged: list[Failure] = []

    def entries() -> Iterator[dict[str, Any]]:
        for name in _LISTS:
            for entry in manifest_items(manifest, f"{name}.item"):
                folder, *rest = entry["path"].split("/")
                if folder not in (*_FOLDERS, TOKENIZER_FOLDER) or ".." in rest:
                    raise KeyError(f"{entry['path']} is outside the data folders")
                named.add(hash(entry["path"]))
                yield entry

    def record(entry: dict[str, Any], digest: str | None) -> None:
        if digest is None:
            absent.append(entry["path"])
        elif digest != entry["sha256"]:
            damaged.append(
                Failure.about(entry["path"], f"its SHA-256 is not the recorded one. {_CURE}")
            )

    def remembered_files() -> Iterator[dict[str, Any]]:
        try:
            index = remembered.stored_index(store)
        except remembered.UnusableRecord:
            damaged.append(Failure.about(remembered.INDEX, f"damaged. {_CURE}"))
            return
        if index:
            files = {one.path: one.sha256 for one in index.files}
            yield from ({"path": path, "sha256": digest} for path, digest in files.items())
        elif any(store.walk(remembered.FOLDER)):
            absent.append(remembered.INDEX)

    with job_loop(options) as loop, loop.progress("verify", None, "file") as progress:
        loop.check_workers_see(store)
        loop.run(partial(_sha256, store), entries(), record, progress)
        intact = len(named) - len(absent) - len(damaged)
        # The index of what a pool remembers is written when no shard is outstanding.
        if head.get("kind") != BUILD and not head["shards"]["outstanding"]:
            loop.run(partial(_sha256, store), remembered_files(), record)
    # Stale files are not strays: their shards are already counted as unfinished.
    named.update(map(hash, manifest_items(manifest, "stale_files.item.path")))
    for folder in _FOLDERS:
        for path in store.walk(folder):
            if path.endswith(_DATA_SUFFIXES) and hash(path) not in named:
                damaged.append(Failure.about(path, f"not in the manifest. {_STRAY_CURE}"))
    return VerifyReport(store.label, intact, [], sorted(absent), sorted(damaged), [], unfinished)


def _sha256(store: Store, entry: dict[str, Any]) -> str | None:
    try:
        return with_file(store, entry["path"], sha256_of)
    except MissingFileError:
        return None
