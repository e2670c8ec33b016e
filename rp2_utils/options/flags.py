"""Options as the words of a command."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from itertools import groupby
from typing import Any

from rp2_utils.options.declared import DECLARED

# The options whose flag is not their name with hyphens.
_FLAGS = {"name": "--config", "progress": "--quiet", "steps": "--step", "trainer": "--for"}


def flag_of(option: str) -> str:
    return _FLAGS.get(option, f"--{option.replace('_', '-')}")


def words_of(option: str, value: Any) -> list[str]:
    """The flag and its values, from which parsing gives this value again."""
    flag = flag_of(option)
    if value is True:
        return [flag]
    if DECLARED[option].kind.metavar.endswith("..."):
        return [flag, *map(str, value)]
    if option == "mix":
        value = list(_weights(value))
    elif option == "doc_tokens":
        value = ":".join(str(end or "") for end in value)
    elif isinstance(value, float):
        value = f"{value:.15f}".rstrip("0")
    word = ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    return [f"{flag}={word}"] if word.startswith("-") else [flag, word]


def ranges_of(numbers: Sequence[int]) -> Iterator[str]:
    """Rising numbers in short: 0-9 and 171."""
    for _, pairs in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        yield f"{run[0]}-{run[-1]}" if run[1:] else str(run[0])


def _weights(shares: Sequence[tuple[str, float]]) -> Iterator[str]:
    """Whole numbers if possible, since rounded thirds would not give the same shares again."""
    near = [Fraction(share).limit_denominator(10**5) for _, share in shares]
    scale = math.lcm(*(one.denominator for one in near))
    is_exact = all(abs(one - share) < 1e-12 for one, (_, share) in zip(near, shares, strict=True))
    for one, (language, share) in zip(near, shares, strict=True):
        yield f"{language}={one * scale}" if is_exact else f"{language}={share:.12f}"
