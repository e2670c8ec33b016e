"""Checking an export against its manifest."""

from collections.abc import Iterator
from functools import partial
from typing import IO, Any

import ijson

from rp2_utils.corpus.options import Options
from rp2_utils.corpus.shard import SHARD_COUNT, Shard
from rp2_utils.corpus.stored import check_version
from rp2_utils.errors import CorruptFileError, MissingFileError, UsageError
from rp2_utils.jobs.manifest import FORMAT_VERSION, MANIFEST, manifest_field
from rp2_utils.jobs.reports import Failure, VerifyReport
from rp2_utils.jobs.writing import sha256_of
from rp2_utils.parallel.executors import runner_for
from rp2_utils.parallel.progress import Progress
from rp2_utils.transfer.damage import with_file
from rp2_utils.transfer.source import Store

_CURE = "Delete it, and run the same export again."
_FOLDERS = {"data": "files", "clusters": "cluster_files"}


def verify_export(store: Store, options: Options) -> VerifyReport:
    if options.repair:
        raise UsageError(f"{store.label} is an export. Delete its damaged files, and export again.")
    if store.size(MANIFEST) is None:
        raise MissingFileError.about(MANIFEST, f"not in {store.label}. Run the same export again.")
    try:
        return with_file(store, MANIFEST, lambda manifest: _verify(store, manifest, options))
    except (ijson.JSONError, KeyError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise CorruptFileError.about(MANIFEST, f"damaged ({cause}). {_CURE}") from None


def _verify(store: Store, manifest: IO[bytes], options: Options) -> VerifyReport:
    field = partial(manifest_field, manifest)
    check_version({"format_version": field("format_version")}, FORMAT_VERSION, MANIFEST)
    shards, suffix = field("shards"), field("options")["format"]
    named = {folder: bytearray(SHARD_COUNT) for folder in _FOLDERS}

    def entries() -> Iterator[dict[str, Any]]:
        for folder, key in _FOLDERS.items():
            manifest.seek(0)
            for entry in ijson.items(manifest, f"{key}.item"):
                if (shard := _shard_at(entry["path"], folder, suffix)) is None:
                    raise KeyError(f"{entry['path']} is no path of an export")
                named[folder][shard.ordinal] = 1
                yield entry

    intact, absent, damaged = 0, [], []
    with (
        runner_for(options.workers, options.scheduler) as runner,
        Progress("verify", None, "file") as progress,
    ):
        for entry, digest in runner.run(partial(_sha256, store), entries()):
            progress.advance()
            if digest == entry["sha256"]:
                intact += 1
            elif digest is None:
                absent.append(entry["path"])
            else:
                damaged.append(
                    Failure.about(entry["path"], f"its SHA-256 is not the manifest's. {_CURE}")
                )
    for folder, marks in named.items():
        for path in store.walk(folder):
            shard = _shard_at(path, folder, suffix)
            # Only what a reader's glob would pick up matters.
            if path.endswith((".parquet", ".jsonl")) and not (shard and marks[shard.ordinal]):
                damaged.append(Failure.about(path, f"not in the manifest. {_CURE}"))
    damaged.sort(key=lambda failure: failure.path)
    unfinished = shards["selected"] - shards["finished"]
    return VerifyReport(store.label, intact, [], sorted(absent), damaged, [], unfinished)


def _shard_at(path: str, folder: str, data_suffix: str) -> Shard | None:
    shard = Shard.named(path.rpartition(".")[0])
    suffix = data_suffix if folder == "data" else "parquet"
    return shard if shard and path == f"{folder}/{shard.tag}.{suffix}" else None


def _sha256(store: Store, entry: dict[str, Any]) -> str | None:
    try:
        return with_file(store, entry["path"], sha256_of)
    except MissingFileError:
        return None
