"""The kinds of value that options take."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rp2_utils.options import corpus_values, values
from rp2_utils.options.signal_names import quantile_bounds

StrPath = str | os.PathLike[str]
# A string with commas, or the items one by one.
Words = str | Iterable[str]


class UserStep:
    """The base of Keep, Edit and Annotate."""

    function: Callable[[Any], Any]
    name: str | None
    columns: tuple[str, ...]
    batched: bool
    version: str | None
    type_name: str | None = None


# A step, or "FILE.py:NAME".
StepLike = UserStep | str


@dataclass(frozen=True)
class Kind:
    parse: Callable[[Any], Any]
    # The type in the public signatures.
    annotation: str
    # The placeholder in `--help`. A flag has none, and a "LIST" may be given several times.
    # So may one that ends in "...", whose values are then kept apart.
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
    weights = {corpus_values.language(name): weight for name, weight in pairs}
    if len(weights) < len(pairs):
        raise ValueError("a language is named twice. Keep one.")
    total = math.fsum(weights.values())
    return tuple((code, round(weights[code] / total, 12)) for code in sorted(weights))


def _several(value: object) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _steps(value: object) -> tuple[StepLike, ...]:
    for step in (steps := _several(value)):
        if not isinstance(step, UserStep | str):
            raise ValueError(f"{step!r} is no step. Wrap it in rp2_utils.Keep, Edit or Annotate.")
    return tuple(steps)


def _files(value: object) -> tuple[Path, ...]:
    """A value that is no file itself may be several, with commas."""
    written = map(values.text, _several(value))
    parts = (part for one in written for part in ([one] if os.path.exists(one) else one.split(",")))
    return tuple(dict.fromkeys(map(values.path, parts)))


def _field_names(value: object) -> tuple[str, ...]:
    """Only commas part them, since a column's name may have spaces."""
    names = (name.strip().lower() for name in ",".join(map(str, _several(value))).split(","))
    return tuple(filter(None, names))


def _masks(value: object) -> tuple[str, ...]:
    parse = values.choice("emails", "ips", aliases={"email": "emails", "ip": "ips"})
    return tuple(sorted(set(map(parse, values.words(value)))))


STEPS = Kind(_steps, "StepLike | Iterable[StepLike]", "FILE.py:NAME...")
FILES = Kind(_files, "StrPath | Iterable[StrPath]", "FILE...")
FIELDS = list_of(_field_names)
MASKS = list_of(_masks)
RECIPES = Kind(
    lambda value: tuple(dict.fromkeys(map(values.name_or_path, _several(value)))),
    "StrPath | Iterable[StrPath]",
    "RECIPE...",
)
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
