"""Parsers for option values as people type them. Each raises ValueError with the cure."""

import difflib
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_POWERS = {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}


def unknown(word: str, valid: Collection[str]) -> ValueError:
    nearest = difflib.get_close_matches(word, valid, n=1, cutoff=0.6 if len(valid) <= 20 else 0.3)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    if len(valid) <= 20 or not nearest:
        hint += f" Valid values: {', '.join(valid)}."
    return ValueError(f"{word!r} is not known.{hint}")


def _plain(value: object) -> str:
    return re.sub(r"[-_ ]+", "_", str(value).strip().lower())


def choice(*valid: str, aliases: Mapping[str, str] | None = None) -> Callable[[object], str]:
    """A parser for one of a few words, whatever their letter case and hyphens."""
    spellings = {_plain(word): word for word in valid} | dict(aliases or {})

    def parse(value: object) -> str:
        if _plain(value) not in spellings:
            raise unknown(str(value), valid)
        return spellings[_plain(value)]

    return parse


def words(value: Any) -> list[str]:
    """The items of a list, or of a string with commas or spaces, in lower case."""
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    text = " ".join(",".join(map(str, items)).lower().split())
    text = re.sub(r" ?(?:\.\.+|:| to ) ?", "..", text)
    text = re.sub(r" ?= ?", "=", text)
    return re.findall(r"[^,; ]+", re.sub(r" ?[-\u2013] ?", "-", text))


def flag(value: object) -> bool:
    return _TRUTH[choice(*_TRUTH)(value)]


def dedupe(value: object) -> bool | str:
    word = choice("true", "false", "selection", aliases={key: key for key in _TRUTH})(value)
    return _TRUTH.get(word, word)


def whole(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch(r"\d{1,30}", str(value).strip()) or int(str(value)) < least:
            raise ValueError(f"{value!r} is not a whole number of at least {least}.")
        return int(str(value))

    return parse


def number(value: Any) -> float:
    """NaN for what is no number, which then fails every comparison."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return math.nan


def seconds(value: object) -> float:
    if not number(value) >= 0:
        raise ValueError(f"{value!r} is not a number of seconds, 0 or more.")
    return number(value)


def timeout(value: object) -> float:
    if not 0 < number(value) <= 86_400:
        raise ValueError(f"{value!r} is not a number of seconds above 0 and within a day.")
    return number(value)


def share(value: object) -> float:
    text = str(value).strip()
    part = number(text[:-1]) / 100 if text.endswith("%") else number(text)
    if not 0 <= part <= 1:
        raise ValueError(f"{value!r} is not a quantile. Write 0 to 1, or a percentage such as 5%.")
    return part


def shares(value: object) -> tuple[float, ...]:
    return tuple(sorted(set(map(share, words(value)))))


def size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", str(value).strip().lower())
    if not match:
        raise ValueError(f"{value!r} is not a size. Write 2GB, 512MiB or a number of bytes.")
    power = " kmgt".index(match[2] or " ")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def amount(value: object) -> int:
    """A count of tokens or rows: 100B, 1.5T, 2e9 or 50_000."""
    written = re.sub(r"[_ ]|,(?=\d{3}(?!\d))", "", str(value).lower())
    match = re.fullmatch(r"(\d{1,20}(?:\.\d{0,20})?(?:e\+?\d\d?)?)([kmbgt]?)", written)
    count = Fraction(match[1]) * 1000 ** _POWERS[match[2]] if match else Fraction(0)
    if count < 1 or count.denominator != 1:
        raise ValueError(
            f"{value!r} is not a whole number above 0. Write 100B, 1.5T, 2e9 or 50_000."
        )
    return int(count)


def small_share(value: object) -> float:
    with suppress(ValueError):
        if (part := round(share(value), 15)) < 1:
            return part
    raise ValueError(f"{value!r} is not a share below 1. Write 0.001, or 0.1%.")


def exact_text(value: object) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{value!r} is empty or not text. Give the token as it is spelled.")
    return value


def text(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not str(value).strip():
        raise ValueError(f"{value!r} is empty or not text. Give a string or a Path.")
    return os.fspath(value).strip()


def name_or_path(value: object) -> str:
    """Text that may be a built-in name, such as `demo` or `c4`. A Path is never such a name."""
    written = text(value)
    is_bare_path = isinstance(value, os.PathLike) and not {"/", "."} & set(written)
    return f"./{written}" if is_bare_path else written


def url_or_path(value: object) -> str:
    return text(value) if "://" in str(value) else str(path(value))


def path(value: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text(value))))
