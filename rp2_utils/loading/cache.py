"""Our additions to the `datasets` cache.

A receipt says whether a cached dataset may be reused, and a work folder holds the first pass of
dedupe.
"""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rp2_utils.dest.ranks import holding
from rp2_utils.dest.reuse import Basis, can_reuse
from rp2_utils.errors import UsageError
from rp2_utils.exports.dedupe import find_survivors, tell_of_first_pass
from rp2_utils.read.reader import Reader, ShardReader
from rp2_utils.reports import ReadReport
from rp2_utils.run.loop import job_loop
from rp2_utils.storage.folder import Folder
from rp2_utils.stored.codec import Damaged, TooNew, decode, encode
from rp2_utils.stored.records import CacheReceipt, FileEntry, Record
from rp2_utils.work.folder import WORK

_RECEIPT = "rp2-receipt.json"
# Our receipt, and what `datasets` writes there: its description, and the results of `map`.
_OTHER_OWN_FILE = re.compile(
    rf"{_RECEIPT}|dataset_info\.json|cache-[\w-]+\.arrow|tmp[a-z0-9_]{{8}}|\.nfs\w+"
)
_MEMORY = 10**9  # for each process
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class CachedBuild:
    """One folder in the cache. `fs` is the fsspec file system that `datasets` uses for it."""

    fs: Any
    folder: str
    dataset_name: str

    def has_intact(self, entry: FileEntry) -> bool:
        with suppress(FileNotFoundError):
            return bool(self.fs.size(f"{self.folder}/{entry.path}") == entry.bytes)
        return False

    def _holds_rows(self, name: str) -> bool:
        ending = r"-(train|validation)(-[\d-]+of-\w+)?\.(arrow|parquet)"
        return re.fullmatch(re.escape(self.dataset_name) + ending, name) is not None

    def _names(self) -> list[str]:
        found = self.fs.ls(self.folder, detail=False) if self.fs.exists(self.folder) else []
        return sorted(path.rpartition("/")[2] for path in found)

    def save(self, inputs: str, reports: dict[str, ReadReport]) -> None:
        """Write the receipt. `inputs` is the digest of the source's files."""
        if skipped := max(len(report.failed) for report in reports.values()):
            log.warning("%d shard(s) were skipped. The next call tries them again.", skipped)
        names = filter(self._holds_rows, self._names())
        files = [FileEntry(name, self.fs.size(f"{self.folder}/{name}")) for name in names]
        receipt = CacheReceipt(Record(files, after=inputs), reports)
        self.fs.pipe(f"{self.folder}/{_RECEIPT}", encode(receipt))

    def _load(self) -> CacheReceipt:
        """It is empty if it is absent, damaged or of another format, or if shards were skipped."""
        with suppress(FileNotFoundError, Damaged, TooNew):
            receipt = decode(CacheReceipt, self.fs.cat(f"{self.folder}/{_RECEIPT}"), _RECEIPT)
            if all(report.ok for report in receipt.reports.values()):
                return receipt
        return CacheReceipt(Record(), {})

    def is_whole(self) -> bool:
        """Whether the folder has all the rows that its source had when it was built."""
        record = self._load().record
        return can_reuse(record, Basis(after=record.after), self)

    def reusable_reports(self, inputs: str) -> dict[str, ReadReport]:
        """Each split's report, if the folder may be reused.

        Empty if shards were skipped, or if the source's files or the folder's own have changed.
        """
        receipt = self._load()
        return receipt.reports if can_reuse(receipt.record, Basis(after=inputs), self) else {}

    def refuse_foreign_files(self) -> None:
        """Refuse a user's file in the folder, since `datasets` empties it to build it again."""
        for name in self._names():
            if not (self._holds_rows(name) or _OTHER_OWN_FILE.fullmatch(name)):
                raise UsageError(
                    f"{self.folder}/{name} is in the way: this cached dataset must be built again, "
                    "which empties its folder. Move the file away, or give another cache_dir."
                )


@contextmanager
def survivors_of(
    reader: Reader, cache: str, key: str, workers: int | None
) -> Iterator[ShardReader]:
    """The rows that are left after the first pass of `dedupe="selection"`."""
    options = replace(reader.options, workers=workers, memory=_MEMORY * (workers or 1))
    reader = replace(reader, options=options)
    # The same call comes to the same folder, so it resumes after a kill.
    with holding(Folder.at(Path(cache, f"rp2-{WORK}-{key}").absolute()), "run") as work:
        tell_of_first_pass(reader, None, work)
        with job_loop(options.running) as loop:
            survivors = find_survivors(reader, None, work, loop)
        yield survivors
        shutil.rmtree(work.root, ignore_errors=True)
