"""`rp2 stats`: compare what recipes keep, reading no more than that needs."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.estimates import counts_of, text_bytes
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.dest.records import Totals
from rp2_utils.errors import UsageError, storage_errors
from rp2_utils.options.parsed import Options, parse_value
from rp2_utils.options.values import signal_named
from rp2_utils.read.large_fetch import tell_of_reading
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome
from rp2_utils.read.selection import Demands, refuse_whole_corpus
from rp2_utils.read.step import Step, step_of
from rp2_utils.reports import StatsReport
from rp2_utils.run.loop import job_loop
from rp2_utils.statistics.measure import DOMAIN, Comparison, ItemisedRecipe, Measures, measure
from rp2_utils.statistics.page import COLUMNS, Samples, find_samples, page_of
from rp2_utils.statistics.summary import recipe_text, summarise
from rp2_utils.steps.apply_recipe import ApplyRecipe
from rp2_utils.steps.compute import ComputeSignals
from rp2_utils.steps.exclude import ListSize
from rp2_utils.steps.pipeline import PublishedDedupe, open_reader
from rp2_utils.steps.recipe_files import load_recipe
from rp2_utils.steps.score import Score
from rp2_utils.steps.slow_tokenizers import is_slow, tell_of_faster_version
from rp2_utils.steps.tokenizer_files import open_tokenizer
from rp2_utils.timing import pass_named, timed
from rp2_utils.work.look import after_look

NO_FILTER = "no filter"


@timed
def stats(options: Options) -> StatsReport:
    _check(options)
    reader = open_reader(options, Demands("stats", SIGNALS))
    reader.refuse_selection_dedupe("stats")
    options = replace(options, bounds=_with_full_names(options, reader.numeric_columns))
    reader = replace(reader, options=replace(reader.options, bounds=options.bounds))
    comparison = comparison_for(reader)
    reading = reading_for(reader, comparison)
    reading.announce()
    if is_slow(comparison.tokenizer):  # every row is counted, even one that is then dropped
        size = text_bytes(counts_of(reader.selection), False)
        tell_of_faster_version(size * reader.origin.fullness(reader.selection), options.workers)
    if options.samples:
        for_samples = reading_for(reader, comparison, COLUMNS)
        for_samples.origin.refuse_lacking(for_samples.wanted())
    measured = {language: Measures() for language in reader.selection.count_by("language")}
    totals = Totals()

    def record(shard: Shard, outcome: Outcome[Measures]) -> None:
        measured[shard.language].add(outcome.value or Measures())
        totals.add(shard, outcome)

    with job_loop(options.running) as loop:
        loop.check_workers_see(reader.source)
        if options.exclude:
            comparison = comparison_for(reader := after_look(reader, loop))
            reading = reading_for(reader, comparison)
        tell_of_reading(reading)
        with loop.progress("stats", len(reader.selection)) as progress:
            task = partial(measure, reading, comparison)
            loop.run(
                task,
                reader.selection,
                record,
                progress,
                prefetcher=reading,
                part=pass_named("measuring"),
            )
    names = [name for name in ALL_SIGNALS if name in reading.columns]
    names += reader.numeric_columns
    fields = summarise(measured, comparison, names, options.quantiles)
    report = StatsReport(**fields, **totals.finish(ListSize.of(reader.steps)))
    if options.write_recipe:
        _write(options.write_recipe, recipe_text(options, measured))
    if options.html:
        _write(options.html, _page(reader, comparison, report, measured))
    return report


def _check(options: Options) -> None:
    refuse_whole_corpus(options)
    if bool(options.bounds) != bool(options.write_recipe):
        raise UsageError(
            "bounds and write_recipe go together, as in: "
            "--bounds word_count=0.05:0.95 --write-recipe mine.toml"
        )
    drops_rows = any(
        (options.filter, options.bounds, options.exclude, options.steps, options.decontaminate)
    )
    if options.samples and not (options.html and drops_rows):
        raise UsageError("samples are shown beside rules. Add --html and --filter.")
    for path in filter(None, (options.html, options.write_recipe)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give the name of a file to write.")


def _with_full_names(
    options: Options, columns: Sequence[str]
) -> tuple[tuple[str, float | None, float | None], ...]:
    """The `bounds`, each under the name of a signal or of one of these columns."""
    named = partial(signal_named, columns=columns)
    ends = {parse_value("bounds", word, named): (low, high) for word, low, high in options.bounds}
    return tuple((name, *ends[name]) for name in ends)


def comparison_for(reader: Reader) -> Comparison:
    """The reader's steps, with its recipes side by side and not one after the other."""
    options, steps = reader.options, reader.steps
    applied = [step for step in steps if isinstance(step, ApplyRecipe)]
    names = [step.recipe.name for step in applied]
    recipes = {
        name if names.count(name) == 1 else typed: ItemisedRecipe(
            step.recipe, step.all_have_signals, step.scores
        )
        for name, typed, step in zip(names, options.filters, applied, strict=True)
    }
    before: tuple[Step, ...] = tuple(
        step for step in steps if isinstance(step, PublishedDedupe | ComputeSignals)
    )
    tokenizer = open_tokenizer(options.tokenizer).tokenizer if options.tokenizer else None
    score = step_of(steps, Score)
    bounded = [name for name, *_ in options.bounds if name in options.score_names]
    if bounded and any(step.changes_text for step in applied):
        raise UsageError(
            f"bounds: the filter's line rules change the scores in {bounded[0]}. Export with that "
            "filter and score first, and give that export as the source."
        )
    # The quantiles are of all rows, so here every row is scored before the recipes see it.
    before += (score.with_recipe(None),) if score else ()
    after = steps[len(before) + len(applied) :]
    return Comparison(before, recipes or {NO_FILTER: None}, after, tokenizer)


