"""`rp2 stats`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import failures, what_became_of_rows
from rp2_utils.reports import StatsReport


def _row(name: str, cells: list[str]) -> str:
    return f"{name:<48}" + "".join(f"{cell:>11}" for cell in cells)


def summary(report: StatsReport) -> Iterator[str]:
    for language, signals in report.signals.items():
        shares = next(iter(signals.values()))["quantiles"]
        yield _row(language, [*(f"{100 * float(share):g}%" for share in shares), "null"])
        for name, found in signals.items():
            cells = [
                "-" if value is None else f"{value:g}" for value in found["quantiles"].values()
            ]
            yield _row(f"  {name}", [*cells, f"{found['nulls']:,}"])
        if rules := report.rules.get(language):
            yield _row(f"{language}: rules, in order", ["drops", "fails"])
            for name, rule in rules.items():
                yield _row(f"  {name}", [f"{rule['drops']:,}", f"{rule['fails']:,}"])
        yield ""
    yield f"{report.rows_kept:,} of {report.rows_read:,} documents with signals would be kept."
    yield from what_became_of_rows(report)
    yield from failures("Skipped", report.failed)


COMMAND = Command(
    "stats",
    "show quantiles of each signal, and what a recipe would drop",
    "rp2 stats --snapshots 2023-06 --languages es --shards 0-9 --filter gopher --html es.html",
    summary,
)
