"""What a build in the `datasets` cache needs beside its rows, and when it may be reused."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from rp2_utils.dedupe.compare import find_survivors
from rp2_utils.reports import ReadReport
from rp2_utils.request.reader import ShardReader
from rp2_utils.request.request import Request
from rp2_utils.run.locks import holding
from rp2_utils.run.loop import job_loop
from rp2_utils.run.work_folder import WORK
from rp2_utils.transfer.folder import Folder

FORMAT_VERSION = 1
_RECEIPT = "rp2-receipt.json"
_MEMORY = 10**9  # for each process
log = logging.getLogger("rp2_utils")


def _outputs(fs: Any, build: str) -> dict[str, int]:
    """The size of each of the build's own files. `map` and `filter` put theirs beside them."""
    sizes = {path.rpartition("/")[2]: fs.size(path) for path in fs.glob(f"{build}/*-*.*")}
    return {name: size for name, size in sizes.items() if not name.startswith(("cache-", "rp2-"))}


def write_receipt(fs: Any, build: str, inputs: str, reports: dict[str, ReadReport]) -> None:
    if skipped := max(len(report.failed) for report in reports.values()):
        log.warning("%d shard(s) were skipped. The next call tries them again.", skipped)
    receipt = {
        "format_version": FORMAT_VERSION,
        "inputs": inputs,
        "outputs": _outputs(fs, build),
        "reports": {split: asdict(report) for split, report in reports.items()},
    }
    fs.pipe(f"{build}/{_RECEIPT}", json.dumps(receipt).encode())


def reusable_reports(fs: Any, build: str, inputs: str) -> dict[str, ReadReport]:
    """Each split's. Empty if the build lacks shards, or its input files or its own have changed."""
    try:
        receipt = json.loads(fs.cat(f"{build}/{_RECEIPT}"))
    except (FileNotFoundError, ValueError):
        return {}
    if (receipt["format_version"], receipt["inputs"]) != (FORMAT_VERSION, inputs):
        return {}
    is_whole = not any(fields["failed"] for fields in receipt["reports"].values())
    if not is_whole or not receipt["outputs"].items() <= _outputs(fs, build).items():
        return {}
    return {split: ReadReport(**fields) for split, fields in receipt["reports"].items()}


@contextmanager
def reader_for(
    request: Request, cache: str, key: str, workers: int | None
) -> Iterator[ShardReader]:
    """The plain reader or, for `dedupe="selection"`, the survivors of a first pass."""
    if request.options.dedupe != "selection":
        yield request.reader
        return
    options = replace(request.options, workers=workers, memory=_MEMORY * (workers or 1))
    request = replace(request, scope=replace(request.scope, options=options))
    # The same call comes to the same folder, so it resumes after a kill.
    with holding(Folder.at(Path(cache, f"rp2-{WORK}-{key}").absolute()), "run") as work:
        with job_loop(options) as loop:
            survivors = find_survivors(request, None, work, loop)
        yield survivors
        shutil.rmtree(work.root, ignore_errors=True)
