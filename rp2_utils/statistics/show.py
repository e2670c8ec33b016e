"""`rp2 show`: one document, with its fields and signals, and each rule that it fails."""

import math
from collections.abc import Iterator
from dataclasses import replace

from rp2_utils.corpus.columns import DOCUMENT_FIELDS, TEXT, TEXT_ALIAS
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import step_of
from rp2_utils.reports import FailedRule, ShowReport
from rp2_utils.steps.apply_recipe import ApplyRecipe, kept_lines, passes, value_of
from rp2_utils.steps.pipeline import open_reader
from rp2_utils.steps.recipe import BLOCKED, NO_LINES_LEFT, NO_SIGNALS, NOT_ALLOWED, Rule
from rp2_utils.steps.score import Score


def show(doc_id: object, options: Options) -> ShowReport:
    path, _, number = str(doc_id).strip().strip("\"'").lower().rpartition("/")
    if not (shard := Shard.named(path)) or not (number.isdecimal() and len(number) < 10):
        raise UsageError(f"{doc_id!r} is no doc_id. Write one like 2023-06/0000/en_head.json.gz/7.")
    options = replace(options, snapshots=(shard.snapshot,), languages=(shard.language,))
    reader = open_reader(replace(options, partition=shard.bucket, shards=(shard.number,)))
    recipe = step_of(reader.steps, ApplyRecipe)
    offered = filter(reader.origin.offers, [*DOCUMENT_FIELDS, "is_duplicate", *ALL_SIGNALS])
    repeated = {"meta", "quality_signals", TEXT_ALIAS} - reader.origin.column_types.keys()
    own = (one for one in reader.origin.stored_columns if one not in repeated)
    columns = list(dict.fromkeys(["doc_id", *offered, *own, *options.score_names]))
    reader = reader.with_steps([], [*columns, *(recipe.needs(shard) if recipe else ())])
    reader.origin.refuse_lacking(reader.wanted())
    # The document is shown even if the recipe would drop it.
    others = (step for step in reader.steps if step is not recipe)
    steps = (step.with_recipe(None) if isinstance(step, Score) else step for step in others)
    reader = replace(reader, steps=tuple(steps))

    def find(blocks: Iterator[Rows], _: Tally) -> list[Rows]:
        found = (rows.where(rows.numbers == int(number)) for rows in blocks)
        return list(filter(None, found))

    outcome = reader.read_rows(shard, find)
    if not outcome.value:
        listed = " Its documents file is listed as missing." if not outcome.inputs else ""
        raise UsageError(
            f"{shard.tag} has no document with row number {number} among its "
            f"{outcome.tally.rows_read:,} in {reader.source.label}.{listed} Check the id."
        )
    [row] = outcome.value
    if score := step_of(reader.steps, Score):
        row = score.with_recipe(recipe).as_after_line_rules(row)
    values = {name: row.values(name)[0] for name in columns}
    return ShowReport(
        doc_id=values.pop("doc_id"),
        text=values.pop(TEXT, None),
        signals={name: values.pop(name) for name in ALL_SIGNALS if name in values},
        fields=values,
        recipe=recipe.recipe.name if recipe else None,
        fails=list(_failed_rules(recipe, recipe.with_its_signals(row))) if recipe else [],
    )


def _failed_rules(step: ApplyRecipe, row: Rows) -> Iterator[FailedRule]:
    recipe, language = step.recipe, row.shard.language
    if (allow := recipe.allow) and not allow.covers(row)[0]:
        yield FailedRule(NOT_ALLOWED, row.values(allow.column)[0], "an address on the allow list")
    if (block := recipe.block) and block.covers(row)[0]:
        asks = "an address that is not on the block list"
        yield FailedRule(BLOCKED, row.values(block.column)[0], asks)
    if recipe.signals(language) and not row.scores.present[0]:
        yield FailedRule(NO_SIGNALS, None, "signals")
        return
    for rule in recipe.rules[language]:
        if not passes(rule, values := value_of(rule, row))[0]:
            yield FailedRule(
                rule.name, None if math.isnan(values[0]) else float(values[0]), _asks(rule)
            )
    line_rules = recipe.line_rules[language]
    for rule in line_rules:
        if lines := [
            n + 1 for n, kept in enumerate(kept_lines([rule], row.scores).scores) if not kept
        ]:
            yield FailedRule(f"lines.{rule.name}", None, _asks(rule), lines)
    if line_rules and not kept_lines(line_rules, row.scores).scores.any():
        yield FailedRule(NO_LINES_LEFT, None, "a line that passes every line rule")


def _asks(rule: Rule) -> str:
    """What a rule requires, in words, such as "min 50, max 100000"."""
    bounds = ", ".join(f"{end} {bound:g}" for end, bound in rule.bounds.items())
    return bounds or ("null" if rule.null == "require" else "a value")
