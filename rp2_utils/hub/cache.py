"""What a build in the `datasets` cache needs beside its rows, and when it may be reused."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from rp2_utils.dedupe.compare import find_survivors
from rp2_utils.reports import Failure, ReadReport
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


def write_receipt(fs: Any, build: str, inputs: str, report: ReadReport) -> None:
    if report.failed:
        log.warning("%d shard(s) were skipped. The next call tries them again.", len(report.failed))
    receipt = {
        "format_version": FORMAT_VERSION,
        "inputs": inputs,
        "outputs": _outputs(fs, build),
        "report": report.to_dict(),
    }
    fs.pipe(f"{build}/{_RECEIPT}", json.dumps(receipt).encode())


def reusable_report(fs: Any, build: str, inputs: str) -> ReadReport | None:
    """None if the build lacks shards, or its input files or its own have changed."""
    try:
        receipt = json.loads(fs.cat(f"{build}/{_RECEIPT}"))
    except (FileNotFoundError, ValueError):
        return None
    if (receipt["format_version"], receipt["inputs"]) != (FORMAT_VERSION, inputs):
        return None
    outputs, fields = _outputs(fs, build), receipt["report"]
    if not fields.pop("ok") or not receipt["outputs"].items() <= outputs.items():
        return None
    return ReadReport(**fields | {"failed": [Failure(**one) for one in fields["failed"]]})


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
