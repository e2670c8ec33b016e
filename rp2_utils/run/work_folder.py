"""The folder in which a job keeps its intermediate files, and the memory that it may use."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rp2_utils.corpus.versions import cache_folder, digest_of, load_versioned
from rp2_utils.errors import AccessError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.run.allocation import SLURM, Allocation
from rp2_utils.run.ranks import holding
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.source import Store

# The name of a work folder. The number is the format version of what it holds.
WORK = "work-1"
# Where DEST notes each of its work folders that lies outside it.
_NOTES = f"{RECORDS}/folders"
# The memory of a process with its libraries loaded, and the least that leaves it room to work.
BASE_BYTES, _LEAST_BYTES = 250 * 10**6, 300 * 10**6
_DEFAULT_BYTES, _DEFAULT_WORKER_BYTES = 2 * 10**9, 500 * 10**6


def work_folder(dest: Store, work_dir: Path | None, settings: object) -> Folder:
    """The job's work folder: under `work_dir`, or else in DEST, or for a bucket in the cache."""
    name = f"{WORK}-{digest_of([dest.label, settings])}"
    if work_dir:
        return Folder.at(work_dir / name)
    if isinstance(dest, Folder):
        return Folder.at(dest.root / RECORDS / WORK)
    return Folder.at(cache_folder().absolute() / name)


@contextmanager
def working_in(dest: Store, work: Folder) -> Iterator[Folder]:
    """Lock the work folder, and note it in DEST, so that a run with another one can remove it."""
    with holding(work, "run") as held:
        if work.root.name != WORK:
            note = {"format_version": 1, "dest": dest.label, "folder": str(work.root)}
            put_bytes(dest, f"{_NOTES}/{digest_of(note)}.json", json.dumps(note).encode())
        yield held


def _work_roots(dest: Store, work: Folder) -> list[Path]:
    """This run's work folder, and any that earlier runs on this DEST used."""
    roots = [work.root, *([dest.root / RECORDS / WORK] if isinstance(dest, Folder) else [])]
    for path in dest.walk(_NOTES):
        note = load_versioned(fetch_bytes(dest, path), 1, f"{dest.label}/{path}", "dest", "folder")
        # A copy of DEST has the notes of the original, whose folders it must not remove.
        if note["dest"] == dest.label and Path(note["folder"]).name.startswith(f"{WORK}-"):
            roots.append(Path(note["folder"]))
    return roots


def has_work(dest: Store, work: Folder) -> bool:
    return any(map(os.path.exists, _work_roots(dest, work)))


def remove_work(dest: Store, work: Folder) -> None:
    for root in _work_roots(dest, work):
        shutil.rmtree(root, ignore_errors=True)  # it follows no link
    with suppress(AccessError):  # a bucket may forbid deleting
        for path in list(dest.walk(_NOTES)):
            dest.delete(path)


def spare_bytes(options: Options) -> int:
    """How much memory each worker may use for rows."""
    # A cluster's workers come and go, and do not share a machine, so there it is for each.
    workers = 1 if options.scheduler else options.workers or 1
    memory = _within_allocation(options.memory) if options.scheduler == SLURM else options.memory
    if memory is None:
        memory = max(_DEFAULT_BYTES, _DEFAULT_WORKER_BYTES * workers)
    if memory < _LEAST_BYTES * workers:
        raise UsageError(
            f"memory: {memory / 1e6:.0f} MB is too little for {workers} worker(s), which need "
            f"{_LEAST_BYTES // 10**6} MB each. Raise --memory"
            + (", or lower --workers." if workers > 1 and memory >= _LEAST_BYTES else ".")
        )
    return memory // workers - BASE_BYTES


def _within_allocation(memory: int | None) -> int | None:
    """A worker's memory under Slurm, which kills a job that takes more than it asked for."""
    allocation = Allocation.current()
    if not (given := allocation.worker_bytes(memory)):
        return memory
    if (needed := memory or _LEAST_BYTES) > given:
        raise UsageError(
            f"memory: each worker is to have {needed / 1e6:,.0f} MB, and Slurm gives each task "
            f"{given / 1e6:,.0f} MB. Raise Slurm's --mem or --mem-per-cpu"
            + (", or lower --memory, which on a cluster is for one worker." if memory else ".")
        )
    return memory or max(_LEAST_BYTES, min(_DEFAULT_BYTES, allocation.default_worker_bytes()))
