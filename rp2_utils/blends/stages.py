"""A run whose mix changes: blends that follow one another, and the check that they are read so."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from rp2_utils.blends.blend import Blend, open_parts
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options

# How many of a loader's last items are looked at, beside those of its next batch.
_RECENT_ITEMS = 32
# A loader that reads in order goes back only to pad its last batch, to start a pass or to resume.
_MOST_PLACES_TO_GO_BACK_TO = 3


@dataclass(frozen=True)
class Stages:
    blends: tuple[Blend, ...] = ()
    # The number of each stage's first item, and then the number of items.
    starts: tuple[int, ...] = (0,)

    def then(self, given: object, seq_len: int, options: Options) -> Self:
        """These stages and one more, of the parts that the user gave."""
        latest = {one.part.address: one for blend in self.blends for one in blend.members}
        parts = open_parts(given, options, [member.part for member in latest.values()])
        blend = Blend.of(parts, seq_len, options, latest)
        return type(self)((*self.blends, blend), (*self.starts, self.starts[-1] + blend.length))

    def stage_of(self, item: int) -> int:
        return bisect_right(self.starts, item) - 1

    def locate(self, item: int) -> tuple[Blend, int]:
        """The item's blend, and its number there."""
        stage = self.stage_of(item)
        return self.blends[stage], item - self.starts[stage]


class OrderCheck:
    """Refuses a loader that mixes the stages. It sees only the items that its own process reads."""

    def __init__(self, stages: Stages) -> None:
        self._stages = stages
        self._recent: list[int] = []

    def check(self, batch: Sequence[int], ranks: int) -> None:
        asked, stage_of = [*self._recent, *batch], self._stages.stage_of
        self._recent = asked[-_RECENT_ITEMS:]
        steps_back = [(last, item) for last, item in pairwise(asked) if item < last]
        is_shuffled = len({item for _, item in steps_back}) > _MOST_PLACES_TO_GO_BACK_TO
        for last, item in steps_back:
            if stage_of(item) < stage_of(last) and (
                is_shuffled
                or ((last, item) in pairwise(batch) and not self._pads(last, item, asked, ranks))
            ):
                self._recent = []
                raise UsageError(
                    f"a DataLoader asked for item {item:,}, of stage {stage_of(item) + 1}, after "
                    f"item {last:,}, of stage {stage_of(last) + 1}. Stages must be read in order. "
                    'Give Trainer train_sampling_strategy="sequential", or a DataLoader or '
                    "DistributedSampler shuffle=False. The items are shuffled already."
                )

    def _pads(self, last: int, item: int, asked: Sequence[int], ranks: int) -> bool:
        """Whether a sampler has stepped past the end, to fill its last batch from the start."""
        strides = {1, ranks, *(later - earlier for earlier, later in pairwise(asked))}
        return item + self._stages.starts[-1] - last in strides
