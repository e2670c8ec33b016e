"""Fetching the files that a mirror lacks. Download and repair both come here."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from tqdm import tqdm

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import SourceError
from rp2_utils.mirrors.partial_files import PartialFiles
from rp2_utils.mirrors.shard_copy import CopyResult, ShardCopier, WantedFiles
from rp2_utils.options.parsed import Options
from rp2_utils.reports import Failure
from rp2_utils.run.ledger import Ledger
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.ranks import RankShare
from rp2_utils.run.threads import ThreadPool
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Source

# A shard, and some of its components.
ShardFiles = tuple[Shard, list[str]]


@dataclass
class MirrorUpdate:
    files_fetched: int = 0
    files_present: int = 0
    bytes_fetched: int = 0
    # The paths of the fetched files. They are kept only for a repair, which has few.
    fetched: set[str] = field(default_factory=set)
    failed: dict[str, Failure] = field(default_factory=dict)


def update_mirror(
    source: Source, mirror: Folder, shards: Iterable[ShardFiles], count: int, options: Options
) -> MirrorUpdate:
    """Goes on past a file that cannot be had, and stops when the whole source fails.

    With `repair`, no earlier check is trusted.
    """
    copier = ShardCopier(PartialFiles(source, mirror, options.connections or 1))
    ledger, update = Ledger(mirror, "checked", RankShare.of(options)), MirrorUpdate()

    def stamps_of(shard: Shard) -> dict[str, list[int]]:
        return dict(ledger.get(shard).get("stamps", {}))

    def is_done(wanted: WantedFiles) -> bool:
        if copier.unchecked(wanted):
            return False
        update.files_present += len(wanted.components)
        return True

    def record(wanted: WantedFiles, result: CopyResult) -> None:
        ledger.put(wanted.shard, {"stamps": stamps_of(wanted.shard) | result.stamps})
        fetched = result.fetched - result.errors.keys()
        others = set(map(wanted.shard.path, wanted.components)) - fetched - result.errors.keys()
        update.files_fetched += len(fetched)
        update.files_present += sum(map(mirror.holds, others))
        update.failed |= {path: Failure(path, str(error)) for path, error in result.errors.items()}
        if options.repair:
            update.fetched |= fetched
        show_bytes()
        if not isinstance(source, Folder):
            source.throttle.count_shard(next(reversed(result.errors.values()), None))

    def show_bytes() -> None:
        update.bytes_fetched = size = copier.queue.watcher.bytes
        amount, rate = (tqdm.format_sizeof(n, "B") for n in (size, size / progress.elapsed))
        failures = f", {len(update.failed):,} failed" if update.failed else ""
        progress.note = f"{amount} at {rate}/s{failures}"
        progress.advance(0)

    wanted = (
        WantedFiles(shard, components, {} if options.repair else stamps_of(shard))
        for shard, components in shards
    )
    loop = JobLoop(ThreadPool(show_bytes), options.progress)
    with ledger, loop.progress("repair" if options.repair else "download", count) as progress:
        try:
            loop.run(copier, wanted, record, progress, is_done, copier)
        except SourceError as error:
            update.failed[error.path] = Failure.of(error)
    return update
