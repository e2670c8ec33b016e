"""Parsers for values that name a part of the corpus. Each raises ValueError with the cure."""

import re
from collections.abc import Iterable

from rp2_utils.corpus.components import BANDS
from rp2_utils.corpus.shard import COMPONENTS, LANGUAGES, NUMBERS, SIGNALS, SNAPSHOTS
from rp2_utils.options.values import choice, number, unknown, words

_LANGUAGE_NAMES = {
    "en": ("english", "eng"),
    "de": ("german", "deutsch", "deu"),
    "fr": ("french", "français", "francais", "fra"),
    "es": ("spanish", "español", "espanol", "spa"),
    "it": ("italian", "italiano", "ita"),
}
_LANGUAGE_CODES = {name: code for code, names in _LANGUAGE_NAMES.items() for name in names}
_SNAPSHOT = r"(?:cc-main-)?(\d{4})(?:[-_](\d\d?))?"


def _some_of(valid: tuple[str, ...], found: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(set(found), key=valid.index))


language = choice(*LANGUAGES, aliases=_LANGUAGE_CODES)


def languages(value: object) -> tuple[str, ...]:
    return _some_of(LANGUAGES, map(language, words(value)))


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


def similarity(value: object) -> str:
    if (text := str(number(value))) not in BANDS:
        raise unknown(str(value), BANDS)
    return text
