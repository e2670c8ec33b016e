"""From the measures of all shards to the report's figures, and to a recipe with bounds."""

import json
import logging
from collections.abc import Collection, Mapping
from typing import Any

from rp2_utils.corpus.signals import LINE_SIGNALS, exists_in, short_name
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.reports import Amount, RecipeStats
from rp2_utils.statistics.measure import Comparison, Measures, Size
from rp2_utils.statistics.sketches import Sketch


def summarise(
    measured: Mapping[str, Measures],
    comparison: Comparison,
    measured_names: Collection[str],
    shares: tuple[float, ...],
) -> dict[str, Any]:
    """The fields of a StatsReport. `measured` is by language, and `shares` are the quantiles."""
    overall = Measures()
    for found in measured.values():
        overall.add(found)

    def amount(size: Size) -> Amount:
        rows, characters, tokens = size.tolist()
        percent = [
            round(100 * n / (of or 1), 4)
            for n, of in zip(size.tolist(), overall.total.tolist(), strict=True)
        ]
        if comparison.tokenizer:
            return Amount(rows, characters, tokens, percent[0], percent[1], percent[2])
        return Amount(rows, characters, None, percent[0], percent[1], None)

    def recipe_stats(name: str) -> RecipeStats:
        recipe = overall.recipes[name]
        return RecipeStats(
            kept=amount(overall.total - sum(recipe.removed.values())),
            removed={
                reason: amount(recipe.removed[reason]) for reason in comparison.reasons_of(name)
            },
            domains=recipe.domains.top(),
        )

    name, first = next(iter(comparison.recipes.items()))
    return {
        "total": amount(overall.total),
        "domains": overall.domains.top(),
        "recipes": {name: recipe_stats(name) for name in comparison.recipes},
        "signals": {
            language: {
                signal: _quantiles(found.signals[signal], shares) for signal in measured_names
            }
            for language, found in measured.items()
        },
        "rules": {
            language: {
                rule.name: {
                    "drops": found.recipes[name].tally.dropped[rule.name],
                    "fails": found.recipes[name].failing[rule.name],
                }
                for rule in first.recipe.rules[language]
            }
            for language, found in measured.items()
            if first
        },
    }


def _quantiles(sketch: Sketch, shares: tuple[float, ...]) -> dict[str, Any]:
    quantiles = {f"{share:g}": sketch.quantile(share) for share in shares}
    return {"count": sketch.count, "nulls": sketch.nulls, "quantiles": quantiles}


def recipe_text(options: Options, measured: Mapping[str, Measures]) -> str:
    """A recipe in TOML, whose bounds are the quantiles that `bounds` names, for each language."""
    signals = [signal for signal, *_ in options.bounds]
    covered = [
        language
        for language, found in measured.items()
        if any(found.signals[name].count for name in signals)
        or not any(exists_in(name, language) for name in signals)
    ]
    lines = [
        "format_version = 1",
        'description = "Bounds at quantiles"',
        f"languages = {json.dumps(covered)}",
    ]
    for signal, *shares in options.bounds:
        name = short_name(signal)
        if not any(found.signals[signal].count for found in measured.values()):
            raise UsageError(f"bounds: {signal} is null throughout the selection. Bound another.")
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
                _warn_of_ties(signal, language, sketch, *shares)
            else:
                message = "%s is null throughout %s, so the recipe does not bound it there."
                logging.getLogger("rp2_utils").warning(message, signal, language)
    return "\n".join(lines) + "\n"


def _warn_of_ties(
    name: str, language: str, sketch: Sketch, low: float | None, high: float | None
) -> None:
    asked, kept = (1.0 if high is None else high) - (low or 0.0), sketch.share_within(low, high)
    # Each bound keeps the document that lies on it, which is no tie.
    if kept - asked > 0.01 + 2 / sketch.count:
        logging.getLogger("rp2_utils").warning(
            "The bounds on %s keep %.0f%% of %s, and not %.0f%%: many documents tie on one.",
            *(name, 100 * kept, language, 100 * asked),
        )
