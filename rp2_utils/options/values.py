"""Parsers for option values as people type them. Each raises ValueError with the cure."""

import difflib
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from rp2_utils.corpus.shard import BANDS, COMPONENTS, LANGUAGES, NUMBERS, SIGNALS, SNAPSHOTS
from rp2_utils.corpus.signals import FIELD_SIGNALS, SPELLINGS
from rp2_utils.errors import UsageError

P = ParamSpec("P")
R = TypeVar("R")

_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_POWERS = {"": 0, "k": 1, "m": 2, "b": 3, "g": 3, "t": 4}
_LANGUAGE_NAMES = {
    "en": ("english", "eng"),
    "de": ("german", "deutsch", "deu"),
    "fr": ("french", "français", "francais", "fra"),
    "es": ("spanish", "español", "espanol", "spa"),
    "it": ("italian", "italiano", "ita"),
}
_LANGUAGE_CODES = {name: code for code, names in _LANGUAGE_NAMES.items() for name in names}
_MOST_ITEMS = 100_000
_SNAPSHOT = r"(?:cc-main-)?(\d{4})(?:[-_](\d\d?))?"


def unknown(word: str, valid: Collection[str]) -> ValueError:
    """The error for a word that is not valid. It suggests the nearest one, or lists them all."""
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


def several(value: object) -> list[Any]:
    """The items of a collection, or a single value as a list of one."""
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def words(value: Any) -> list[str]:
    """The items of a list, or of a string with commas or spaces, in lower case.

    The ways to write a range (`a:b`, `a to b`, `a...b`) all become `a..b`.
    """
    text = " ".join(",".join(map(str, several(value))).lower().split())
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
    """The value as a float. Anything else becomes NaN, which fails every check of a range."""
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


def amount_range(value: object) -> tuple[int | None, int | None]:
    """Inclusive bounds, of which one may be open: "8192:131072", ":2048" or (8192, None)."""
    written = ":".join("" if end is None else str(end) for end in several(value))
    ends = [end.strip() for end in re.split(r":|\.\.|(?<=[\dkK]) ?- ?(?=\d)", written)]
    if len(ends) != 2 or not any(ends):
        raise ValueError(f"{value!r} is not a range. Write 8192:131072, or :2048, or 64:.")
    low, high = (amount(end) if end.strip("0") else None for end in ends)
    if ends[1] and (high or 0) < (low or 1):
        raise ValueError(f"nothing lies in the range {value!r}. Put the lower bound first.")
    return low, high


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


def texts(value: object) -> tuple[str, ...]:
    return tuple(map(text, several(value)))


def assignments(value: object) -> tuple[str, ...]:
    """Texts of the form NAME=VALUE. A mapping of each NAME to its VALUE gives those too."""
    if not isinstance(value, Mapping):
        return texts(value)
    return tuple(f"{name}={given}" for name, given in value.items())


def scores(value: object) -> tuple[tuple[str, str, str], ...]:
    """From each NAME=MODEL:LABEL to those three."""
    found = []
    for written in assignments(value):
        name, _, rest = (part.strip() for part in written.partition("="))
        if "://" in rest:
            raise ValueError("a model cannot be a URL. Download it, or give its name on the Hub.")
        # A path and a label may each have colons of their own.
        ends = [place for place, letter in enumerate(f"{rest}:") if letter == ":"]
        end = next((one for one in ends if os.path.isfile(os.path.expanduser(rest[:one]))), ends[0])
        model, label = rest[:end].strip(), rest[end + 1 :].strip()
        is_name = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII)
        if not (model and is_name) or re.search(r",\s*\w+=", label) or model[0] in "([":
            raise ValueError(
                f"{written!r} is not NAME=MODEL:LABEL. Write quality=model.bin:hq, with letters, "
                "digits and _ in the name, and give the option once for each score."
            )
        found.append((name, model, label))
    return tuple(dict.fromkeys(found))


def name_or_path(value: object) -> str:
    """Text that may be a built-in name, such as `demo` or `c4`. A Path is never such a name."""
    written = text(value)
    is_bare_path = isinstance(value, os.PathLike) and not {"/", "."} & set(written)
    return f"./{written}" if is_bare_path else written


def url_or_path(value: object) -> str:
    return text(value) if "://" in str(value) else str(path(value))


def path(value: object) -> Path:
    return Path(os.path.abspath(os.path.expanduser(text(value))))


