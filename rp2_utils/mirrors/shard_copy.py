"""Bringing one shard's files in a mirror up to date: fetch, check, and only then name."""

import logging
from dataclasses import dataclass, field

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.errors import CorruptFileError, FileError, SourceError, storage_errors
from rp2_utils.mirrors.partial_files import CURE, PartialFiles
from rp2_utils.read.mirror import ShardCheck
from rp2_utils.storage.damage import Damage, until_intact
from rp2_utils.storage.read_ahead import FetchQueue

log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class WantedFiles:
    """`stamps` are the size and time that each file had when it last passed its checks."""

    shard: Shard
    components: list[str]
    stamps: dict[str, list[int]]


@dataclass
class CopyResult:
    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    fetched: set[str] = field(default_factory=set)
    errors: dict[str, FileError] = field(default_factory=dict)


class ShardCopier:
    """A task for the job loop, and its Prefetcher."""

    def __init__(self, partials: PartialFiles) -> None:
        self._partials, self._mirror = partials, partials.mirror
        self.queue = FetchQueue(partials.connections, partials.fetch)
        self.lookahead = partials.connections

    def prefetch(self, wanted: WantedFiles) -> None:
        paths = map(wanted.shard.path, wanted.components)
        self.queue.request([path for path in paths if not self._mirror.holds(path)])

    def close(self) -> None:
        self.queue.close()

    def unchecked(self, wanted: WantedFiles) -> list[str]:
        stamps = {name: self._mirror.stamp(wanted.shard.path(name)) for name in wanted.components}
        found = [
            name for name, stamp in stamps.items() if not stamp or stamp != wanted.stamps.get(name)
        ]
        # New documents are a reason to check the other files against them.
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
                result.stamps[component], result.errors[path] = None, error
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

    def _obtain(
        self, component: str, check: ShardCheck, result: CopyResult, may_fetch_documents: bool
    ) -> None:
        path = check.shard.path(component)

        def check_and_name() -> None:
            with storage_errors(partial), partial.open("r+b") as file:
                check.check(component, file)
                self._mirror.put(path, file)

        def fetch_again(suspect: str) -> None:
            if suspect == path:
                self._partials.forget(path)
                self.queue.take(path)
            elif may_fetch_documents:
                self._obtain(DOCUMENTS, check, result, may_fetch_documents)

        try:
            partial = self.queue.take(path)
            until_intact(self._partials.source, check_and_name, fetch_again, CURE)
        except CorruptFileError:
            self._partials.forget(path)
            raise
        self._partials.forget(path)
        result.fetched.add(path)
        result.stamps[component] = self._mirror.stamp(path)
