"""`TokenDataset`: the tokens of a build, or of a blend, as windows of equal length."""

import copy
import operator
from dataclasses import replace
from typing import Any, Self

import numpy as np

from rp2_utils.blends.stages import Stages
from rp2_utils.errors import UsageError
from rp2_utils.loading.stage_order import StageOrder
from rp2_utils.options import values
from rp2_utils.options.declared import Parts
from rp2_utils.options.parsed import Options, parse_value
from rp2_utils.options.values import suggests_keywords
from rp2_utils.read.arrays import Ints
from rp2_utils.steps.validation import TRAIN

# The label that torch's cross-entropy and `transformers` compute no loss for.
_NO_LOSS = -100


class TokenDataset:
    """The tokens of one part or of a blend, as items of `seq_len` tokens.

    `dest` is a part, a dict of parts and their shares of the tokens, or a list of parts to be
    weighted by size. A part is a megatron or nanotron build, or another tool's Megatron prefix or
    folder of .ds files. It is read by ranges, from a folder or a bucket, and no file stays open.

    An item has `input_ids` and `labels`, as int64. They are equal, but that a label is -100 where a
    .ds.loss file masks its token. With `reset_positions`, it also has `position_ids`, which restart
    at each document. A `transformers` model keeps the documents apart by them only if it is called
    with `use_cache=False` and no `attention_mask`.

    A part's own item `i` is its tokens `i * seq_len` to `(i + 1) * seq_len`, and those after its
    last whole item are not used. Its first epoch is in that order, and each later one in a new
    order that `seed` decides. So is the first, for another tool's part among several.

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
        self._options = Options.of("TokenDataset", locals())
        self._seq_len = parse_value("seq_len", seq_len, values.whole(1))
        self._reset_positions = parse_value("reset_positions", reset_positions, values.flag)
        self._stages = Stages().then(dest, self._seq_len, self._options)
        self._stage_order: StageOrder | None = None

    @suggests_keywords
    def then(
        self,
        dest: Parts,
        *,
        tokens: int | float | str | None = None,
        max_epochs: float | None = None,
    ) -> Self:
        """A new dataset: the items of this one, and then a stage with the parts of `dest`.

        Each part goes on where it stopped. `tokens` is the size of the new stage, by default the
        most that is left. `max_epochs` counts over all stages, and by default stays as it is.

        A list of parts is weighted by what is left of each. Stages must be read in order, from a
        run's first step: give Trainer `train_sampling_strategy="sequential"`.
        """
        if self._options.split != TRAIN:
            raise UsageError(
                "the validation split has no stages. Give all its parts to one TokenDataset."
            )
        given = {"tokens": tokens, "max_epochs": max_epochs}
        own = Options.parse(given, given)
        epochs = self._options.max_epochs if max_epochs is None else own.max_epochs
        longer = copy.copy(self)
        longer._options = replace(self._options, tokens=own.tokens, max_epochs=epochs)
        longer._stages = self._stages.then(dest, self._seq_len, longer._options)
        longer._stage_order = StageOrder(longer._stages.stage_of)
        return longer

    def __len__(self) -> int:
        return self._stages.starts[-1]

    def __getitem__(self, index: int) -> dict[str, Ints]:
        index = self._number_of(index)
        if self._stage_order:
            self._stage_order.check(index)
        blend, number = self._stages.locate(index)
        member, start = blend.locate(number)
        ids = member.split.read(start, stop := start + self._seq_len)
        item = {"input_ids": ids, "labels": ids.copy()}
        if member.part.masks:
            item["labels"][member.split.without_loss(start, stop)] = _NO_LOSS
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
        blend, number = self._stages.locate(self._number_of(index))
        return blend.documents(number)

    def _number_of(self, index: int) -> int:
        number, length = operator.index(index), self._stages.starts[-1]
        if not -length <= number < length:
            raise IndexError(f"item {number:,} is past the end: there are {length:,}, from 0.")
        return number % length
