"""The stats report as one HTML file with no scripts. Everything from outside is escaped."""

from collections.abc import Iterable, Mapping
from html import escape

import numpy as np

from rp2_utils.corpus.signals import LINE_SIGNALS
from rp2_utils.filters.recipe import Recipe, Rule
from rp2_utils.reports import StatsReport
from rp2_utils.statistics.measure import Measures
from rp2_utils.statistics.samples import Sample, Samples
from rp2_utils.statistics.sketch import Sketch

_BINS, _WIDTH, _HEIGHT = 40, 320, 70
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>RedPajama-Data-V2 signals</title>
<style>
:root { color-scheme: light dark }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 72em; margin: 2em auto; padding: 0 1em }
.cards, .sides { display: grid; gap: 1.2em }
.cards { grid-template-columns: repeat(auto-fill, minmax(20em, 1fr)) }
.sides { grid-template-columns: 1fr 1fr }
figure { margin: 0 } figcaption, pre, small { overflow-wrap: anywhere } small { opacity: .75 }
svg { width: 100%; max-width: 24em; display: block; font-size: 11px }
rect { fill: #4a7fb5 } line { stroke: #d9480f; stroke-width: 2 } text { fill: currentColor }
pre { white-space: pre-wrap; font: inherit; background: #8882; padding: .5em; margin: .2em 0 1em }
table { border-collapse: collapse } td, th { padding: .15em 1.2em .15em 0; text-align: right }
td:first-child, th:first-child { text-align: left } summary { cursor: pointer }
</style>
<h1>RedPajama-Data-V2 signals</h1>
"""


def page_of(
    report: StatsReport, measured: Mapping[str, Measures], recipe: Recipe | None, samples: Samples
) -> str:
    gaps = "".join(f" {escape(gap)}: {count:,}." for gap, count in report.gaps.items())
    parts = [_HEAD, f"<p>{report.rows_read:,} documents in {report.shards:,} shards.{gaps}</p>"]
    parts += [f"<p>Left out: {escape(failure.error)}</p>" for failure in report.failed]
    parts.append("<p>" + " · ".join(f'<a href="#{name}">{name}</a>' for name in measured) + "</p>")
    for language, found in measured.items():
        parts.append(f'<h2 id="{language}">{language}: {found.tally.rows_read:,} documents</h2>')
        if recipe:
            parts.append(f"<h3>Recipe {escape(recipe.name)}</h3>")
            if report.rules:
                parts.append(_drop_table(found))
            parts += [_rule(language, rule, found, samples) for rule in recipe.rules[language]]
        cards = (
            _card(name, found.signals[name], row) for name, row in report.signals[language].items()
        )
        parts.append(f'<h3>Signals</h3><div class="cards">{"".join(cards)}</div>')
    return "\n".join(parts) + "\n</html>\n"


def _drop_table(found: Measures) -> str:
    reasons = dict.fromkeys([*found.rules, *+found.tally.dropped])
    rows = "".join(
        f"<tr><td>{escape(name)}<td>{found.tally.dropped[name]:,}"
        f"<td>{f'{found.failing[name]:,}' if name in found.rules else ''}"
        for name in reasons
    )
    head = "<tr><th>Rule<th>Drops, in order<th>Fails on its own"
    return f"<table>{head}{rows}<tr><th>Kept<th>{found.tally.rows_kept:,}<th></table>"


def _card(name: str, sketch: Sketch, summary: Mapping[str, object]) -> str:
    title = name + " (mean of lines)" * (name in LINE_SIGNALS)
    quantiles = summary["quantiles"]
    assert isinstance(quantiles, dict)
    notes = [
        f"{float(share):.1%}: {value:g}".replace(".0%", "%")
        for share, value in quantiles.items()
        if value is not None
    ]
    notes += [f"null: {sketch.nulls:,}"] * bool(sketch.nulls)
    return (
        f"<figure><figcaption><b>{title}</b></figcaption>{_histogram(sketch)}"
        f"<small>{' · '.join(notes)}</small></figure>"
    )


def _rule(language: str, rule: Rule, found: Measures, samples: Samples) -> str:
    bounds = rule.bounds
    asks = ", ".join(f"{end} {bound:g}" for end, bound in bounds.items()) or f"null: {rule.null}"
    sketch = found.rules.get(rule.name) or found.signals[rule.signal]
    parts = [f"<h4>{escape(rule.name)}: {asks}</h4>", _histogram(sketch, bounds.values())]
    for end, bound in bounds.items():
        if (language, rule.name, end, True) in samples:
            sides = "".join(
                _side(title, samples[language, rule.name, end, inside])
                for title, inside in (("Just inside", True), ("Just outside", False))
            )
            parts.append(
                f"<details><summary>Documents near {end} {bound:g}</summary>"
                f'<div class="sides">{sides}</div></details>'
            )
    return "".join(parts)


def _side(title: str, samples: list[Sample]) -> str:
    shown = "".join(
        f"<br><small>{sample.value:g} · {escape(sample.doc_id)} · {escape(sample.url)}</small>"
        f"<pre>{escape(sample.excerpt).replace(chr(0), '&#xfffd;')}</pre>"
        for sample in samples
    )
    return f"<div><b>{title}</b>{shown or '<p>None in the shards sampled.</p>'}</div>"


def _histogram(sketch: Sketch, bounds: Iterable[float] = ()) -> str:
    """The outer half-percent at each end falls in the end bins."""
    low, high = sketch.quantile(0.005), sketch.quantile(0.995)
    if low is None or high is None:
        return "<p>Always null.</p>"
    near = [bound for bound in bounds if abs(bound - low) <= 3 * (high - low) or high == low]
    low, high = min([low, *near]), max([high, *near])
    high += high == low
    counts, _ = np.histogram(
        sketch.values.clip(low, high), _BINS, (low, high), weights=sketch.counts
    )
    step, heights = _WIDTH / _BINS, np.ceil(counts / counts.max() * _HEIGHT)
    shapes = [
        f'<rect x="{n * step:g}" y="{_HEIGHT - height:g}" width="{step - 1:g}" height="{height:g}">'
        f"<title>{count:,} from {low + n * (high - low) / _BINS:.4g}</title></rect>"
        for n, (count, height) in enumerate(zip(counts, heights, strict=True))
        if count
    ]
    places = (1 + (bound - low) / (high - low) * (_WIDTH - 2) for bound in near)
    shapes += [f'<line x1="{x:.1f}" x2="{x:.1f}" y1="0" y2="{_HEIGHT}"/>' for x in places]
    return (
        f'<svg role="img" aria-label="Histogram" viewBox="0 0 {_WIDTH} {_HEIGHT + 16}">'
        f"{''.join(shapes)}"
        f'<text y="{_HEIGHT + 13}">{low:g}</text>'
        f'<text x="{_WIDTH}" y="{_HEIGHT + 13}" text-anchor="end">{high:g}</text></svg>'
    )
