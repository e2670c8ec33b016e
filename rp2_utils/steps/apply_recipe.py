"""`filter`: drop the documents and remove the lines that a recipe's rules refuse."""

import logging
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS
from rp2_utils.errors import UsageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Floats, Mask
from rp2_utils.read.documents import disagreement
from rp2_utils.read.origin import Origin
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally, field_signal
from rp2_utils.read.scores import JsonScores, LineScores, NumberScores, Scores
from rp2_utils.read.selection import compute_cure
from rp2_utils.read.step import Step
from rp2_utils.steps.recipe import (
    BLOCKED,
    NO_LINES_LEFT,
    NO_SIGNALS,
    NOT_ALLOWED,
    Recipe,
    Rule,
)
from rp2_utils.storage.damage import Damage
from rp2_utils.stored.settings import Settings

_NARROW_FLOATS = {pa.float32(): np.float32, pa.float16(): np.float16}


def recipe_steps(reader: Reader, recipes: Sequence[Recipe]) -> Iterator["ApplyRecipe"]:
    spans_are_wrong = reader.origin.has_edited_text and reader.options.compute != "all"
    for recipe in recipes:
        if spans_are_wrong and any(recipe.line_rules[name] for name in reader.languages):
            signals = [name for language in reader.languages for name in recipe.signals(language)]
            has_text = reader.origin.offers(TEXT)
            other = compute_cure("all", signals, reader.options) if has_text else ""
            raise UsageError(
                f"the text of the export {reader.source.label} was edited, so its line signals no "
                f"longer fit, and recipe {recipe.name} has line rules. Apply those to the "
                f"export's own source{other and ', or '}{other}."
            )
        scores = reader.options.score_names
        yield ApplyRecipe(_for_source(recipe, reader.origin), reader.all_have_signals, scores)


def _for_source(recipe: Recipe, origin: Origin) -> Recipe:
    allow = recipe.allow.for_source(origin, blocks=False) if recipe.allow else None
    block = recipe.block.for_source(origin, blocks=True) if recipe.block else None
    if block and block.hidden and origin.may_have_masked_ips and block.hidden.has_hosts:
        logging.getLogger("rp2_utils").warning(
            "Recipe %s blocks hosts that are IP addresses, which a mask may have hidden in %s. "
            "Each row with the host <IP> that the list may name is dropped, as %s. To drop only "
            "those that it does name, apply the recipe to the export's own source.",
            *(recipe.name, origin.source.label, BLOCKED),
        )
    return replace(recipe, allow=allow, block=block)


@dataclass(frozen=True)
class ApplyRecipe(Step):
    """A dropped row is counted under the first rule that it fails."""

    recipe: Recipe
    # True if signals are computed for the shards that the host has none for.
    all_have_signals: bool
    # The columns of the job's classifiers. Rules on those wait until the rows have been scored.
    scores: Sequence[str] = ()

    @property
    def label(self) -> str:
        return "filter"

    @property
    def changes_text(self) -> bool:
        return any(self.recipe.line_rules.values())

    @property
    def reasons(self) -> Sequence[str]:
        recipe = self.recipe
        applies = {
            NO_SIGNALS: any(map(recipe.signals, recipe.rules)),
            NOT_ALLOWED: recipe.allow is not None,
            BLOCKED: bool(recipe.block),
            **{rule.name: True for rules in recipe.rules.values() for rule in rules},
            NO_LINES_LEFT: self.changes_text,
        }
        return [reason for reason, does in applies.items() if does]

    def _uses_fields(self, shard: Shard) -> bool:
        """Whether the shard has no signals, so that the rules judge the documents' own fields.

        A recipe that needs any other signal has been refused for such a shard.
        """
        return not (shard.has(SIGNALS) or self.all_have_signals)

    def needs(self, shard: Shard) -> Collection[str]:
        needed = list(self.recipe.signals(shard.language))
        if self._uses_fields(shard):
            needed = [FIELD_SIGNALS[name] for name in needed]
        needed += [name for rule in self.recipe.rules[shard.language] for name in rule.columns]
        needed += [listed.column for listed in self.recipe.lists.values()]
        if self.recipe.line_rules[shard.language]:
            needed.append(TEXT)
        return needed

    def judges(self, language: str) -> Sequence[str]:
        return self.recipe.signals(language)

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(filter=self.recipe.describe(languages))

    def with_its_signals(self, rows: Rows) -> Rows:
        """The rows, with the scores that the rules are to judge."""
        if not self._uses_fields(rows.shard):
            return rows
        columns = {
            name: field_signal(rows, name) for name in self.recipe.signals(rows.shard.language)
        }
        scores = NumberScores.of_every_row(columns, len(rows), "")
        return replace(rows, scores=scores)

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        kept = self._without_documents(self.with_its_signals(rows), tally)
        if self._uses_fields(rows.shard):  # the scores made from fields must not become columns
            return rows.where(np.isin(rows.numbers, kept.numbers))
        if line_rules := self.recipe.line_rules[rows.shard.language]:
            has_lines = kept_lines(line_rules, kept.scores).aggregate("sum") > 0
            kept = self.remove_lines(tally.keep(NO_LINES_LEFT, kept, has_lines), line_rules, tally)
        return kept

    def _without_documents(self, rows: Rows, tally: Tally) -> Rows:
        recipe, language = self.recipe, rows.shard.language
        if recipe.signals(language):
            rows = tally.keep(NO_SIGNALS, rows, rows.scores.present)
        if recipe.allow:
            rows = tally.keep(NOT_ALLOWED, rows, recipe.allow.covers(rows))
        if recipe.block:
            rows = tally.keep(BLOCKED, rows, ~recipe.block.covers(rows))
        return self._passing(rows, tally, on_scores=False)

    def apply_rules_on_scores(self, rows: Rows, tally: Tally) -> Rows:
        kept = self._passing(self.with_its_signals(rows), tally, on_scores=True)
        return rows.where(np.isin(rows.numbers, kept.numbers))

    def is_on_scores(self, rule: Rule) -> bool:
        return any(name in self.scores for name in rule.columns)

    def _passing(self, rows: Rows, tally: Tally, on_scores: bool) -> Rows:
        for rule in self.recipe.rules[rows.shard.language]:
            if self.is_on_scores(rule) == on_scores:
                rows = tally.keep(rule.name, rows, passes(rule, value_of(rule, rows)))
        return rows

    def remove_lines(self, rows: Rows, rules: Sequence[Rule], tally: Tally) -> Rows:
        return rows.with_text(arrays.strings(without_lines(rows, rules)))


