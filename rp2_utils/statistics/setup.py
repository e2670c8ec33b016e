"""From the options of `stats` to its comparison, and a reader that fetches no more than it must."""

from collections.abc import Sequence
from dataclasses import replace

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import SIGNALS
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.errors import UsageError
from rp2_utils.read.export_source import ExportColumns, ExportSource
from rp2_utils.read.mirror import MirrorOrigin
from rp2_utils.read.signals import WHOLE
from rp2_utils.request.request import Request
from rp2_utils.statistics.measure import DOMAIN, Comparison
from rp2_utils.statistics.sizes import ItemisedRecipe
from rp2_utils.steps.pipeline import steps_around_recipe
from rp2_utils.text.tokenizer import open_tokenizer

NO_FILTER = "no filter"


def comparison_for(request: Request) -> Comparison:
    scope, options = request.scope, request.options
    names = [recipe.name for recipe in scope.recipes]
    recipes = {
        name if names.count(name) == 1 else typed: ItemisedRecipe(recipe, scope.computes_signals)
        for name, typed, recipe in zip(names, options.filters, scope.recipes, strict=True)
    }
    before, after = steps_around_recipe(scope)
    tokenizer = open_tokenizer(options.tokenizer).tokenizer if options.tokenizer else None
    return Comparison(before, recipes or {NO_FILTER: None}, after, tokenizer)


def reading_for(request: Request, comparison: Comparison, more: Sequence[str] = ()) -> Request:
    """The request with the comparison as its step. It reads the text only if something needs it."""
    scope, examples = request.scope, list(request.selection.examples())
    needs_text = (
        TEXT in more
        or comparison.tokenizer is not None
        or any(TEXT in comparison.needs(shard) for shard in examples)
        or not (scope.export or all(shard.has(SIGNALS) for shard in examples))
    )
    columns, origin = [*ALL_SIGNALS, DOMAIN], request.reader.origin
    if scope.export:
        columns = list(filter(ExportColumns(scope.export, scope.options.compute).offers, columns))
        has_tail = not all(shard.has(SIGNALS) for shard in examples)
        size_column = _size_column(scope.export, comparison, has_tail)
        columns.append(TEXT if needs_text else size_column)
    else:
        assert isinstance(origin, MirrorOrigin)
        origin = replace(origin, with_documents=needs_text)
    for signal, *_ in scope.options.bounds:
        if signal not in columns:
            raise UsageError(f"bounds: the export does not hold {signal}. Use its own source.")
    plain = replace(request, reader=replace(request.reader, origin=origin, steps=()))
    return plain.with_steps([comparison], [*columns, *more])


def _size_column(export: ExportSource, comparison: Comparison, has_tail: bool) -> str:
    """The cheapest of an export's columns that says how long each text is."""
    held = export.settings["columns"]
    has_line_rules = any(step.changes_text for step in comparison.recipes.values() if step)
    lacks_signals = has_tail or export.head["gaps"].get("rows_without_signals")
    if export.has_edited_text or (TEXT in held and lacks_signals):
        return TEXT
    if WHOLE in held and not has_tail:
        return WHOLE
    return "length" if "length" in held and not has_line_rules else TEXT
