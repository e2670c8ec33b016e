"""The stats report as one HTML file with no scripts. The template escapes all that it is given."""

from collections.abc import Mapping

import jinja2

from rp2_utils.corpus.signals import LINE_SIGNALS, short_name
from rp2_utils.reports import StatsReport
from rp2_utils.run.failures import lines_by_cause
from rp2_utils.statistics.histogram import histogram_of, short_number
from rp2_utils.statistics.measures import Measures
from rp2_utils.statistics.samples import Samples
from rp2_utils.steps.recipe import Recipe


def page_of(
    source: str,
    report: StatsReport,
    measured: Mapping[str, Measures],
    recipes: Mapping[str, Recipe],
    samples: Samples,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(count="{:,}".format, short=short_number, signal=short_name)
    page = environment.get_template("page.html").render(
        source=source,
        report=report,
        failures=lines_by_cause(report.failed),
        measured=measured,
        recipes=recipes,
        samples=samples,
        histogram_of=histogram_of,
        line_signals=LINE_SIGNALS,
    )
    return page.replace("\0", "\ufffd")
