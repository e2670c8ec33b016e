"""`rp2 stats`: how the signals are distributed, and what a recipe would drop."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from rp2_utils.corpus.options import ACCEPTED, Options
from rp2_utils.corpus.recipe_file import load_recipe
from rp2_utils.corpus.signals import ALL_SIGNALS, LINE_SIGNALS, short_name
from rp2_utils.errors import UsageError, storage_errors
from rp2_utils.jobs.measure import Measures, measure
from rp2_utils.jobs.reports import Failure, StatsReport
from rp2_utils.jobs.samples import find_samples
from rp2_utils.jobs.sketch import Sketch
from rp2_utils.jobs.stats_page import page_of
from rp2_utils.parallel.executors import runner_for
from rp2_utils.parallel.progress import Progress
from rp2_utils.read.request import Request
from rp2_utils.read.tally import Tally
from rp2_utils.transfer.select import refuse_whole_corpus, without_tail


def stats(**options: Any) -> StatsReport:
    """Quantiles of each signal by language and, with `filter`, what each rule would drop.

    Takes the selectors, `source`, `dedupe`, `quantiles`, `workers` and `scheduler`. `bounds` with
    `write_recipe` writes a recipe; `html`, perhaps with `samples`, writes a page.
    """
    parsed = Options.parse(options, ACCEPTED["stats"])
    _check(parsed)
    request = Request.of(
        replace(without_tail(parsed, "stats"), layout="typed", columns=ALL_SIGNALS)
    )
    request.refuse_selection_dedupe("stats")
    measured = {language: Measures() for language in request.selection.count_by("language")}
    failed, total = [], Tally()
    with (
        runner_for(parsed.workers, parsed.scheduler) as runner,
        Progress("stats", len(request.selection)) as progress,
    ):
        for shard, outcome in runner.run(partial(measure, request.reader), request.selection):
            outcome.warn(shard)
            measured[shard.language].add(outcome.value or Measures())
            total.add(outcome.tally)
            failed += [Failure.of(outcome.error)] if outcome.error else []
            progress.advance()

    recipe = request.reader.recipe
    counts = total.to_json()
    report = StatsReport(
        shards=len(request.selection),
        rows_read=total.rows_read,
        rows_kept=total.rows_kept,
        dropped=counts["dropped"],
        gaps=counts["gaps"],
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
        failed=sorted(failed, key=lambda failure: failure.path),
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
        lines += ['aggregate = "mean"'] * (signal in LINE_SIGNALS)
        for language, found in measured.items():
            if (sketch := found.signals[signal]).count:
                lines += ["", f"[rules.{name}.{language}]"]
                lines += [
                    f"{end} = {sketch.quantile(share)!r}  # quantile {share:g}"
                    for end, share in zip(("min", "max"), shares, strict=True)
                    if share is not None
                ]
    return "\n".join(lines) + "\n"


def _write(path: Path, text: str) -> None:
    with storage_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
