"""A recipe's rules and lists, and the names under which dropped rows are counted."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.signals import ALL_SIGNALS, exists_in
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.stored.settings import FilterRules, StoredRule

if TYPE_CHECKING:  # it imports Arrow
    from rp2_utils.steps.recipe_lists import AddressList

# The reasons for a drop that are not the name of a rule.
DUPLICATE, NEAR_DUPLICATE = "duplicate", "near_duplicate"
NO_SIGNALS, NO_LINES_LEFT = "no_signals", "no_lines_left"
NOT_ALLOWED, BLOCKED = "domain_not_allowed", "domain_blocked"
REASONS = (DUPLICATE, NEAR_DUPLICATE, NO_SIGNALS, NO_LINES_LEFT, NOT_ALLOWED, BLOCKED)
# A user's step may not be named like one of STEP_REASONS. A recipe's rule may.
HELD_OUT, NOT_HELD_OUT, OVER_BUDGET = "held_out", "not_held_out", "over_budget"
CONTAMINATED, MASK = "contaminated", "mask"
STEP_REASONS = (HELD_OUT, NOT_HELD_OUT, OVER_BUDGET, CONTAMINATED, MASK)
# A step may have one of these names, except in a job that has the option which drops rows so.
EXCLUDED, TOO_FEW_TOKENS, TOO_MANY_TOKENS = "excluded", "too_few_tokens", "too_many_tokens"
NO_COPIES = "no_copies"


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
    allow: "AddressList | None"
    block: "AddressList | None"
    # Those that its bounds were made for. In another language they would let every row pass.
    languages: tuple[str, ...] = LANGUAGES
    # The user's files that it was read from: its own, those that it extends, and its lists.
    files: tuple[Path, ...] = ()

    @property
    def lists(self) -> dict[str, "AddressList"]:
        both = {"allow": self.allow, "block": self.block}
        return {kind: listed for kind, listed in both.items() if listed}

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

    def describe(self, languages: Collection[str]) -> FilterRules:
        """All that decides the rows of these languages."""

        def stored(rules: Mapping[str, tuple[Rule, ...]]) -> dict[str, list[StoredRule]]:
            return {name: [StoredRule(**asdict(one)) for one in rules[name]] for name in languages}

        allow, block = (one.digest if one else None for one in (self.allow, self.block))
        return FilterRules(stored(self.rules), stored(self.line_rules), allow, block)
