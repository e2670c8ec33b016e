"""`--write-recipe`: a recipe with bounds at quantiles of each language."""

from collections.abc import Mapping

from rp2_utils.corpus.signals import LINE_SIGNALS, short_name
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.statistics.measures import Measures


def recipe_text(options: Options, measured: Mapping[str, Measures]) -> str:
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
