"""`rp2 stats`: how the signals are distributed, and what each recipe would keep."""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.errors import UsageError, storage_errors
from rp2_utils.options.parsed import Options
from rp2_utils.read.rows import Outcome
from rp2_utils.read.selection import refuse_whole_corpus
from rp2_utils.reports import StatsReport
from rp2_utils.request.request import Request
from rp2_utils.run.loop import job_loop
from rp2_utils.run.totals import Totals
from rp2_utils.statistics import samples
from rp2_utils.statistics.measure import Comparison, measure
from rp2_utils.statistics.measures import Measures
from rp2_utils.statistics.setup import comparison_for, reading_for
from rp2_utils.statistics.sizes import ItemisedRecipe
from rp2_utils.statistics.summary import summarise
from rp2_utils.statistics.written_recipe import recipe_text
from rp2_utils.steps.recipe import Recipe
from rp2_utils.steps.recipe_files import load_recipe
from rp2_utils.steps.scope import Scope


def stats(options: Options) -> StatsReport:
    _check(options)
    request = Request.of(Scope.of(options, "stats", SIGNALS), steps=())
    request.refuse_selection_dedupe("stats")
    comparison = comparison_for(request)
    reading = reading_for(request, comparison)
    reading.announce()
    if options.samples:
        reading_for(request, comparison, samples.COLUMNS).refuse_lacking()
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
    found: samples.Samples = defaultdict(list)
    if options.samples:
        reader = reading_for(request, comparison, samples.COLUMNS).reader
        found = samples.find_samples(reader, comparison, request.selection, options.samples)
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
