"""Files on their way into a mirror. One that is cut short is continued by the next run."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from rp2_utils.errors import StorageError, storage_errors
from rp2_utils.storage.damage import explaining_absence
from rp2_utils.storage.fetch import Transfer
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.retry import Watcher
from rp2_utils.storage.source import Source, Version

FORMAT_VERSION = 1
CURE = 'load the mirror with on_error="skip" to leave this shard out'


@dataclass(frozen=True)
class PartialFiles:
    """Beside each file, a note says which version of it was begun."""

    source: Source
    mirror: Folder
    connections: int

    def place_of(self, path: str) -> Path:
        folder = (self.mirror.root / self.mirror.temporary).with_name("partial")
        return folder / f"{path.replace('/', '_')}.part"

    def fetch(self, path: str, watcher: Watcher) -> Path:
        """Bring the whole file to its place. It is not checked yet."""
        partial = self.place_of(path)

        def began(version: Version) -> None:
            self._check_room(path, version.size or 0)
            note = {"format_version": FORMAT_VERSION, "source": self.source.label}
            partial.with_suffix(".json").write_text(json.dumps(note | {"version": version}))

        with storage_errors(partial):
            partial.parent.mkdir(parents=True, exist_ok=True)
            partial.touch()
            try:
                with partial.open("r+b") as file, explaining_absence(self.source, path, CURE):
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
        try:
            note = json.loads(partial.with_suffix(".json").read_bytes())
        except (FileNotFoundError, ValueError):
            return None
        same = (note["format_version"], note["source"]) == (FORMAT_VERSION, self.source.label)
        version = Version(*note["version"])
        # An encoded file may have been decoded since, and then its bytes are not the server's.
        is_decoded = version.encoding and partial.stat().st_size > (version.size or 0)
        return version if same and not is_decoded else None

    def _check_room(self, path: str, size: int) -> None:
        if (free := shutil.disk_usage(self.mirror.root).free) < size * self.connections:
            raise StorageError(
                f"{self.mirror.label} has {free / 1e6:,.0f} MB free, too little for {path} "
                f"({size / 1e6:,.0f} MB) on {self.connections} connection(s). "
                "Free some space, then run the same command again."
            )
