"""What is finished, recorded in the destination: one small file for each block and rank."""

import json
import time
from dataclasses import dataclass, field
from typing import Any, Self

from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.versions import load_versioned
from rp2_utils.run.ranks import RankShare
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.source import Store

FORMAT_VERSION = 1
Entry = dict[str, Any]
# Saving may take this share of the time. A kill costs the shards finished since the last save.
_SAVING_SHARE = 0.05


@dataclass
class _Block:
    own: dict[str, Entry] = field(default_factory=dict)
    latest: dict[str, Entry] = field(default_factory=dict)
    changed: bool = False


class Ledger:
    def __init__(self, store: Store, name: str, share: RankShare, blocks_held: int = 4) -> None:
        """A job that takes its shards in row order needs only a few blocks in memory."""
        self._blocks_held = blocks_held
        self._store, self._folder, self._own = store, f"{RECORDS}/{name}", f"{share}.json"
        self._blocks: dict[str, _Block] = {}
        self._next_save = 0.0

    def get(self, shard: Shard) -> Entry:
        """The latest entry that any rank made, or an empty one."""
        entry = self._latest(shard)
        return {} if entry.get("void") else entry

    def _latest(self, shard: Shard) -> Entry:
        return self._block(shard).latest.get(str(shard.number), {})

    def put(self, shard: Shard, entry: Entry) -> None:
        # A count, not a time: the ranks' clocks may differ.
        entry = entry | {"revision": self._latest(shard).get("revision", 0) + 1}
        block = self._block(shard)
        block.own[str(shard.number)] = block.latest[str(shard.number)] = entry
        block.changed = True
        if (began := time.monotonic()) >= self._next_save:
            self.save()
            self._next_save = began + (time.monotonic() - began) / _SAVING_SHARE

    def void(self, shard: Shard) -> None:
        """From now on, the shard counts as not done."""
        self.put(shard, {"void": True})

    def save(self) -> None:
        for name, block in self._blocks.items():
            if block.changed:
                stored = {"format_version": FORMAT_VERSION, "shards": block.own}
                put_bytes(self._store, f"{name}/{self._own}", json.dumps(stored).encode())
                block.changed = False

    def _block(self, shard: Shard) -> _Block:
        name = f"{self._folder}/{shard.snapshot}/{shard.language}_{shard.bucket}"
        if name not in self._blocks:
            if len(self._blocks) >= self._blocks_held:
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
            entries = load_versioned(data, FORMAT_VERSION, f"{self._store.label}/{path}")["shards"]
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