def files(value: object) -> tuple[Path, ...]:
    return tuple(map(path, places(value)))


def places(value: object) -> tuple[str, ...]:
    """Paths and URLs. A value is split at its commas, unless a file has that very name."""
    written = map(text, several(value))
    parts = (part for one in written for part in ([one] if os.path.exists(one) else one.split(",")))
    return tuple(dict.fromkeys(map(url_or_path, parts)))


def weighted_places(value: object) -> tuple[tuple[str, Fraction | None], ...]:
    """The parts of a blend: one, several, or a mapping of each to its weight or to None."""
    pairs = value.items() if isinstance(value, Mapping) else ((one, None) for one in several(value))
    if not (found := tuple((text(place), _weight(place, weight)) for place, weight in pairs)):
        raise ValueError("none is given. Give the DEST of `rp2 build`.")
    return found


def _weight(place: object, weight: object) -> Fraction | None:
    if weight is None:
        return None
    written = str(weight).strip().removesuffix("%")
    if not 0 < number(written) < math.inf:
        raise ValueError(
            f"the weight of {place} is {weight!r}, and not a number above 0. To drop a part, leave "
            "it out."
        )
    return Fraction(str(float(written)))


def epochs(value: object) -> float:
    if not 0 < number(value) < math.inf:
        raise ValueError(f"{value!r} is not a number above 0.")
    return number(value)


def item_numbers(value: object) -> tuple[int, ...]:
    """Numbers and inclusive ranges, such as 7,98311 or 4096-5119."""
    found: list[int] = []
    for word in words(value[: _MOST_ITEMS + 1] if isinstance(value, range) else value):
        match = re.fullmatch(r"(\d{1,18})(?:(?:-|\.\.)(\d{1,18}))?", word)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError(f"{word!r} is not a number from 0, or a rising range such as 8-15.")
        found += range(int(match[1]), int(match[2] or match[1]) + 1)[: _MOST_ITEMS + 1]
        if len(found) > _MOST_ITEMS:
            raise ValueError(f"that is over {_MOST_ITEMS:,}. Ask for fewer at a time.")
    if not found:
        raise ValueError("no number is given. Write 7,98311 or 8-15.")
    return tuple(dict.fromkeys(found))


def recipes(value: object) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(name_or_path, several(value))))


def _some_of(valid: tuple[str, ...], found: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(found), key=valid.index))


language = choice(*LANGUAGES, aliases=_LANGUAGE_CODES)


def languages(value: object) -> tuple[str, ...]:
    return _some_of(LANGUAGES, map(language, words(value)))


def language_shares(value: object) -> tuple[tuple[str, float], ...]:
    """From a mapping or "en=3,it=1" to each language's part of the whole."""
    if isinstance(value, Mapping):
        pairs = [(name, number(weight)) for name, weight in value.items()]
    else:
        items = (word.replace("..", "=").partition("=") for word in words(value))
        pairs = [(name, number(weight.removesuffix("%"))) for name, _, weight in items]
    if not pairs or not all(0 < weight < math.inf for _, weight in pairs):
        raise ValueError(
            'give each language a number above 0, as in en=3,it=1 or {"en": 3, "it": 1}. '
            "Leave a language out to drop it."
        )
    weights = {language(name): weight for name, weight in pairs}
    if len(weights) < len(pairs):
        raise ValueError("a language is named twice. Keep one.")
    total = math.fsum(weights.values())
    return tuple((code, round(weights[code] / total, 12)) for code in sorted(weights))


def components(value: object) -> tuple[str, ...]:
    component = choice(*COMPONENTS, aliases={"signals": SIGNALS})
    return _some_of(COMPONENTS, map(component, words(value)))


def snapshots(value: object) -> tuple[str, ...]:
    return _some_of(SNAPSHOTS, (found for word in words(value) for found in _snapshot_range(word)))


def _snapshot_range(word: str) -> tuple[str, ...]:
    match = re.fullmatch(rf"{_SNAPSHOT}(?:(?:\.\.|-){_SNAPSHOT})?", word)
    if not match:
        raise ValueError(f"{word!r} is not a snapshot. Write 2023-06, 2022 or 2022-40..2023-14.")
    first = _snapshots_of(match[1], match[2])[0]
    last = _snapshots_of(*(match.group(3, 4) if match[3] else match.group(1, 2)))[-1]
    if last < first:
        raise ValueError(f"the range {word!r} runs backwards. Put the older snapshot first.")
    return SNAPSHOTS[SNAPSHOTS.index(first) : SNAPSHOTS.index(last) + 1]


