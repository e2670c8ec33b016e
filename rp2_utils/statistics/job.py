"""`rp2 stats`: how the signals are distributed, and what a recipe would drop."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS, LINE_SIGNALS, short_name
from rp2_utils.errors import UsageError, storage_errors
from rp2_utils.filters.recipe_file import load_recipe
from rp2_utils.options.parsed import Options
from rp2_utils.read.mirror_origin import MirrorOrigin
from rp2_utils.reports import StatsReport
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.request import Request
from rp2_utils.run.loop import job_loop
from rp2_utils.run.totals import Totals
from rp2_utils.selecting.scope import Scope
from rp2_utils.selecting.shards import refuse_whole_corpus
from rp2_utils.statistics.measure import Measures, measure
from rp2_utils.statistics.page import page_of
from rp2_utils.statistics.samples import find_samples
from rp2_utils.statistics.sketch import Sketch
from rp2_utils.steps.recipe import ApplyRecipe


def stats(parsed: Options) -> StatsReport:
    _check(parsed)
    scope = Scope.of(replace(parsed, layout="typed", columns=ALL_SIGNALS), "stats", SIGNALS)
    request, recipe = Request.of(replace(scope, recipe=None)), scope.recipe
    request.refuse_selection_dedupe("stats")
    reader = replace(request.reader, columns=(*ALL_SIGNALS, "source_domain"))
    if not scope.export:
        reader = replace(
            reader, origin=MirrorOrigin(reader.source, scope.index, with_documents=False)
        )
    measured = {language: Measures() for language in request.selection.count_by("language")}
    totals = Totals()

    def record(shard: Shard, outcome: Outcome[Measures]) -> None:
        measured[shard.language].add(outcome.value or Measures())
        totals.add(shard, outcome)

    task = partial(measure, reader, ApplyRecipe(recipe, edits_text=False) if recipe else None)
    with job_loop(parsed) as loop, loop.progress("stats", len(request.selection)) as progress:
        loop.run(task, request.selection, record, progress, prefetcher=reader)

    report = StatsReport(
        signals={
            language: {
                name: _summary(found.signals[name], parsed.quantiles) for name in ALL_SIGNALS
            }
            for language, found in measured.items()
        },
        rules={
            language: {
                rule.name: {
                    "drops": found.tally.dropped[rule.name],
                    "fails": found.failing[rule.name],
                }
                for rule in recipe.rules[language]
            }
            for language, found in measured.items()
            if recipe
        },
        **totals.finish(),
    )
    if parsed.write_recipe:
        _write(parsed.write_recipe, _recipe_text(parsed, measured))
        recipe = recipe or load_recipe(str(parsed.write_recipe))
    if parsed.html:
        samples = find_samples(request, recipe, parsed.samples) if recipe and parsed.samples else {}
        _write(parsed.html, page_of(report, measured, recipe, samples))
    return report


def _check(options: Options) -> None:
    refuse_whole_corpus(options)
    if bool(options.bounds) != bool(options.write_recipe):
        raise UsageError(
            "bounds and write_recipe go together, as in: "
            "--bounds word_count=0.05:0.95 --write-recipe mine.toml"
        )
    if options.samples and not (options.html and (options.filter or options.bounds)):
        raise UsageError("samples are shown beside bounds. Add --html, and --filter or --bounds.")
    for path in filter(None, (options.html, options.write_recipe)):
        if path.is_dir():
            raise UsageError(f"{path} is a folder. Give the name of a file to write.")


def _summary(sketch: Sketch, shares: tuple[float, ...]) -> dict[str, Any]:
    quantiles = {f"{share:g}": sketch.quantile(share) for share in shares}
    return {"count": sketch.count, "nulls": sketch.nulls, "quantiles": quantiles}


def _recipe_text(options: Options, measured: Mapping[str, Measures]) -> str:
    lines = [
        "format_version = 1",
        f'description = "Bounds at quantiles of {", ".join(measured)}; other languages have none"',
    ]
    for signal, *shares in options.bounds:
        name = short_name(signal)
        if not any(found.signals[signal].count for found in measured.values()):
            raise UsageError(f"bounds: {signal} is null throughout the selection. Leave it out.")
        lines += ["", f"[rules.{name}]", f'signal = "{signal}"']
        if signal in LINE_SIGNALS:
            lines.append('aggregate = "mean"')
        for language, found in measured.items():
            if (sketch := found.signals[signal]).count:
                lines += ["", f"[rules.{name}.{language}]"]
                lines += [
                    f"{end} = {sketch.bound(end, share)!r}  # quantile {share:g}"
                    for end, share in zip(("min", "max"), shares, strict=True)
                    if share is not None
                ]
    return "\n".join(lines) + "\n"


def _write(path: Path, text: str) -> None:
    with storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
