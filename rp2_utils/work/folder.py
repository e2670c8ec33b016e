"""The folder in which a job keeps its intermediate files."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rp2_utils.cache_folder import cache_folder
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.ranks import holding
from rp2_utils.digests import digest_of
from rp2_utils.errors import AccessError, storage_errors
from rp2_utils.storage.fetch import fetch_struct, put_struct
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.source import Store
from rp2_utils.stored.codec import to_json
from rp2_utils.stored.records import WorkFolderNote

# The name of a work folder. The number is the format version of what it holds.
WORK = "work-1"
# Where DEST notes each of its work folders that lies outside it.
_NOTES = f"{RECORDS}/folders"
# The subfolder with a work folder's lock and temporary files.
_LOCK = "run"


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
    with holding(work, _LOCK) as held:
        if work.root.name != WORK:
            note = WorkFolderNote(dest.label, str(work.root))
            put_struct(dest, f"{_NOTES}/{digest_of(to_json(note))}.json", note)
            if isinstance(dest, Folder) and work.root.resolve().is_relative_to(dest.root.resolve()):
                Destination(dest).keep_private(f"{WORK}-*/")
        yield held


def clear_work(work: Folder) -> None:
    """Make room in a work folder that this run holds, and goes on using."""
    work.check_held()
    with storage_errors(work.root):
        folders = [path for path in work.root.iterdir() if path.name != _LOCK]
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)  # it follows no link


def _work_roots(dest: Store, work: Folder) -> list[Path]:
    """This run's work folder, and any that earlier runs on this DEST used."""
    roots = [work.root, *([dest.root / RECORDS / WORK] if isinstance(dest, Folder) else [])]
    for path in dest.walk(_NOTES):
        note = fetch_struct(WorkFolderNote, dest, path)
        # A copy of DEST has the notes of the original, whose folders it must not remove.
        if note.dest == dest.label and Path(note.folder).name.startswith(f"{WORK}-"):
            roots.append(Path(note.folder))
    return roots


def has_work(dest: Store, work: Folder) -> bool:
    return any(map(os.path.exists, _work_roots(dest, work)))


def remove_work(dest: Store, work: Folder) -> None:
    for root in _work_roots(dest, work):
        shutil.rmtree(root, ignore_errors=True)  # it follows no link
    with suppress(AccessError):  # a bucket may forbid deleting
        for path in list(dest.walk(_NOTES)):
            dest.delete(path)
