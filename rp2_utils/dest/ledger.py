"""An entry for each finished shard, kept in DEST, which several ranks can write at once.

A block is the shards of one snapshot, language and bucket. Each rank writes a small file of its own
for each block. Where several ranks have an entry for a shard, the highest revision counts.
"""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.ranks import RankShare
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import Store
from rp2_utils.stored.versions import load_versioned

Entry = dict[str, Any]
# Saving may take this share of the time. A kill costs the shards finished since the last save.
_SAVING_SHARE = 0.05
# A job takes its shards in row order, so it needs only a few blocks in memory.
_BLOCKS_HELD = 4


@dataclass
class _Block:
    own: dict[str, Entry] = field(default_factory=dict)  # this rank's entries, by shard number
    latest: dict[str, Entry] = field(default_factory=dict)  # the latest of any rank
    changed: bool = False


class Ledger:
    def __init__(self, store: Store, name: str, share: RankShare, version: int = 1) -> None:
        self._store, self._folder, self._own = store, f"{RECORDS}/{name}", f"{share}.json"
        self._version = version
        self._blocks: dict[str, _Block] = {}
        self._next_save = 0.0

    def get(self, shard: Shard) -> Entry:
        """The latest entry that any rank made, or an empty one."""
        return self._block(shard).latest.get(str(shard.number), {})

    def entries(self) -> Iterator[tuple[Shard, Entry]]:
        """Every shard that has an entry, in row order."""
        folders = {path.rpartition("/")[0] for path in self._store.walk(self._folder)}
        names = (folder.removeprefix(f"{self._folder}/").partition("/") for folder in folders)
        firsts = filter(None, (Shard.named(f"{snapshot}/0/{rest}") for snapshot, _, rest in names))
        for first in sorted(firsts, key=lambda shard: shard.ordinal):
            latest = self._block(first).latest
            for number in sorted(map(int, latest)):
                yield replace(first, number=number), latest[str(number)]

    def put(self, shard: Shard, entry: Entry) -> bool:
        """Set a shard's entry, and save the ledger if that is due. Returns whether it was saved."""
        # The revision is a count and not a time, because the ranks' clocks may differ.
        entry = entry | {"revision": self.get(shard).get("revision", 0) + 1}
        block = self._block(shard)
        block.own[str(shard.number)] = block.latest[str(shard.number)] = entry
        block.changed = True
        if (began := time.monotonic()) < self._next_save:
            return False
        self.save()
        self._next_save = began + (time.monotonic() - began) / _SAVING_SHARE
        return True

    def clear(self) -> None:
        """Delete the entries of all ranks."""
        for path in list(self._store.walk(self._folder)):
            self._store.delete(path)
        self._blocks.clear()

    def save(self) -> None:
        for name, block in self._blocks.items():
            if block.changed:
                stored = {"format_version": self._version, "shards": block.own}
                put_bytes(self._store, f"{name}/{self._own}", json.dumps(stored).encode())
                block.changed = False

    def _block(self, shard: Shard) -> _Block:
        name = f"{self._folder}/{shard.snapshot}/{shard.language}_{shard.bucket}"
        if name not in self._blocks:
            if len(self._blocks) >= _BLOCKS_HELD:
                oldest = next(iter(self._blocks))
                if self._blocks[oldest].changed:
                    self.save()
                del self._blocks[oldest]
            self._blocks[name] = self._load(name)
        return self._blocks[name]

    def _load(self, name: str) -> _Block:
        block = _Block()
        for path in self._store.walk(name):
            data = fetch_bytes(self._store, path)
            label = f"{self._store.label}/{path}"
            entries = load_versioned(data, self._version, label, "shards")["shards"]
            if path == f"{name}/{self._own}":
                block.own = entries
            for number, entry in entries.items():
                if entry["revision"] > block.latest.get(number, {}).get("revision", 0):
                    block.latest[number] = entry
        return block

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()