def _snapshots_of(year: str, week: str | None) -> list[str]:
    of_year = [snapshot for snapshot in SNAPSHOTS if snapshot.startswith(year)]
    if not of_year:
        raise ValueError(f"{year} has none. They run from {SNAPSHOTS[0]} to {SNAPSHOTS[-1]}.")
    if week is None:
        return of_year
    if (snapshot := f"{year}-{int(week):02d}") not in of_year:
        raise ValueError(f"there is no {snapshot}. That year has {', '.join(of_year)}.")
    return [snapshot]


def numbers(value: object) -> tuple[int, ...]:
    found: set[int] = set()
    if isinstance(value, range):
        value = value[: NUMBERS + 1]
    for word in words(value):
        match = re.fullmatch(r"(\d{1,9})(?:(?:-|\.\.)(\d{1,9}))?", word)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < NUMBERS:
            raise ValueError(f"{word!r} is not a number or rising range within 0-{NUMBERS - 1}.")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    if not found:
        raise ValueError("no number is given. Write 0-9,171, or leave the option out for all.")
    return tuple(sorted(found))


def only_in_ranges(value: object, parse: Callable[[object], tuple[Any, ...]]) -> set[Any]:
    """The snapshots or numbers that a range or a year stands for, and that are not named too."""
    if isinstance(value, range):
        return set(value) if len(value) > 1 else set()
    found = [parse(word) for word in words(value)]
    ranges, names = ([one for one in found if (len(one) > 1) == kind] for kind in (True, False))
    return set().union(*ranges).difference(*names)


def similarity(value: object) -> str:
    if (text := str(number(value))) not in BANDS:
        raise unknown(str(value), BANDS)
    return text


def field_names(value: object) -> tuple[str, ...]:
    """Names that are separated by commas alone, since a name may contain spaces."""
    names = (name.strip().lower() for name in ",".join(map(str, several(value))).split(","))
    return tuple(filter(None, names))


def masks(value: object) -> tuple[str, ...]:
    parse = choice("emails", "ips", aliases={"email": "emails", "ip": "ips"})
    return tuple(sorted(set(map(parse, words(value)))))


def signal_named(word: str, columns: Collection[str] = ()) -> str:
    """The signal's full name, or else that of one of these columns, whatever its letter case.

    The `rps_doc_`, `rps_lines_` and `ccnet_` prefixes are optional.
    """
    spellings = {name.lower(): name for name in columns} | SPELLINGS
    if f"ccnet_{(word := word.strip().lower())}" in FIELD_SIGNALS:
        return f"ccnet_{word}"
    if word not in spellings:
        others = " A score is known if the job has it in --score, or its export is the source."
        raise ValueError(f"{unknown(word, spellings)}{'' if columns else others}")
    if word in SPELLINGS and word in map(str.lower, columns):
        raise ValueError(
            f"{word!r} is both a column of the source and short for {SPELLINGS[word]}. For the "
            "signal, write its full name. For the column, export it under another name."
        )
    return spellings[word]


def quantile_bounds(value: object) -> tuple[tuple[str, float | None, float | None], ...]:
    """Parse "signal=low:high" items, or a mapping of signals to pairs. An end may be left open.

    The names are checked once the source is open, since they may be those of its columns.
    """
    if isinstance(value, Mapping):
        value = [
            f"{name}={':'.join('' if end is None else str(end) for end in ends)}"
            for name, ends in value.items()
        ]
    bounds = {}
    for word in words(value):
        match = re.fullmatch(r"(\w+)=(.*?)\.\.(.*)", word)
        if not match or not any(match.group(2, 3)):
            raise ValueError(f"cannot read {word!r}. Write word_count=0.05:0.95, or =:0.95.")
        low, high = (share(end) if end else None for end in match.group(2, 3))
        if low is not None and high is not None and low > high:
            raise ValueError(f"the bounds of {match[1]} run backwards. Put the lower one first.")
        bounds[match[1]] = (low, high)
    return tuple((signal, *ends) for signal, ends in bounds.items())


def suggests_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Raise UsageError with the nearest name when the function gets a keyword that it lacks."""

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> R:
        known = [name for name in inspect.signature(function).parameters if name != "self"]
        for name in keywords:
            if name not in known:
                raise UsageError(f"option {unknown(name, known)}")
        return function(*args, **keywords)

    return checked
