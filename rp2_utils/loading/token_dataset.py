"""`TokenDataset`: the tokens of a build, or of a blend, as windows of equal length."""

import operator
from typing import Any

import numpy as np

from rp2_utils.blends.blend import Blend, open_parts
from rp2_utils.options import values
from rp2_utils.options.declared import Parts
from rp2_utils.options.parsed import Options, parse_value
from rp2_utils.options.values import suggests_keywords
from rp2_utils.read.arrays import Ints


class TokenDataset:
    """The tokens of one part or of a blend, as items of `seq_len` tokens.

    `dest` is a part, a dict of parts and their shares of the tokens, or a list of parts to be
    weighted by size. A part is a megatron or nanotron build, or another tool's Megatron prefix or
    folder of .ds files. It is read by ranges, from a folder or a bucket, and no file stays open.

    An item has `input_ids` and `labels`, which are equal, as int64. With `reset_positions`, it also
    has `position_ids`, which restart at each document. A part's own item `i` is its tokens
    `i * seq_len` to `(i + 1) * seq_len`, and those after its last whole item are not used. Its
    first epoch is in that order, and each later one in a new order that `seed` decides.

    `tokens` is the blend's size. By default it is the most that the weights allow, if no part is
    read more than `max_epochs` times. Neither applies to `split` "validation", which has every
    held-out item once. `retry_for`, `timeout` and `anonymous` are for buckets.

    It has a length and an index, so Trainer, Accelerate and DistributedSampler divide and resume it
    by themselves.
    """

    @suggests_keywords
    def __init__(
        self,
        dest: Parts,
        seq_len: int,
        split: str = "train",
        reset_positions: bool = False,
        *,
        tokens: int | float | str | None = None,
        max_epochs: float = 1,
        seed: int = 0,
        retry_for: float = 300.0,
        timeout: float = 60.0,
        anonymous: bool = False,
    ) -> None:
        options = Options.of("TokenDataset", locals())
        length = parse_value("seq_len", seq_len, values.whole(1))
        self._reset_positions = parse_value("reset_positions", reset_positions, values.flag)
        self._blend = Blend.of(open_parts(dest, options), length, options)

    def __len__(self) -> int:
        return self._blend.length

    def __getitem__(self, index: int) -> dict[str, Ints]:
        member, start = self._blend.locate(self._number_of(index))
        ids = member.split.read(start, stop := start + self._blend.seq_len)
        item = {"input_ids": ids, "labels": ids.copy()}
        if self._reset_positions:
            pieces = list(member.split.pieces(start, stop))
            starts = np.array([piece.start for piece in pieces])
            lengths = [piece.stop - piece.start for piece in pieces]
            item["position_ids"] = np.arange(len(ids)) - starts.repeat(lengths)
        return item

    def documents(self, index: int) -> list[dict[str, Any]]:
        """The documents in an item, each with its `part`, `doc_id`, `url`, `start` and `stop`.

        The last two are places in the item. An id or URL that is not known is None.
        """
        return self._blend.documents(self._number_of(index))

    def _number_of(self, index: int) -> int:
        number, length = operator.index(index), self._blend.length
        if not -length <= number < length:
            raise IndexError(f"item {number:,} is past the end: there are {length:,}, from 0.")
        return number % length
