"""A run whose mix changes: blends that follow one another."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import Self

from rp2_utils.blends.blend import Blend, open_parts
from rp2_utils.options.parsed import Options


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