def reading_for(reader: Reader, comparison: Comparison, more: Sequence[str] = ()) -> Reader:
    """The reader with the comparison as its step. It reads the text only if something needs it."""
    masks_text = comparison.mask and reader.origin.offers(TEXT)
    more = [*more, TEXT] if masks_text else more
    needed = {*more, *([TEXT] if comparison.tokenizer else [])}
    needed.update(*map(comparison.needs, reader.selection.examples()))
    has_line_rules = any(step.changes_text for step in comparison.recipes.values() if step)
    origin, for_sizes = reader.origin.for_measuring(reader.selection, needed, has_line_rules)
    columns = [*filter(origin.offers, [*ALL_SIGNALS, DOMAIN]), *reader.numeric_columns, *for_sizes]
    for signal, *_ in reader.options.bounds:
        if signal not in columns:
            raise UsageError(f"bounds: the export does not hold {signal}. Use its own source.")
    return replace(reader, origin=origin, steps=()).with_steps([comparison], [*columns, *more])


def _page(
    reader: Reader, comparison: Comparison, report: StatsReport, measured: dict[str, Measures]
) -> str:
    """The HTML page. Finding its samples reads a few shards again, this time with their text."""
    options = reader.options
    if options.write_recipe and not options.filter:  # show where the new bounds lie
        written = load_recipe(str(options.write_recipe), reader.numeric_columns)
        step = ItemisedRecipe(written, reader.all_have_signals, options.score_names)
        comparison = replace(comparison, recipes={written.name: step})
    found: Samples = defaultdict(list)
    if options.samples:
        reading = reading_for(reader, comparison, COLUMNS)
        found = find_samples(reading, comparison, reader.selection, options.samples)
    recipes = {name: one.recipe for name, one in comparison.recipes.items() if one}
    source = "demo, which is made up" if options.source == "demo" else reader.source.label
    return page_of(source, report, measured, recipes, found)


def _write(path: Path, text: str) -> None:
    with storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
