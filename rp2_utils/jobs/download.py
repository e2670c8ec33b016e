"""`rp2 download`: copy a selection into a folder, in the host's own layout."""

import logging
import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

from tqdm import tqdm

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.options import ACCEPTED, Options
from rp2_utils.corpus.shard import DEFAULT_COMPONENTS, Shard
from rp2_utils.errors import UsageError
from rp2_utils.jobs.ledger import Ledger
from rp2_utils.jobs.mirroring import Mirrored, Mirroring, Wanted
from rp2_utils.jobs.reports import DownloadReport, Failure
from rp2_utils.jobs.share import Share
from rp2_utils.parallel.executors import Runner, in_thread
from rp2_utils.parallel.progress import Progress
from rp2_utils.transfer.asked import Asked
from rp2_utils.transfer.folder import Folder
from rp2_utils.transfer.locate import source_of, store_at
from rp2_utils.transfer.pace import Pace
from rp2_utils.transfer.select import refuse_whole_corpus, select
from rp2_utils.transfer.source import Source

log = logging.getLogger("rp2_utils")


def download(dest: str | os.PathLike[str], **options: Any) -> DownloadReport:
    """Copy the selected files into the folder `dest`, which is then a valid `source`.

    Takes the selectors, `source`, `components`, `connections`, `rank` and `world_size`. It goes on
    past a file that cannot be had: see `failed` and `ok` in the report. A rerun continues.
    """
    parsed = Options.parse(options, ACCEPTED["download"])
    refuse_whole_corpus(parsed)
    mirror = store_at(dest, parsed)
    if not isinstance(mirror, Folder):
        raise UsageError(
            f"{mirror.label}: download writes to a folder. Sync it to the bucket after."
        )
    source, index, share = source_of(parsed), Index.in_force(), Share.of(parsed)
    selection, components = select(parsed, source), parsed.components or DEFAULT_COMPONENTS
    fetched = expected = listed = 0
    failed: list[Failure] = []

    def wanted() -> Iterator[tuple[Shard, list[str]]]:
        nonlocal expected, listed
        for shard in share.shards(selection):
            names = index.expected(shard, components)
            expected, listed = expected + len(names), listed + len(index.listed(shard, components))
            yield shard, names

    with share.claim(mirror) as mirror, Progress("download", share.count(selection)) as progress:
        Asked(selection, components).save(mirror)
        pace = Pace(parsed.connections, parsed.retry_for)
        for result in update_mirror(source, mirror, wanted(), parsed, pace, progress):
            fetched += len(result.fetched - {failure.path for failure in result.failed})
            failed += result.failed
    failed.sort(key=lambda failure: failure.path)
    present = expected - fetched - len(failed)
    count = share.count(selection)
    return DownloadReport(mirror.label, count, fetched, present, listed, pace.bytes, failed)


def update_mirror(
    source: Source,
    mirror: Folder,
    shards: Iterable[tuple[Shard, list[str]]],
    options: Options,
    pace: Pace,
    progress: Progress,
) -> Iterator[Mirrored]:
    """Each connection takes a shard at a time. With `repair`, no earlier check is trusted."""
    task = Mirroring(source, mirror, pace, options.connections)
    runner = Runner(in_thread, options.connections, partial(_show_bytes, progress, pace))

    def unfinished() -> Iterator[Wanted]:
        for shard, components in shards:
            stamps = {} if options.repair else ledger.get(shard).get("stamps", {})
            if task.unchecked(wanted := Wanted(shard, components, stamps)):
                yield wanted
            else:
                progress.advance()

    with Ledger(mirror, "checked", Share.of(options)) as ledger:
        try:
            for wanted, result in runner.run(task, unfinished()):
                earlier = ledger.get(wanted.shard).get("stamps", {})
                ledger.put(wanted.shard, {"stamps": earlier | result.stamps})
                for failure in result.failed:
                    log.warning("%s", failure.error)
                _show_bytes(progress, pace, 1)
                yield result
        finally:
            pace.cancelled.set()


def _show_bytes(progress: Progress, pace: Pace, finished: int = 0) -> None:
    size, rate = (tqdm.format_sizeof(n, "B") for n in (pace.bytes, pace.bytes / progress.elapsed))
    progress.advance(finished, f"{size} at {rate}/s")
