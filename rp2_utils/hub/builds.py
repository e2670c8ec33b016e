"""What a build in the `datasets` cache needs beside its rows, and when it may be reused."""

import hashlib
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.parallel.executors import runner_for
from rp2_utils.read.reader import ShardReader
from rp2_utils.read.request import Request
from rp2_utils.spill.staging import Staging
from rp2_utils.spill.survivors import find_survivors
from rp2_utils.spill.workspace import rows_within
from rp2_utils.transfer.folder import Folder

_INPUTS, _SKIPPED = "rp2-inputs", "rp2-skipped"
_MEMORY = 10**9  # for each process
log = logging.getLogger("rp2_utils")


def inputs_stamp(request: Request) -> bytes:
    """The sizes and times of a folder's files. Remote files are taken not to change."""
    reader, digest = request.reader, hashlib.sha256()
    if isinstance(reader.source, Folder):
        for shard in request.selection:
            for component in reader.index.expected(shard, reader.components(shard.language)):
                digest.update(str(reader.source.stamp(shard.path(component))).encode())
    return digest.hexdigest().encode()


def record_inputs(fs: Any, build: str, stamp: bytes) -> None:
    if skipped := fs.glob(f"{build}/{_SKIPPED}-*"):
        log.warning("%d shard(s) were skipped. The next call tries them again.", len(skipped))
    else:
        fs.pipe(f"{build}/{_INPUTS}", stamp)


def mark_skipped(fs: Any, build: str, shard: Shard) -> None:
    """A file, because this may run in any of `num_proc` processes."""
    fs.pipe(f"{build}/{_SKIPPED}-{shard.tag.replace('/', '_')}", b"")


def is_stale(fs: Any, build: str, stamp: bytes) -> bool:
    """Whether the build lacks shards, or its input files have changed."""
    path = f"{build}/{_INPUTS}"
    return not (fs.exists(path) and fs.cat(path) == stamp)


@contextmanager
def reader_for(request: Request, cache: str, workers: int | None) -> Iterator[ShardReader]:
    """The plain reader or, for `dedupe="selection"`, the survivors of a first pass."""
    if request.options.dedupe != "selection":
        yield request.reader
        return
    with tempfile.TemporaryDirectory(prefix="rp2-work-", dir=cache) as work:
        staging = Staging(request.reader, Folder.at(Path(work).absolute()), by_digest=True)
        with runner_for(workers) as runner:
            limit = rows_within(_MEMORY, 1)
            survivors = find_survivors(staging, request.selection, runner, limit)
        yield survivors
