"""Fetching the files that a mirror lacks, for both download and repair.

A file is fetched to a partial file, checked, and only then renamed into the mirror. The next run
resumes a partial file that was cut short.
"""

import logging
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.dest.ledger import Ledger
from rp2_utils.dest.ranks import RankShare
from rp2_utils.errors import (
    CorruptFileError,
    FileError,
    MissingFileError,
    SourceError,
    StorageError,
    storage_errors,
)
from rp2_utils.options.parsed import Options
from rp2_utils.read.mirror import ShardCheck
from rp2_utils.reports import Failure
from rp2_utils.run.loop import JobLoop, ThreadPool
from rp2_utils.storage.absent_files import explaining_absence
from rp2_utils.storage.damage import Damage, Tries
from rp2_utils.storage.fetch import Transfer
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.read_ahead import FetchQueue
from rp2_utils.storage.retry import Watcher
from rp2_utils.storage.source import Source, Version
from rp2_utils.stored.codec import Damaged, TooNew, decode, encode
from rp2_utils.stored.records import CheckedFiles, PartialNote
from rp2_utils.timing import WRITING, spent

CURE = 'load the mirror with on_error="skip" to leave this shard out'
log = logging.getLogger("rp2_utils")

# A shard, and some of its components.
ShardFiles = tuple[Shard, list[str]]


@dataclass
class MirrorUpdate:
    """What `update_mirror` did. `failed` is by path."""

    files_fetched: int = 0
    files_present: int = 0
    bytes_fetched: int = 0
    # The paths of the fetched files. They are kept only for a repair, which has few.
    fetched: set[str] = field(default_factory=set)
    failed: dict[str, Failure] = field(default_factory=dict)


@dataclass(frozen=True)
class WantedFiles:
    """The files of one shard that the mirror should have.

    `stamps` has, by component, the size and time that each file had when it last passed its checks.
    """

    shard: Shard
    components: list[str]
    stamps: dict[str, list[int]]


@dataclass
class CopyResult:
    """What became of a shard's files. `stamps` is by component, and the others by path."""

    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    fetched: set[str] = field(default_factory=set)
    errors: dict[str, FileError] = field(default_factory=dict)


def update_mirror(
    source: Source, mirror: Folder, shards: Iterable[ShardFiles], count: int, options: Options
) -> MirrorUpdate:
    """Fetch those files of the `count` shards that are absent or damaged.

    It goes on past a file that cannot be had, and stops when the whole source fails. With the
    `repair` option, files that passed an earlier check are checked again.
    """
    copier = ShardCopier(source, mirror, options.connections or 1)
    ledger, update = (
        Ledger(mirror, "checked", RankShare.of(options.running), CheckedFiles),
        MirrorUpdate(),
    )

    def stamps_of(shard: Shard) -> dict[str, Any]:
        return checked.stamps if (checked := ledger.get(shard)) else {}

    def is_done(wanted: WantedFiles) -> bool:
        if copier.unchecked(wanted):
            return False
        update.files_present += len(wanted.components)
        return True

    def record(wanted: WantedFiles, result: CopyResult) -> None:
        ledger.put(wanted.shard, CheckedFiles(stamps_of(wanted.shard) | result.stamps))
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
            loop.run(
                copier, wanted, record, progress, is_done, copier, name_of=lambda one: one.shard.tag
            )
        except SourceError as error:
            update.failed[error.path] = Failure.of(error)
    return update


