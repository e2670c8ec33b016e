"""`rp2 stats`."""

from collections.abc import Iterable, Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import counts, failures, what_became_of_rows
from rp2_utils.reports import Amount, StatsReport

_DOMAINS_SHOWN = 5


def _row(name: str, cells: Iterable[str], width: int = 11) -> str:
    return f"{name:<48}" + "".join(f"{cell:>{width}}" for cell in cells)


def _amount(name: str, amount: Amount) -> str:
    pairs = (
        (amount.rows, amount.rows_percent),
        (amount.characters, amount.characters_percent),
        (amount.tokens, amount.tokens_percent),
    )
    return _row(
        f"  {name}", (f"{n:,} {percent:5.1f}%" for n, percent in pairs if n is not None), 24
    )


def _top(title: str, domains: dict[str, int]) -> Iterator[str]:
    return counts(title, dict(list(domains.items())[:_DOMAINS_SHOWN]))


def _signals(report: StatsReport) -> Iterator[str]:
    for language, signals in report.signals.items():
        for place, (name, found) in enumerate(signals.items()):
            quantiles = found["quantiles"]
            if not place:
                yield _row(language, [*(f"{100 * float(share):g}%" for share in quantiles), "null"])
            cells = ["-" if value is None else f"{value:g}" for value in quantiles.values()]
            yield _row(f"  {name}", [*cells, f"{found['nulls']:,}"])
        if len(report.recipes) == 1 and (rules := report.rules.get(language)):
            yield _row(f"{language}: rules, in order", ["drops", "fails"])
            for name, rule in rules.items():
                yield _row(f"  {name}", [f"{rule['drops']:,}", f"{rule['fails']:,}"])
        yield ""


def summary(report: StatsReport) -> Iterator[str]:
    yield from _signals(report)
    units = ["documents", "characters"] + ([] if report.total.tokens is None else ["tokens"])
    yield from _top("Top domains", report.domains)
    for name, recipe in report.recipes.items():
        if recipe.removed:
            yield ""
            yield _row(f"Removed under {name}, in order", units, 24)
            yield from (_amount(reason, amount) for reason, amount in recipe.removed.items())
            yield from _top("Top domains after it", recipe.domains)
    yield ""
    yield _row("Kept", units, 24)
    yield _amount("all that was read", report.total)
    yield from (_amount(name, one.kept) for name, one in report.recipes.items() if one.removed)
    if len(report.recipes) == 1:
        yield from what_became_of_rows(report)
    else:
        yield from counts("Gaps", report.gaps)
    yield from failures("Skipped", report.failed)


COMMAND = Command(
    "stats",
    "compare what recipes keep, and show the quantiles of each signal",
    "rp2 stats --snapshots 2023-06 --shards 0-9 --filter gopher --filter c4 --html stats.html",
    summary,
)
