"""Recipes as users write them: TOML files that may extend each other."""

import os
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

from rp2_utils.errors import UsageError
from rp2_utils.filters.domains import domain_list
from rp2_utils.filters.recipe import Recipe
from rp2_utils.filters.rule_tables import merge_rule_tables, rules_by_language, table_of
from rp2_utils.options import values

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20
MAX_DEPTH = 16
SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}

_KEYS = ("format_version", "description", "extends", "rules", "lines", "domains")
_DOMAIN_KEYS = ("allow", "block", "allow_file", "block_file")


def find_recipe(name: str, folder: Path = Path()) -> Path:
    """A shipped recipe by its name, or else a file relative to `folder`."""
    if shipped := SHIPPED.get(name.strip().lower().replace("_", "-")):
        return shipped
    path = folder / os.path.expanduser(name)
    if not os.path.isfile(path):
        raise UsageError(f"recipe {values.unknown(name, SHIPPED)} Nor is {path.absolute()} a file.")
    return path


def load_recipe(name: str) -> Recipe:
    path = find_recipe(name)
    merged = _merged(path, ())
    try:
        recipe = Recipe(
            path.stem,
            merged["description"],
            rules_by_language(merged["rules"], "rules"),
            rules_by_language(merged["lines"], "lines"),
            merged["allow"],
            merged["block"],
        )
        if not any(merged[part] for part in ("rules", "lines", "allow", "block")):
            raise ValueError("it has no rule. Add one such as [rules.word_count] with min = 50.")
    except ValueError as error:
        raise UsageError(f"recipe {path}: {error}") from None
    return recipe


def _merged(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    """The file's content laid over that of the recipe that it extends."""
    try:
        if path.resolve() in children or len(children) >= MAX_DEPTH:
            raise ValueError(f"`extends` loops, or is over {MAX_DEPTH} deep. Cut the chain.")
        own = _known(_read(path), _KEYS, "the top level")
        if own.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"this release reads format_version {FORMAT_VERSION}. Upgrade it.")
        base: dict[str, Any] = {"rules": {}, "lines": {}, "allow": None, "block": frozenset()}
        if "extends" in own:
            parent = find_recipe(values.text(own["extends"]), path.parent)
            base = _merged(parent, (*children, path.resolve()))
        domains = _known(own.get("domains", {}), _DOMAIN_KEYS, "[domains]")
        allow, block = (domain_list(domains, kind, path.parent) for kind in ("allow", "block"))
        return {
            "description": str(own.get("description", "")),
            "rules": merge_rule_tables(base["rules"], own.get("rules", {}), "rules"),
            "lines": merge_rule_tables(base["lines"], own.get("lines", {}), "lines"),
            "allow": base["allow"] if allow is None else allow,
            "block": base["block"] | (block or frozenset()),
        }
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"recipe {path}: {error}. Check the path.") from None
    except UnicodeDecodeError:
        raise UsageError(f"recipe {path} is not UTF-8. Save it so.") from None
    except ValueError as error:
        raise UsageError(f"recipe {path}: {error}") from None


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError("larger than 1 MiB. Move long domain lists to allow_file or block_file.")
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ValueError(f"not valid TOML: {error}. `rp2 recipes c4` shows the form.") from None


def _known(value: object, keys: Collection[str], place: str) -> dict[str, Any]:
    table = table_of(value, place)
    for key in table:
        if key not in keys:
            raise ValueError(f"in {place}, the key {values.unknown(key, keys)}")
    return table
