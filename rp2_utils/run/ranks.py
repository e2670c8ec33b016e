"""One rank's share of a job, and its hold on the destination."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Self, TypeVar, cast

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.options.parsed import Options
from rp2_utils.run.locks import holding
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.source import Store

S = TypeVar("S", bound=Store)


@dataclass(frozen=True)
class RankShare:
    """Every `world_size`th shard, so that each rank gets its part of the large English ones."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def of(cls, options: Options) -> Self:
        return cls(options.rank or 0, options.world_size or 1)

    def __str__(self) -> str:
        return f"{self.rank}-of-{self.world_size}"

    def shards(self, selection: Selection) -> Iterator[Shard]:
        return islice(selection, self.rank, None, self.world_size)

    def has(self, shard: Shard, selection: Selection) -> bool:
        return selection.position(shard) % self.world_size == self.rank

    def count(self, selection: Selection) -> int:
        return len(range(self.rank, len(selection), self.world_size))

    @contextmanager
    def claim(self, store: S) -> Iterator[S]:
        """The store with a temporary folder of this rank's own. A bucket needs no lock."""
        if isinstance(store, Folder):
            with holding(store, f"{RECORDS}/ranks/{self}") as held:
                yield cast(S, held)
        else:
            yield store