def value_of(rule: Rule, rows: Rows) -> Floats:
    """For each row, the number that the rule bounds. NaN stands for null."""
    if rule.aggregate:
        values = rows.scores.of_lines(rule.signal).aggregate(rule.aggregate)
    else:
        values = numbers_in(rows, rule.signal)
    if rule.per:
        divisors = numbers_in(rows, rule.per)
        values = values / np.where(divisors == 0, np.nan, divisors)
    return values


def numbers_in(rows: Rows, name: str) -> Floats:
    """The values of a document-level signal, or of a numeric column."""
    if name in ALL_SIGNALS:
        return rows.scores.of_documents(name)
    values = np.array(rows.values(name), np.float64)
    if (kind := rows.column(name).type) in _NARROW_FLOATS:
        # By way of its shortest spelling, so that a stored 0.7 meets a bound of 0.7.
        return values.astype(_NARROW_FLOATS[kind]).astype(str).astype(np.float64)
    return values


def passes(rule: Rule, values: Floats) -> Mask:
    null = np.isnan(values)
    if rule.null == "require":
        return null
    low = -np.inf if rule.min is None else rule.min
    high = np.inf if rule.max is None else rule.max
    return (values >= low) & (values <= high) | (null & (rule.null == "keep"))


def kept_lines(rules: Sequence[Rule], scores: Scores) -> LineScores:
    """1 for each line that passes every line rule, and 0 for the others."""
    signals = [scores.of_lines(rule.signal) for rule in rules]
    # An empty text has no lines, though one signal gives it a null span.
    counts = np.min([np.diff(signal.offsets) for signal in signals], axis=0)
    offsets = np.concatenate([[0], np.cumsum(counts)])
    keep = np.ones(offsets[-1], bool)
    for rule, signal in zip(rules, signals, strict=True):
        lengths = np.diff(signal.offsets)
        if ((lengths != counts) & (counts > 0)).any():
            raise Damage(
                "its line signals differ in their number of lines", scores.path, final=True
            )
        keep &= passes(rule, signal.scores[np.repeat(counts > 0, lengths)])
    return LineScores(keep.astype(float), offsets, counts > 0)


def without_lines(rows: Rows, rules: Sequence[Rule]) -> list[str]:
    """Each row's text, without the lines that fail a line rule."""
    kept, edited = kept_lines(rules, rows.scores), []
    texts, counts = rows.values(TEXT), np.diff(kept.offsets).tolist()
    if isinstance(rows.scores, JsonScores):
        all_spans = rows.scores.line_spans(rules[0].signal)
    else:  # scores that are stored as plain numbers have no spans
        all_spans = list(map(_line_spans, texts))
    for n, (text, spans) in enumerate(zip(texts, all_spans, strict=True)):
        if len(spans) != counts[n] or spans[-1][1] != len(text):
            cause = f"the lines of row {rows.numbers[n]} do not cover its text"
            raise disagreement(rows.shard, SIGNALS, cause, final=True)
        chosen = compress(spans, kept.scores[kept.offsets[n] : kept.offsets[n + 1]].tolist())
        lines = "".join(text[start:end] for start, end in chosen)
        edited.append(lines if text.endswith("\n") else lines.removesuffix("\n"))
    return edited


def _line_spans(text: str) -> list[tuple[int, int]]:
    return [line.span() for line in re.finditer(r"[^\n]*\n|[^\n]+", text)]
