"""A recipe's rules and domain lists, and the names under which dropped rows are counted."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.signals import ALL_SIGNALS, exists_in
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.options import values
from rp2_utils.options.parsed import Options
from rp2_utils.steps.list_files import entries_on, numbered_lines

# The reasons for a drop that are not the name of a rule.
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
NO_SIGNALS, NO_LINES_LEFT = "no_signals", "no_lines_left"
NOT_ALLOWED, BLOCKED = "domain_not_allowed", "domain_blocked"
REASONS = (DUPLICATE, NEAR_DUPLICATE, NO_SIGNALS, NO_LINES_LEFT, NOT_ALLOWED, BLOCKED)
# A user's step may not be named like one of STEP_REASONS. A recipe's rule may, since format
# version 1 allows it.
HELD_OUT, NOT_HELD_OUT, OVER_BUDGET = "held_out", "not_held_out", "over_budget"
CONTAMINATED, MASK = "contaminated", "mask"
STEP_REASONS = (HELD_OUT, NOT_HELD_OUT, OVER_BUDGET, CONTAMINATED, MASK)
# A step may have one of these names, except in a job that has the option which drops rows so.
EXCLUDED, TOO_FEW_TOKENS, TOO_MANY_TOKENS = "excluded", "too_few_tokens", "too_many_tokens"

_ENTRY = re.compile(r"(?:https?://)?(?:\*?\.)?([\w-]+(?:\.[\w-]+)*)\.?/?")


@dataclass(frozen=True)
class Rule:
    """Inclusive bounds on a signal, or on an aggregate of a line signal, divided by `per`.

    In place of a signal, it may name a numeric column of an export.
    """

    name: str
    signal: str
    min: float | None = None
    max: float | None = None
    aggregate: str | None = None
    per: str | None = None
    null: str = "drop"

    @property
    def signals(self) -> tuple[str, ...]:
        return tuple(name for name in (self.signal, self.per) if name and name in ALL_SIGNALS)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(name for name in (self.signal, self.per) if name and name not in ALL_SIGNALS)

    @property
    def bounds(self) -> dict[str, float]:
        ends = {"min": self.min, "max": self.max}
        return {end: bound for end, bound in ends.items() if bound is not None}


@dataclass(frozen=True)
class Recipe:
    """`rules` and `line_rules` are by language, with every override already applied."""

    name: str
    description: str
    rules: Mapping[str, tuple[Rule, ...]]
    line_rules: Mapping[str, tuple[Rule, ...]]
    allow: frozenset[str] | None
    block: frozenset[str]
    # Those that its bounds were made for. In another language they would let every row pass.
    languages: tuple[str, ...] = LANGUAGES

    @property
    def uses_domains(self) -> bool:
        return self.allow is not None or bool(self.block)

    def signals(self, language: str) -> tuple[str, ...]:
        rules = self.rules[language] + self.line_rules[language]
        return tuple(dict.fromkeys(signal for rule in rules for signal in rule.signals))

    def check_applies(self, languages: Iterable[str], options: Options) -> None:
        """Refuse a language that the recipe is not for, or that a rule would drop altogether."""
        languages = list(languages)
        if not options.is_for_finished_build:
            self._check_is_for(languages)
        for language in languages:
            for rule in self.rules[language]:
                absent = [signal for signal in rule.signals if not exists_in(signal, language)]
                if absent and rule.null == "drop":
                    where = ",".join(name for name in LANGUAGES if exists_in(absent[0], name))
                    cure = f'Pass languages="{where}" (--languages {where}), or write'
                    if options.mix or options.weights:
                        shares = "mix (--mix)" if options.mix else "weights"
                        cure = f"Leave it out of the {shares}, or write"
                    elif "languages" not in options.accepted:
                        cure = "Write"
                    raise UsageError(
                        f"recipe {self.name} needs {absent[0]}, which is null for every document "
                        f"in {language!r}. {cure} a recipe that extends this one, with "
                        f"`rules.{rule.name}.{language}.enabled = false`."
                    )

    def _check_is_for(self, languages: list[str]) -> None:
        if others := [name for name in languages if name not in self.languages]:
            own, wanted = ",".join(self.languages), ",".join([*self.languages, *others])
            raise UsageError(
                f"recipe {self.name} is for {own} alone: {', '.join(others)} would be filtered "
                f"by bounds that were not measured or meant for it, or by none. Select only {own}. "
                f"If `rp2 stats` wrote the recipe, run that again with --languages {wanted}. To "
                f'use it as it is, set `languages = "{wanted}"` at its top.'
            )

    def describe(self, languages: Iterable[str]) -> dict[str, Any]:
        """All that decides the rows of these languages, as JSON. Domain lists are digests."""
        return {
            "rules": {name: list(map(asdict, self.rules[name])) for name in languages},
            "lines": {name: list(map(asdict, self.line_rules[name])) for name in languages},
            **self._domain_digests,
        }

    @cached_property
    def _domain_digests(self) -> dict[str, str | None]:
        return {
            "allow": None if self.allow is None else digest_of(sorted(self.allow)),
            "block": digest_of(sorted(self.block)) if self.block else None,
        }


def covers(domains: frozenset[str], host: str | None) -> bool:
    """Whether the host is one of the domains, or a subdomain of one."""
    name = (host or "").lower().partition(":")[0].rstrip(".")
    while name and name not in domains:
        name = name.partition(".")[2]
    return bool(name)


def domain_list(table: dict[str, Any], kind: str, folder: Path) -> frozenset[str] | None:
    """The domains under `kind` and in the file under `kind`_file, or None if neither is given."""
    if kind not in table and f"{kind}_file" not in table:
        return None
    inline = table.get(kind, [])
    found = {
        _domain(str(entry), kind) for entry in (inline if isinstance(inline, list) else [inline])
    }
    if f"{kind}_file" in table:
        path = folder / Path(values.text(table[f"{kind}_file"])).expanduser()
        if not (listed := set(_domains_in(path))):
            raise ValueError(f"{path} names no domain. Fill it, or remove {kind}_file.")
        found |= listed
    if kind == "allow" and not found:
        raise ValueError("the allow list is empty, which would drop everything. Fill or remove it.")
    return frozenset(found)


def _domains_in(path: Path) -> Iterator[str]:
    is_first = True
    for number, line in numbered_lines(path):
        for entry in entries_on(line := line.partition("#")[0].strip()):
            if entry != line and "." not in entry:  # a machine's name in a hosts file
                continue
            yield _domain(entry, f"{path}, line {number}")
            # A title such as Website or Name is also a top-level domain.
            if is_first and "." not in entry:
                _warn_of_title(path, entry)
            is_first = False


def _warn_of_title(path: Path, entry: str) -> None:
    logging.getLogger("rp2_utils").warning(
        "%s starts with %r, which covers every domain that ends in .%s. If it is a title, put # "
        "before it. If it is meant, put a dot before it.",
        *(path, entry, entry.lower()),
    )


def _domain(entry: str, place: str) -> str:
    if not (match := _ENTRY.fullmatch(entry.strip().lower())):
        raise ValueError(f"{place}: {entry[:80]!r} is not a domain. Write one like example.org.")
    return match[1]
