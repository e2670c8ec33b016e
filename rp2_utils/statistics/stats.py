"""`rp2 stats`: compare what recipes keep, reading no more than that needs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.errors import UsageError, storage_errors
from rp2_utils.options.parsed import Options
from rp2_utils.read.export_source import ExportColumns, ExportSource
from rp2_utils.read.mirror import MirrorOrigin
from rp2_utils.read.rows import Outcome
from rp2_utils.read.selection import refuse_whole_corpus
from rp2_utils.read.signals import WHOLE
from rp2_utils.reports import StatsReport
from rp2_utils.run.loop import job_loop
from rp2_utils.run.records import Totals
from rp2_utils.run.request import Request
from rp2_utils.statistics.measure import DOMAIN, Comparison, ItemisedRecipe, Measures, measure
from rp2_utils.statistics.page import COLUMNS, Samples, find_samples
from rp2_utils.statistics.summary import recipe_text, summarise
from rp2_utils.steps.pipeline import steps_around_recipe
from rp2_utils.steps.recipe import Recipe
from rp2_utils.steps.recipe_files import load_recipe
from rp2_utils.steps.scope import Scope
from rp2_utils.text.tokenizer import open_tokenizer


def stats(options: Options) -> StatsReport:
    _check(options)
    request = Request.of(Scope.of(options, "stats", SIGNALS), steps=())
    request.refuse_selection_dedupe("stats")
    comparison = comparison_for(request)
    reading = reading_for(request, comparison)
    reading.announce()
    if options.samples:
        reading_for(request, comparison, COLUMNS).refuse_lacking()
    measured = {language: Measures() for language in request.selection.count_by("language")}
    totals, reader = Totals(), reading.reader

    def record(shard: Shard, outcome: Outcome[Measures]) -> None:
        measured[shard.language].add(outcome.value or Measures())
        totals.add(shard, outcome)

    with job_loop(options) as loop, loop.progress("stats", len(request.selection)) as progress:
        task = partial(measure, reader, comparison)
        loop.run(task, request.selection, record, progress, prefetcher=reader)
    fields = summarise(measured, comparison, reader.columns, options.quantiles)
    report = StatsReport(**fields, **totals.finish())
    if options.write_recipe:
        _write(options.write_recipe, recipe_text(options, measured))
    if options.html:
        _write(options.html, _page(request, comparison, report, measured))
    return report


def _page(
    request: Request, comparison: Comparison, report: StatsReport, measured: dict[str, Measures]
) -> str:
    from rp2_utils.statistics.page import page_of

    options = request.options
    if options.write_recipe and not options.filter:  # show where the new bounds lie
        written = load_recipe(str(options.write_recipe))
        step = ItemisedRecipe(written, request.scope.computes_signals)
        comparison = replace(comparison, recipes={written.name: step})
    found: Samples = defaultdict(list)
    if options.samples:
        reader = reading_for(request, comparison, COLUMNS).reader
        found = find_samples(reader, comparison, request.selection, options.samples)
    recipes: dict[str, Recipe] = {
        name: one.recipe for name, one in comparison.recipes.items() if one
    }
    source = "demo, which is made up" if options.source == "demo" else request.reader.source.label
    return page_of(source, report, measured, recipes, found)


def _check(options: Options) -> None:
    refuse_whole_corpus(options)
    if bool(options.bounds) != bool(options.write_recipe):
        raise UsageError(
            "bounds and write_recipe go together, as in: "
            "--bounds word_count=0.05:0.95 --write-recipe mine.toml"
        )
    drops_rows = options.filter or options.bounds or options.steps or options.decontaminate
    if options.samples and not (options.html and drops_rows):
        raise UsageError("samples are shown beside rules. Add --html, and --filter or --bounds.")
    for path in filter(None, (options.html, options.write_recipe)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give the name of a file to write.")


def _write(path: Path, text: str) -> None:
    with storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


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
