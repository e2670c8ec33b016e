"""A recipe: the rules that decide which documents and lines are kept."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.signals import exists_in
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import UsageError

# The reasons for a drop that are not the name of a rule.
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
NO_SIGNALS, NO_LINES_LEFT = "no_signals", "no_lines_left"
NOT_ALLOWED, BLOCKED = "domain_not_allowed", "domain_blocked"
REASONS = (DUPLICATE, NEAR_DUPLICATE, NO_SIGNALS, NO_LINES_LEFT, NOT_ALLOWED, BLOCKED)
# These came later, so a recipe's rule may have one of their names. A user's step may not.
HELD_OUT, NOT_HELD_OUT, OVER_BUDGET = "held_out", "not_held_out", "over_budget"
CONTAMINATED, MASK = "contaminated", "mask"
STEP_REASONS = (HELD_OUT, NOT_HELD_OUT, OVER_BUDGET, CONTAMINATED, MASK)


@dataclass(frozen=True)
class Rule:
    """Inclusive bounds on a signal, or on an aggregate of a line signal, divided by `per`."""

    name: str
    signal: str
    min: float | None = None
    max: float | None = None
    aggregate: str | None = None
    per: str | None = None
    null: str = "drop"

    @property
    def signals(self) -> tuple[str, ...]:
        return (self.signal, self.per) if self.per else (self.signal,)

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

    @property
    def uses_domains(self) -> bool:
        return self.allow is not None or bool(self.block)

    def signals(self, language: str) -> tuple[str, ...]:
        rules = self.rules[language] + self.line_rules[language]
        return tuple(dict.fromkeys(signal for rule in rules for signal in rule.signals))

    def check_applies(self, languages: Iterable[str]) -> None:
        """Refuse a rule that would drop a whole language because its signal is null there."""
        for language in languages:
            for rule in self.rules[language]:
                absent = [signal for signal in rule.signals if not exists_in(signal, language)]
                if absent and rule.null == "drop":
                    where = ",".join(name for name in LANGUAGES if exists_in(absent[0], name))
                    raise UsageError(
                        f"recipe {self.name} needs {absent[0]}, which is null for every document "
                        f'in {language!r}. Pass languages="{where}" (--languages {where}), or '
                        f"put enabled = false under [rules.{rule.name}.{language}]."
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
