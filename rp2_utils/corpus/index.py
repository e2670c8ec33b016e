"""The index of files that the producer lists as missing. They are never requested."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from rp2_utils.cache_folder import cache_folder
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import COMPONENT_BY_NAME, DOCUMENTS, DUPLICATES, SIGNALS, Shard
from rp2_utils.digests import digest_of
from rp2_utils.stored.codec import decode, to_json
from rp2_utils.stored.records import MissingFiles

# What the producer calls each list.
LISTS = {DOCUMENTS: "documents", SIGNALS: "signals", DUPLICATES: "duplicates"}


def refreshed_index_path() -> Path:
    return cache_folder() / "index.json"


@dataclass(frozen=True)
class Index:
    """The paths of the missing files, and where and when the lists were fetched."""

    files: frozenset[str]
    source: str
    date: str

    @classmethod
    def in_force(cls) -> Self:
        """The user's refreshed index if there is one, or else the bundled one."""
        refreshed = refreshed_index_path()
        return cls.read([refreshed]) if refreshed.exists() else cls.bundled()

    @classmethod
    def bundled(cls) -> Self:
        return cls.read(Path(__file__).with_name(f"missing_{name}.json") for name in LISTS.values())

    @classmethod
    def read(cls, paths: Iterable[Path]) -> Self:
        parts = [decode(MissingFiles, path.read_bytes(), path) for path in paths]
        files = frozenset(file for part in parts for file in part.files)
        return cls(files, parts[0].source, parts[0].date)

    def to_json(self, component: str = "") -> bytes:
        """The stored form of the whole index, or of one component's list."""
        files = sorted(file for file in self.files if file.startswith(component))
        stored = to_json(MissingFiles(self.source, self.date, files))
        return json.dumps(stored, indent=1).encode() + b"\n"

    def digest(self) -> str:
        return digest_of(sorted(self.files))

    def lists(self, shard: Shard, component: str) -> bool:
        """Whether the index lists this file of the shard as missing."""
        return shard.path(component) in self.files

    def presumes_lost(self, shard: Shard, component: str) -> bool:
        """Whether the file is taken to be missing because a related file is listed.

        Minhash has no list of its own, and was lost wherever the signals were.
        """
        other = COMPONENT_BY_NAME[component].lost_with
        return other is not None and self.lists(shard, other)

    def listed(self, shard: Shard, components: Iterable[str]) -> list[str]:
        """Those of the components that the shard is known to lack."""
        return [name for name in components if shard.has(name) and self.lists(shard, name)]

    def expected(
        self, shard: Shard, components: Iterable[str], holds: Callable[[str], bool] | None = None
    ) -> list[str]:
        """Those of the components to request: none, if the shard's documents are listed.

        A file that is presumed lost is requested only if `holds` says that the source has it.
        """
        if self.lists(shard, DOCUMENTS):
            return []
        return [
            name
            for name in components
            if shard.has(name)
            and not self.lists(shard, name)
            and (not self.presumes_lost(shard, name) or (holds and holds(shard.path(name))))
        ]

    def within(self, selection: Selection) -> Self:
        """The index of just these shards' files."""
        listed = (file for file in self.files if (one := Shard.named(file)) and one in selection)
        return replace(self, files=frozenset(listed))

    def gaps(self, selection: Selection, component: str) -> list[Shard]:
        """The selected shards whose file of this component is listed."""
        shards = (Shard.named(file) for file in sorted(self.files) if file.startswith(component))
        return [shard for shard in shards if shard and shard in selection and shard.has(component)]
