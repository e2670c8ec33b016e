"""`filter`: drop the documents and remove the lines that a recipe's rules refuse."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.filters.domains import covers
from rp2_utils.filters.recipe import BLOCKED, NO_LINES_LEFT, NO_SIGNALS, NOT_ALLOWED, Recipe, Rule
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Mask
from rp2_utils.read.ids import disagreement
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.selecting.scope import Scope
from rp2_utils.steps.rules import kept_lines, passes, value_of
from rp2_utils.steps.step import Step


@dataclass(frozen=True)
class ApplyRecipe(Step):
    """A dropped row is counted under the first rule that it fails."""

    recipe: Recipe
    # False for a job that never looks at the text, so that no line need be removed from it.
    edits_text: bool = True

    @property
    def changes_text(self) -> bool:
        return any(self.recipe.line_rules.values())

    def needs(self, shard: Shard) -> Collection[str]:
        needed = list(self.recipe.signals(shard.language))
        if self.recipe.uses_domains:
            needed.append("source_domain")
        if self.recipe.line_rules[shard.language] and self.edits_text:
            needed.append(TEXT)
        return needed

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {"filter": self.recipe.describe(languages)}

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        recipe, language = self.recipe, rows.shard.language
        if recipe.signals(language):
            rows = tally.keep(NO_SIGNALS, rows, rows.scores.present)
        if recipe.allow is not None:
            rows = tally.keep(NOT_ALLOWED, rows, _covered(recipe.allow, rows))
        if recipe.block:
            rows = tally.keep(BLOCKED, rows, ~_covered(recipe.block, rows))
        for rule in recipe.rules[language]:
            rows = tally.keep(rule.name, rows, passes(rule, value_of(rule, rows.scores)))
        if line_rules := recipe.line_rules[language]:
            has_lines = kept_lines(line_rules, rows.scores).aggregate("sum") > 0
            rows = tally.keep(NO_LINES_LEFT, rows, has_lines)
            if self.edits_text:
                rows = _without_lines(rows, line_rules)
        return rows


def _covered(domains: frozenset[str], rows: Rows) -> Mask:
    return np.array([covers(domains, host) for host in rows.values("source_domain")], bool)


def _line_spans(text: str) -> list[tuple[int, int]]:
    return [line.span() for line in re.finditer(r"[^\n]*\n|[^\n]+", text)]


def _without_lines(rows: Rows, rules: Sequence[Rule]) -> Rows:
    kept, edited = kept_lines(rules, rows.scores), []
    texts, counts = rows.values(TEXT), np.diff(kept.offsets).tolist()
    all_spans = rows.scores.line_spans(rules[0].signal) or list(map(_line_spans, texts))
    for n, (text, spans) in enumerate(zip(texts, all_spans, strict=True)):
        if len(spans) != counts[n] or spans[-1][1] != len(text):
            cause = f"the lines of row {rows.numbers[n]} do not cover its text"
            raise disagreement(rows.shard, SIGNALS, cause, final=True)
        chosen = compress(spans, kept.scores[kept.offsets[n] : kept.offsets[n + 1]].tolist())
        lines = "".join(text[start:end] for start, end in chosen)
        edited.append(lines if text.endswith("\n") else lines.removesuffix("\n"))
    return rows.with_column(TEXT, arrays.strings(edited))


def steps_for(scope: Scope) -> Iterator[Step]:
    if scope.recipe:
        yield ApplyRecipe(scope.recipe)
