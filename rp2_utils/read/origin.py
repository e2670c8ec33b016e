"""Where a shard's rows come from. The reader needs no more of a source than this."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import AccessError
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.storage.damage import Files
from rp2_utils.storage.source import Fingerprint, Source, Store, fingerprint_of


class Origin(ABC):
    """In each method, `columns` are all those that the job and its steps need."""

    source: Source

    @cached_property
    def can_compare_files(self) -> bool:
        """Whether a file can be told from another without fetching it."""
        if not isinstance(self.source, Store):
            return False
        try:
            self.source.size("manifest.json")
        except AccessError:  # a bucket may allow reading, and no listing
            return False
        return True

    def fingerprints(self, shard: Shard, files: Files) -> dict[str, Fingerprint]:
        """What to record of the files that have been read."""
        return {path: fingerprint_of(file, path) for path, file in files.items()}

    def is_unchanged(self, path: str, recorded: Fingerprint) -> bool | None:
        """None if the source has no such file."""
        assert isinstance(self.source, Store)
        return not isinstance(recorded, str) and self.source.is_unchanged(path, recorded)

    @abstractmethod
    def paths(self, shard: Shard, columns: Collection[str]) -> list[str]:
        """The files to fetch."""

    @abstractmethod
    def listed(self, shard: Shard, columns: Collection[str]) -> list[str]:
        """The components that would be read, were they not in the index of missing files."""

    @abstractmethod
    def rows(
        self, shard: Shard, files: Files, columns: Collection[str], tally: Tally, sort: bool
    ) -> Iterator[Rows]:
        """The shard's rows. They are known to be right only once the last has come."""
