"""Recipes as users write them: TOML files that may extend each other."""

import math
import os
import tomllib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.signals import ALL_SIGNALS, LINE_SIGNALS, SPELLINGS, short_name
from rp2_utils.errors import UsageError
from rp2_utils.options import values
from rp2_utils.options.parsed import Options, parse_value
from rp2_utils.options.values import signal_named
from rp2_utils.reports import RecipesReport
from rp2_utils.steps.recipe import REASONS, Recipe, Rule
from rp2_utils.stored import migrations

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 16
SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
_KEYS = ("format_version", "description", "languages", "extends", "rules", "lines", "domains")
_DOMAIN_KEYS = ("allow", "block", "allow_file", "block_file")

# The settings that the files gave each rule, by the rule's name and then by language.
Tables = dict[str, dict[str, dict[str, Any]]]


def load_recipes(options: Options, columns: Collection[str] = ()) -> list[Recipe]:
    """The recipes that `filter` names. Only `stats` takes more than one.

    Their rules may name these `columns` as well as signals.
    """
    if options.is_for_finished_build:  # where a name was ambiguous, it was built on the signal
        columns = [name for name in columns if name.lower() not in SPELLINGS]
    recipes = [
        load_recipe(name, columns, options.is_for_finished_build) for name in options.filters
    ]
    for recipe in recipes:
        recipe.check_applies(options.languages, options)
    return recipes


def load_recipe(
    name: str, columns: Collection[str] = (), is_for_finished_build: bool = False
) -> Recipe:
    path = _find_recipe(name)
    merged = _merged(path, (), is_for_finished_build)
    try:
        recipe = Recipe(
            path.stem,
            merged["description"],
            _rules_by_language(merged["rules"], "rules", columns),
            _rules_by_language(merged["lines"], "lines", columns),
            merged["allow"],
            merged["block"],
            merged["languages"] or LANGUAGES,
            merged["files"],
        )
        if not any(merged[part] for part in ("rules", "lines", "allow", "block")):
            raise ValueError("it has no rule. Add one such as [rules.word_count] with min = 50.")
    except ValueError as error:
        raise UsageError(f"recipe {path}: {error}") from None
    return recipe


def _find_recipe(name: str, folder: Path = Path()) -> Path:
    """A shipped recipe by its name, or else a file relative to `folder`."""
    if shipped := SHIPPED.get(name.strip().lower().replace("_", "-")):
        return shipped
    path = folder / os.path.expanduser(name)
    if not os.path.isfile(path):
        raise UsageError(f"recipe {values.unknown(name, SHIPPED)} Nor is {path.absolute()} a file.")
    return path


def signals_judged_by(recipes: Sequence[Recipe], options: Options) -> frozenset[str] | None:
    """The signals that the rules use in the selected languages. None if there is no recipe."""
    languages = options.languages or LANGUAGES
    found = (name for one in recipes for language in languages for name in one.signals(language))
    return frozenset(found) if recipes else None


def recipes(name: object) -> RecipesReport:
    """`rp2 recipes`: describe the shipped recipes, or check one and give its text."""
    names = list(SHIPPED) if name is None else [parse_value("recipe", name, values.name_or_path)]
    descriptions = {recipe.name: recipe.description for recipe in map(load_recipe, names)}
    text = None if name is None else _find_recipe(names[0]).read_text(encoding="utf-8-sig")
    return RecipesReport(descriptions, text)


def _merged(path: Path, children: tuple[Path, ...], is_for_finished_build: bool) -> dict[str, Any]:
    """The file's content laid over that of the recipe that it extends."""
    try:
        if path.resolve() in children or len(children) >= MAX_DEPTH:
            raise ValueError(f"`extends` loops, or is over {MAX_DEPTH} deep. Cut the chain.")
        own = _known(_read(path), _KEYS, "the top level")
        if own.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"this release reads format_version {FORMAT_VERSION}. Upgrade it.")
        base: dict[str, Any] = {"rules": {}, "lines": {}, "allow": None, "block": None}
        if "extends" in own:
            parent = _find_recipe(values.text(own["extends"]), path.parent)
            base = _merged(parent, (*children, path.resolve()), is_for_finished_build)
        if path in SHIPPED.values():  # its names are those of signals, whatever a source's columns
            for table in ("rules", "lines"):
                for name, rule in own.get(table, {}).items():
                    rule["signal"] = signal_named(rule.get("signal", name))
        domains = _known(own.get("domains", {}), _DOMAIN_KEYS, "[domains]")
        lists = (
            path.parent / os.path.expanduser(values.text(domains[key]))
            for key in domains
            if key.endswith("_file")
        )
        return {
            "files": (
                *([] if path in SHIPPED.values() else [path]),
                *base.get("files", ()),
                *lists,
            ),
            "description": str(own.get("description", "")),
            "languages": _languages_of(own) or base.get("languages"),
            "rules": _merge_rule_tables(base["rules"], own.get("rules", {}), "rules"),
            "lines": _merge_rule_tables(base["lines"], own.get("lines", {}), "lines"),
            **_merge_lists(base, domains, path.parent, is_for_finished_build),
        }
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"recipe {path}: {error}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"recipe {path} is not UTF-8. Save it as UTF-8.") from None
    except ValueError as error:
        raise UsageError(f"recipe {path}: {error}") from None


