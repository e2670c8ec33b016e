"""The [rules.NAME] and [lines.NAME] tables of a recipe file."""

import math
from collections.abc import Callable
from typing import Any

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.signals import LINE_SIGNALS, SPELLINGS, short_name
from rp2_utils.filters.recipe import REASONS, Rule
from rp2_utils.options import values
from rp2_utils.options.values import signal_named

# Rule name, then language, to the settings that the files gave it.
Tables = dict[str, dict[str, dict[str, Any]]]


def _bound(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ValueError(f"{value!r} is not a number. Write one without quotes, such as 0.5.")
    return float(value)


def _signal(value: object) -> str:
    return signal_named(str(value))


_SETTINGS: dict[str, Callable[[object], object]] = {
    "signal": _signal,
    "min": _bound,
    "max": _bound,
    "aggregate": values.choice("sum", "mean", "min", "max"),
    "per": _signal,
    "null": values.choice("drop", "keep", "require"),
    "enabled": values.flag,
}


def table_of(value: object, place: str) -> dict[str, Any]:
    """The table with its keys in lower case."""
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be a table. `rp2 recipes gopher-basic` shows the form.")
    table = {key.strip().lower(): item for key, item in value.items()}
    if len(table) < len(value):
        raise ValueError(f"{place} has keys that differ only in letter case. Keep one of each.")
    return table


def merge_rule_tables(base: Tables, written: object, section: str) -> Tables:
    """Lay a file's tables over inherited ones. A rule keeps its place when it is changed."""
    merged, seen = dict(base), set()
    for key, value in table_of(written, f"[{section}]").items():
        name = short_name(SPELLINGS.get(key, key))
        if name in seen or name in REASONS:
            raise ValueError(f"the name of [{section}.{key}] is taken. Give it another.")
        seen.add(name)
        table = table_of(value, f"[{section}.{key}]")
        try:
            general = _settings({k: v for k, v in table.items() if not isinstance(v, dict)})
            overrides = {
                values.language(k): _settings(table_of(v, k))
                for k, v in table.items()
                if isinstance(v, dict)
            }
        except ValueError as error:
            raise ValueError(f"in [{section}.{key}], {error}") from None
        merged[name] = {
            language: base.get(name, {}).get(language, {}) | general | overrides.get(language, {})
            for language in LANGUAGES
        }
    return merged


def _settings(table: dict[str, Any]) -> dict[str, Any]:
    for key in table:
        if key not in _SETTINGS:
            raise values.unknown(key, _SETTINGS)
    return {key: _SETTINGS[key](value) for key, value in table.items()}


def rules_by_language(tables: Tables, section: str) -> dict[str, tuple[Rule, ...]]:
    rules: dict[str, tuple[Rule, ...]] = dict.fromkeys(LANGUAGES, ())
    for name, by_language in tables.items():
        try:
            found = {key: _rule(name, settings, section) for key, settings in by_language.items()}
            if not any(found.values()) and all("enabled" not in s for s in by_language.values()):
                raise ValueError('nothing is asked. Give min, max or null = "require".')
        except ValueError as error:
            raise ValueError(f"in [{section}.{name}], {error}") from None
        for language, rule in found.items():
            rules[language] += (rule,) if rule else ()
    return rules


def _rule(name: str, written: dict[str, Any], section: str) -> Rule | None:
    """The rule for one language, or None if it asks nothing there."""
    settings = {key: value for key, value in written.items() if key != "enabled"}
    if not settings and written.get("enabled", True):
        return None
    rule = Rule(name, **{**settings, "signal": settings.get("signal") or signal_named(name)})
    bounded = rule.min is not None or rule.max is not None
    if not written.get("enabled", True) or not (bounded or "null" in settings):
        return None
    by_line = rule.signal in LINE_SIGNALS
    if rule.min is not None and rule.max is not None and rule.min > rule.max:
        raise ValueError(f"min {rule.min:g} is above max {rule.max:g}. Swap them.")
    if rule.null == "require" and bounded:
        raise ValueError('null = "require" leaves nothing to bound. Remove min and max.')
    if rule.per in LINE_SIGNALS:
        raise ValueError("`per` must be a document-level signal, such as ccnet_nlines.")
    if section == "lines" and (not by_line or rule.aggregate or rule.per):
        raise ValueError("a line rule takes an rps_lines_ signal, and no aggregate or per.")
    if section == "rules" and by_line and not rule.aggregate:
        raise ValueError(f"{rule.signal} has a score for each line. Add an aggregate.")
    if rule.aggregate and not by_line:
        raise ValueError(f"{rule.signal} has one score. Remove the aggregate.")
    return rule