class ShardCopier:
    """The job loop's task, which completes one shard of the mirror, and also its Prefetcher."""

    def __init__(self, source: Source, mirror: Folder, connections: int) -> None:
        self._source, self._mirror = source, mirror
        self._partials = PartialFiles(source, mirror, connections)
        self.queue = FetchQueue(connections, self._partials.fetch)
        self.lookahead = connections

    def prefetch(self, wanted: WantedFiles) -> None:
        paths = map(wanted.shard.path, wanted.components)
        self.queue.request([path for path in paths if not self._mirror.holds(path)])

    def close(self) -> None:
        self.queue.close()

    def unchecked(self, wanted: WantedFiles) -> list[str]:
        """The components whose files are absent, or have changed since they were last checked."""
        stamps = {name: self._mirror.stamp(wanted.shard.path(name)) for name in wanted.components}
        found = [
            name for name, stamp in stamps.items() if not stamp or stamp != wanted.stamps.get(name)
        ]
        # If the documents have changed, the other files must be checked against them again.
        return wanted.components if DOCUMENTS in found else found

    def __call__(self, wanted: WantedFiles) -> CopyResult:
        check, result = ShardCheck(wanted.shard), CopyResult()
        may_fetch_documents = DOCUMENTS in wanted.components
        has_documents = self._is_intact(DOCUMENTS, check)
        is_all_in_doubt = may_fetch_documents and not has_documents
        for component in wanted.components if is_all_in_doubt else self.unchecked(wanted):
            path = wanted.shard.path(component)
            try:
                intact = (
                    has_documents if component == DOCUMENTS else self._is_intact(component, check)
                )
                if not intact:
                    self._obtain(component, check, result, may_fetch_documents)
                result.stamps[component] = self._mirror.stamp(path)
            except FileError as error:
                can_skip = isinstance(error, MissingFileError | CorruptFileError)
                result.errors[path] = error.with_cure(CURE) if can_skip else error
                result.stamps[component] = None
                if isinstance(error, SourceError):
                    break
        return result

    def _is_intact(self, component: str, check: ShardCheck) -> bool:
        path = check.shard.path(component)
        if not self._mirror.holds(path):
            return False
        try:
            with self._mirror.open_in_place(path) as file:
                check.check(component, file)
        except Damage as damage:
            log.warning("%s in the mirror: %s.", path, damage)
            return False
        return True

    def _check_and_name(self, component: str, check: ShardCheck, partial: Path) -> Damage | None:
        """Move the file into the mirror, unless it is damaged."""
        with storage_errors(partial), partial.open("r+b") as file:
            try:
                check.check(component, file)
            except Damage as damage:
                return damage
            with spent(WRITING):
                self._mirror.put(check.shard.path(component), file)
        return None

    def _obtain(
        self, component: str, check: ShardCheck, result: CopyResult, may_fetch_documents: bool
    ) -> None:
        """Fetch a file until a copy passes its checks, and move that copy into the mirror.

        If it disagrees with the documents, either may be wrong, so they are fetched again too.
        """
        path, documents = check.shard.path(component), check.shard.path(DOCUMENTS)
        tries = Tries(self._source)
        try:
            partial = self.queue.take(path)
            while damage := self._check_and_name(component, check, partial):
                is_old = documents in damage.suspects[1:] and documents not in result.fetched
                if is_old and may_fetch_documents:  # the mirror's copy is the likelier to be wrong
                    self._obtain(DOCUMENTS, check, result, may_fetch_documents)
                    continue
                for suspect in tries.to_fetch_again(damage):
                    if suspect == path:
                        self._partials.forget(path)
                        self.queue.take(path)
                    elif may_fetch_documents:
                        self._obtain(DOCUMENTS, check, result, may_fetch_documents)
        except CorruptFileError:
            self._partials.forget(path)
            raise
        self._partials.forget(path)
        result.fetched.add(path)
        result.stamps[component] = self._mirror.stamp(path)


@dataclass(frozen=True)
class PartialFiles:
    """Files that are still being fetched. A note beside each says which version it holds."""

    source: Source
    mirror: Folder
    connections: int

    def place_of(self, path: str) -> Path:
        folder = (self.mirror.root / self.mirror.temporary).with_name("partial")
        return folder / f"{path.replace('/', '_')}.part"

    def fetch(self, path: str, watcher: Watcher) -> Path:
        """Complete the partial file and return its path. The caller checks it."""
        partial = self.place_of(path)

        def began(version: Version) -> None:
            self._check_room(path, version.size or 0)
            partial.with_suffix(".json").write_bytes(
                encode(PartialNote(self.source.label, version))
            )

        self.mirror.check_held()
        with storage_errors(partial):
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
            try:
                with partial.open("r+b") as file, explaining_absence(self.source, path):
                    Transfer(self.source, path, file, watcher, self._begun(partial), began).run()
            except BaseException:
                if not partial.stat().st_size:
                    self.forget(path)
                raise
        return partial

    def forget(self, path: str) -> None:
        partial = self.place_of(path)
        with storage_errors(partial):
            partial.with_suffix(".json").unlink(missing_ok=True)
            partial.unlink(missing_ok=True)

    def _begun(self, partial: Path) -> Version | None:
        """The version that the partial file holds, or None if it cannot be resumed."""
        try:
            note = decode(PartialNote, partial.with_suffix(".json").read_bytes(), partial)
        except (FileNotFoundError, Damaged, TooNew):
            return None
        version = Version(*note.version)
        # An encoded file may have been decoded since, and then its bytes are not the server's.
        is_decoded = version.encoding and partial.stat().st_size > (version.size or 0)
        return version if note.source == self.source.label and not is_decoded else None

    def _check_room(self, path: str, size: int) -> None:
        if (free := shutil.disk_usage(self.mirror.root).free) < size * self.connections:
            raise StorageError(
                f"{self.mirror.label} has {free / 1e6:,.0f} MB free, too little for {path} "
                f"({size / 1e6:,.0f} MB) on {self.connections} connection(s). "
                "Free some space, then run the same command again."
            )
