"""An entry for each finished shard, kept in DEST, which several ranks can write at once.

A block is the shards of one snapshot, language and bucket. Each rank writes a small file of its own
for each block. Where several ranks have an entry for a shard, the highest revision counts.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Generic, Self

from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.ranks import RankShare
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import Store
from rp2_utils.stored.codec import S
from rp2_utils.stored.ledger_files import Entry, entries_in, file_of

# Saving may take this share of the time. A kill costs the shards finished since the last save.
_SAVING_SHARE = 0.05
# A job takes its shards in row order, so it needs only a few blocks in memory.
_BLOCKS_HELD = 4


@dataclass
class _Block(Generic[S]):
    # By shard number: the latest entry of any rank, and this rank's own entries.
    latest: dict[int, Entry[S]] = field(default_factory=dict)
    own: dict[int, Entry[S]] = field(default_factory=dict)
    # The stored form of the own entries, made when they are first saved.
    lines: dict[int, bytes] = field(default_factory=dict)
    changed: bool = False
    # A file of the block that is damaged, so that some entry may be lost.
    damaged: str | None = None


class Ledger(Generic[S]):
    """A damaged entry is left out, so that its work is done again."""

    def __init__(self, store: Store, name: str, share: RankShare, kind: type[S]) -> None:
        self._store, self._folder, self._own = store, f"{RECORDS}/{name}", f"{share}.json"
        self._kind = kind
        self._blocks: dict[str, _Block[S]] = {}
        self._next_save = 0.0

    def get(self, shard: Shard) -> S | None:
        """The latest entry that any rank made."""
        entry = self._block(shard).latest.get(shard.number)
        return entry.value if entry else None

    def lost_in(self, shard: Shard) -> str | None:
        """If the shard has no entry: a damaged file that may have held it."""
        block = self._block(shard)
        return None if shard.number in block.latest else block.damaged

    def entries(self) -> Iterator[tuple[Shard, S]]:
        """Every shard that has an entry, in row order."""
        folders = {path.rpartition("/")[0] for path in self._store.walk(self._folder)}
        names = (folder.removeprefix(f"{self._folder}/").partition("/") for folder in folders)
        firsts = filter(None, (Shard.named(f"{snapshot}/0/{rest}") for snapshot, _, rest in names))
        for first in sorted(firsts, key=lambda shard: shard.ordinal):
            latest = self._block(first).latest
            for number in sorted(latest):
                yield replace(first, number=number), latest[number].value

    def put(self, shard: Shard, value: S) -> bool:
        """Set a shard's entry, and save the ledger if that is due. Returns whether it was saved."""
        block, number = self._block(shard), shard.number
        # The revision is a count and not a time, because the ranks' clocks may differ.
        revision = block.latest[number].revision + 1 if number in block.latest else 1
        block.own[number] = block.latest[number] = Entry(number, revision, value)
        block.lines.pop(number, None)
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
                for number in block.own.keys() - block.lines.keys():
                    block.lines[number] = block.own[number].encoded()
                lines = map(block.lines.__getitem__, sorted(block.own))
                put_bytes(self._store, f"{name}/{self._own}", file_of(lines))
                block.changed = False

    def _block(self, shard: Shard) -> _Block[S]:
        name = f"{self._folder}/{shard.snapshot}/{shard.language}_{shard.bucket}"
        if name not in self._blocks:
            if len(self._blocks) >= _BLOCKS_HELD:
                oldest = next(iter(self._blocks))
                if self._blocks[oldest].changed:
                    self.save()
                del self._blocks[oldest]
            self._blocks[name] = self._load(name)
        return self._blocks[name]

    def _load(self, name: str) -> _Block[S]:
        block = _Block[S]()
        for path in self._store.walk(name):
            label = f"{self._store.label}/{path}"
            entries, is_sound = entries_in(self._kind, fetch_bytes(self._store, path), label)
            block.damaged = block.damaged if is_sound else label
            if path == f"{name}/{self._own}":
                block.own = {entry.number: entry for entry in entries}
            for entry in entries:
                latest = block.latest.get(entry.number)
                if not latest or entry.revision > latest.revision:
                    block.latest[entry.number] = entry
        return block

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.save()
