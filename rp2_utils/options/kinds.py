"""The kinds of value that options take."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rp2_utils.options import values
from rp2_utils.options.signal_names import quantile_bounds

StrPath = str | os.PathLike[str]
# A string with commas, or the items one by one.
Words = str | Iterable[str]


@dataclass(frozen=True)
class Kind:
    parse: Callable[[Any], Any]
    # The type in the public signatures.
    annotation: str
    # The placeholder in `--help`. A flag has none, and a "LIST" may be given several times.
    metavar: str


def one_of(*names: str) -> Kind:
    return Kind(values.choice(*names), "str", "NAME")


def list_of(parse: Callable[[Any], Any]) -> Kind:
    return Kind(parse, "Words", "LIST")


def count(least: int) -> Kind:
    return Kind(values.whole(least), "int", "N")


def _language_shares(value: object) -> tuple[tuple[str, float], ...]:
    """From a mapping or "en=3,it=1" to each language's part of the whole."""
    if isinstance(value, Mapping):
        pairs = [(name, values.number(weight)) for name, weight in value.items()]
    else:
        items = (word.replace("..", "=").partition("=") for word in values.words(value))
        pairs = [(name, values.number(weight.removesuffix("%"))) for name, _, weight in items]
    if not pairs or not all(0 < weight < math.inf for _, weight in pairs):
        raise ValueError(
            'give each language a number above 0, as in en=3,it=1 or {"en": 3, "it": 1}. '
            "Leave a language out to drop it."
        )
    weights = {values.language(name): weight for name, weight in pairs}
    if len(weights) < len(pairs):
        raise ValueError("a language is named twice. Keep one.")
    total = math.fsum(weights.values())
    return tuple((code, round(weights[code] / total, 12)) for code in sorted(weights))


FLAG = Kind(values.flag, "bool", "")
NAME = Kind(values.text, "str", "NAME")
WORDS = list_of(lambda value: tuple(values.words(value)))
FILE = Kind(values.path, "StrPath", "FILE")
FOLDER = Kind(values.path, "StrPath", "FOLDER")
SIZE = Kind(values.size, "int | str", "SIZE")
BOUNDS = Kind(quantile_bounds, "Words | Mapping[str, Sequence[float | str | None]]", "LIST")
LANGUAGE_SHARES = Kind(_language_shares, "str | Mapping[str, float]", "LIST")
AMOUNT = Kind(values.amount, "int | float | str", "N")
TOKEN = Kind(values.exact_text, "str", "TOKEN")
