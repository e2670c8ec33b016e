"""Bringing one shard's files in a mirror up to date: fetch, check, and only then name."""

import json
import logging
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.errors import CorruptFileError, FileError, StorageError, storage_errors
from rp2_utils.jobs.reports import Failure
from rp2_utils.read.checks import ShardCheck
from rp2_utils.transfer.damage import Damage, explaining_absence, until_intact
from rp2_utils.transfer.fetch import Transfer
from rp2_utils.transfer.folder import Folder
from rp2_utils.transfer.retry import Watcher
from rp2_utils.transfer.source import Source, Version

FORMAT_VERSION = 1
_CURE = 'load the mirror with on_error="skip" to leave this shard out'
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class Wanted:
    """`stamps` are those that the files had when they last passed their checks."""

    shard: Shard
    components: list[str]
    stamps: dict[str, list[int]]


@dataclass
class Mirrored:
    stamps: dict[str, list[int] | None] = field(default_factory=dict)
    fetched: set[str] = field(default_factory=set)
    failed: list[Failure] = field(default_factory=list)


@dataclass(frozen=True)
class Mirroring:
    source: Source
    mirror: Folder
    watcher: Watcher
    connections: int

    def unchecked(self, wanted: Wanted) -> list[str]:
        stamps = {name: self.mirror.stamp(wanted.shard.path(name)) for name in wanted.components}
        todo = [
            name for name, stamp in stamps.items() if not stamp or stamp != wanted.stamps.get(name)
        ]
        # New documents are a reason to check the other files against them.
        return wanted.components if DOCUMENTS in todo else todo

    def __call__(self, wanted: Wanted) -> Mirrored:
        check, result = ShardCheck(wanted.shard), Mirrored()
        todo = self.unchecked(wanted)
        if todo and not self._is_intact(DOCUMENTS, check) and DOCUMENTS in wanted.components:
            todo = wanted.components
        for component in todo:
            try:
                intact = (
                    bool(check.lines)
                    if component == DOCUMENTS
                    else self._is_intact(component, check)
                )
                if not intact:
                    self._obtain(component, check, result, DOCUMENTS in wanted.components)
                result.stamps[component] = self.mirror.stamp(wanted.shard.path(component))
            except FileError as error:
                result.stamps[component] = None
                result.failed.append(Failure(wanted.shard.path(component), str(error)))
        return result

    def _is_intact(self, component: str, check: ShardCheck) -> bool:
        path = check.shard.path(component)
        if self.mirror.stamp(path) is None:
            return False
        try:
            with self.mirror.open_in_place(path) as file:
                check.check(component, file)
        except Damage as damage:
            log.warning("%s in the mirror: %s.", path, damage)
            return False
        return True

    def _obtain(self, component: str, check: ShardCheck, result: Mirrored, documents: bool) -> None:
        path = check.shard.path(component)
        partial = (self.mirror.root / self.mirror.temporary).with_name("partial")
        partial /= path.replace("/", "_") + ".part"

        def fetch_again(suspect: str) -> None:
            if suspect == path:
                Transfer(self.source, path, file, self.watcher, None, began).run()
            elif documents:
                self._obtain(DOCUMENTS, check, result, documents)

        def began(version: Version) -> None:
            self._check_room(path, version.size or 0)
            note = {
                "format_version": FORMAT_VERSION,
                "source": self.source.label,
                "version": version,
            }
            partial.with_suffix(".json").write_text(json.dumps(note))

        with storage_errors(partial):
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
            try:
                with partial.open("r+b") as file, explaining_absence(self.source, path, _CURE):
                    begun = self._version_begun(partial)
                    Transfer(self.source, path, file, self.watcher, begun, began).run()
                    until_intact(
                        self.source, lambda: check.check(component, file), fetch_again, _CURE
                    )
                    self.mirror.put(path, file)
            except CorruptFileError:
                partial.unlink()
                raise
            finally:
                if not partial.exists() or not partial.stat().st_size:
                    partial.unlink(missing_ok=True)
                    partial.with_suffix(".json").unlink(missing_ok=True)
        result.fetched.add(path)
        result.stamps[component] = self.mirror.stamp(path)

    def _version_begun(self, partial: Path) -> Version | None:
        try:
            note = json.loads(partial.with_suffix(".json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        same = (note["format_version"], note["source"]) == (FORMAT_VERSION, self.source.label)
        return Version(*note["version"]) if same else None

    def _check_room(self, path: str, size: int) -> None:
        if (free := shutil.disk_usage(self.mirror.root).free) < size * self.connections:
            raise StorageError(
                f"{self.mirror.label} has {free / 1e6:,.0f} MB free, too little for {path} "
                f"({size / 1e6:,.0f} MB) on {self.connections} connection(s). "
                "Free some space, then run the same command again."
            )