def _merge_lists(
    base: dict[str, Any], domains: dict[str, Any], folder: Path, is_for_finished_build: bool
) -> dict[str, Any]:
    """A file's allow list replaces the inherited one, and its block list adds to it."""
    allow = block = None
    if domains:
        from rp2_utils.steps.recipe_lists import AddressList  # it imports Arrow

        allow, block = (
            AddressList.in_table(domains, kind, folder, is_for_finished_build)
            for kind in ("allow", "block")
        )
    if block and base["block"]:
        block = block.plus(base["block"], is_for_finished_build)
    return {"allow": allow or base["allow"], "block": block or base["block"]}


def _languages_of(own: dict[str, Any]) -> tuple[str, ...]:
    """Those that a file says it is for. Empty if it does not say."""
    described = migrations.recipe_languages(str(own.get("description")))
    try:
        return values.languages(own.get("languages", described or ()))
    except ValueError as error:
        raise ValueError(f"in languages, {error}") from None


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("larger than 1 MiB. Move long domain lists to allow_file or block_file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"not valid TOML: {error}. `rp2 recipes c4` shows the form.") from None


def _known(value: object, keys: Collection[str], place: str) -> dict[str, Any]:
    """The table, which may have no other keys than these."""
    table = _table_of(value, place)
    for key in table:
        if key not in keys:
            raise ValueError(f"in {place}, the key {values.unknown(key, keys)}")
    return table


def _table_of(value: object, place: str) -> dict[str, Any]:
    """The table with its keys in lower case."""
    if not isinstance(value, dict):
        raise ValueError(f"{place} must be a table. `rp2 recipes gopher-basic` shows the form.")
    table = {key.strip().lower(): item for key, item in value.items()}
    if len(table) < len(value):
        raise ValueError(f"{place} has keys that differ only in letter case. Keep one of each.")
    return table


def _merge_rule_tables(base: Tables, written: object, section: str) -> Tables:
    """Lay a file's tables over inherited ones. A rule keeps its place when it is changed."""
    merged, seen = dict(base), set()
    for key, value in _table_of(written, f"[{section}]").items():
        name = short_name(SPELLINGS.get(key, key))
        if name in seen or name in REASONS:
            raise ValueError(f"the name of [{section}.{key}] is taken. Give it another.")
        seen.add(name)
        table = _table_of(value, f"[{section}.{key}]")
        try:
            general = _settings({k: v for k, v in table.items() if not isinstance(v, dict)})
            overrides = {
                values.language(k): _settings(_table_of(v, k))
                for k, v in table.items()
                if isinstance(v, dict)
            }
        except ValueError as error:
            raise ValueError(f"in [{section}.{key}], {error}") from None
        if key in ALL_SIGNALS and name not in base:  # a full name is never taken for a column's
            general.setdefault("signal", key)
        merged[name] = {
            language: base.get(name, {}).get(language, {}) | general | overrides.get(language, {})
            for language in LANGUAGES
        }
    return merged


def _bound(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
        raise ValueError(f"{value!r} is not a number. Write one without quotes, such as 0.5.")
    return float(value)


_SETTINGS: dict[str, Callable[[object], object]] = {
    "signal": str,
    "min": _bound,
    "max": _bound,
    "aggregate": values.choice("sum", "mean", "min", "max"),
    "per": str,
    "null": values.choice("drop", "keep", "require"),
    "enabled": values.flag,
}


def _settings(table: dict[str, Any]) -> dict[str, Any]:
    for key in table:
        if key not in _SETTINGS:
            raise values.unknown(key, _SETTINGS)
    return {key: _SETTINGS[key](value) for key, value in table.items()}


def _rules_by_language(
    tables: Tables, section: str, columns: Collection[str]
) -> dict[str, tuple[Rule, ...]]:
    rules: dict[str, tuple[Rule, ...]] = dict.fromkeys(LANGUAGES, ())
    for name, by_language in tables.items():
        try:
            found = {
                key: _rule(name, settings, section, columns)
                for key, settings in by_language.items()
            }
            if not any(found.values()) and all("enabled" not in s for s in by_language.values()):
                raise ValueError('nothing is asked. Give min, max or null = "require".')
        except ValueError as error:
            raise ValueError(f"in [{section}.{name}], {error}") from None
        for language, rule in found.items():
            rules[language] += (rule,) if rule else ()
    return rules


def _rule(
    name: str, written: dict[str, Any], section: str, columns: Collection[str]
) -> Rule | None:
    """The rule for one language, or None if it asks nothing there."""
    settings = {key: value for key, value in written.items() if key != "enabled"}
    if not settings and written.get("enabled", True):
        return None
    settings["signal"] = signal_named(settings.get("signal", name), columns)
    if "per" in settings:
        settings["per"] = signal_named(settings["per"], columns)
    rule = Rule(name, **settings)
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
