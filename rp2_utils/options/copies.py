"""The syntax of `copies`: COLUMN=FROM:COUNT,FROM:COUNT,..."""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import pairwise
from typing import NamedTuple

from rp2_utils.options.values import assignments

_MOST_COUNT = 100
# Of several rules together. Without a limit, a few of them could fill any disk with one document.
_MOST_PRODUCT = _MOST_COUNT**2
_EXAMPLE = "Write quality=40%:1,80%:3 or cluster_size=1:1,5:2."


class CopyStep(NamedTuple):
    start: str  # FROM in its shortest spelling, with any %
    copies: float

    @property
    def is_quantile(self) -> bool:
        return self.start.endswith("%")

    @property
    def number(self) -> float:
        return float(self.start.removesuffix("%"))

    @property
    def quantile(self) -> Fraction:
        """As a fraction, so that 29% of 100 rows is not 28.999999999999996."""
        return Fraction(self.start.removesuffix("%")) / 100


class CopyRule(NamedTuple):
    """One value of the option. As JSON, it is an item of `Settings.copies`."""

    column: str
    steps: tuple[CopyStep, ...]

    @property
    def has_quantiles(self) -> bool:
        return any(step.is_quantile for step in self.steps)

    def __str__(self) -> str:
        steps = (f"{step.start}:{_spelt(step.copies)}" for step in self.steps)
        return f"{self.column}={','.join(steps)}"


def copy_rules(value: object) -> tuple[CopyRule, ...]:
    """A rule that is given twice counts twice, since rules multiply."""
    rules = tuple(map(_rule, assignments(value)))
    if (most := most_copies(rules)) > _MOST_PRODUCT:
        raise ValueError(
            f"the counts multiply to as many as {most:,.0f} copies of a document, and the limit is "
            f"{_MOST_PRODUCT:,}. Lower them."
        )
    return rules


def most_copies(rules: Iterable[CopyRule]) -> float:
    return math.prod(max(step.copies for step in rule.steps) for rule in rules)


def has_chance(rules: Iterable[CopyRule]) -> bool:
    """Whether the seed has a say in how many copies a document gets."""
    return any(step.copies % 1 for rule in rules for step in rule.steps)


def _rule(written: str) -> CopyRule:
    column, _, rest = (part.strip() for part in written.partition("="))
    if not (column and rest):
        raise ValueError(f"{written!r} is not COLUMN=FROM:COUNT. {_EXAMPLE}")
    if "=" in rest:
        raise ValueError(f"{written!r} names several columns. Give each a value of its own.")
    steps = tuple(_step(part.strip()) for part in rest.split(","))
    for is_quantile in (False, True):
        for low, high in pairwise(step for step in steps if step.is_quantile == is_quantile):
            if low.number >= high.number:
                raise ValueError(
                    f"the steps of {column} are out of order: {high.start} follows {low.start}. "
                    "Give each FROM once, from the lowest to the highest."
                )
    if not any(step.copies for step in steps):
        raise ValueError(f"every count of {column} is 0, so no document is taken. Raise one.")
    return CopyRule(column, steps)


def _step(written: str) -> CopyStep:
    start, _, count = (part.strip() for part in written.partition(":"))
    try:
        number, copies = float(start.removesuffix("%")), float(count)
    except ValueError:
        number = copies = math.nan
    if not (math.isfinite(number) and math.isfinite(copies)):
        raise ValueError(f"the step {written!r} is not FROM:COUNT, with two numbers. {_EXAMPLE}")
    if not 0 <= copies <= _MOST_COUNT:
        raise ValueError(f"the count in {written!r} is out of range. Give 0 to {_MOST_COUNT}.")
    step = CopyStep(_spelt(number) + "%" * start.endswith("%"), copies + 0.0)
    if step.is_quantile and not 0 <= number <= 100:
        raise ValueError(f"the quantile in {written!r} is out of range. Give 0% to 100%.")
    return step


def _spelt(number: float) -> str:
    return repr(number + 0.0).removesuffix(".0")  # the sum turns -0.0 into 0.0
