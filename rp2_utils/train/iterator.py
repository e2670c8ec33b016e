"""One worker's pass over a training stream."""

import weakref
from bisect import bisect_right
from itertools import accumulate
from typing import Self

from rp2_utils.corpus.permutation import draw, key_of
from rp2_utils.read.reader import Reader
from rp2_utils.request.journal import Journal
from rp2_utils.train.checkpoint import Checkpoint
from rp2_utils.train.mixer import Row, ShardMixer, ShardOrder
from rp2_utils.train.prefetch import Prefetch


class RowIterator:
    """Every choice is a function of the checkpoint, so that resuming repeats it."""

    def __init__(
        self,
        reader: Reader,
        journal: Journal,
        orders: list[ShardOrder],
        shares: list[float],
        at: Checkpoint,
    ) -> None:
        self._at, self._key = at, key_of(at.identity["seed"], "mix", at.slot.index)
        self._limits = [int(share * 2**32) for share in accumulate(shares)][:-1]
        prefetches = [Prefetch(reader, journal) for _ in orders]
        self._mixers = [
            ShardMixer(order, at.work[order.name], prefetch)
            for order, prefetch in zip(orders, prefetches, strict=True)
        ]
        self._closers = [weakref.finalize(self, prefetch.close) for prefetch in prefetches]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        if not self._mixers:
            raise StopIteration
        for_language, for_shard = divmod(draw(self._key, self._at.yielded), 1 << 32)
        row = self._mixers[bisect_right(self._limits, for_language)].next_row(for_shard)
        if row is None:
            raise StopIteration
        self._at.yielded += 1
        return row

    def close(self) -> None:
        self._mixers = []
        for closer in self._closers:
            closer()
