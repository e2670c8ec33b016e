"""Pieces of the summaries that commands print."""

from collections.abc import Iterator
from typing import Any

from rp2_utils.reports import Failure, ReadReport
from rp2_utils.run.failures import lines_by_cause

_MOST_PATHS = 5
BYTES = ("B", "kB", "MB", "GB", "TB")
WORDS = ("", "thousand", "million", "billion", "trillion")


def counts(title: str, found: dict[Any, int]) -> Iterator[str]:
    if found:
        yield f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in found.items())


def failures(title: str, failed: list[Failure]) -> Iterator[str]:
    if failed:
        yield f"{title} ({len(failed):,}):"
        yield from (f"  {line}" for line in lines_by_cause(failed))


def paths(title: str, found: list[str]) -> Iterator[str]:
    if found:
        yield f"{title} ({len(found):,}):"
        yield from (f"  {path}" for path in found[:_MOST_PATHS])
        if len(found) > _MOST_PATHS:
            yield f"  and {len(found) - _MOST_PATHS:,} more; --json lists them all"


def rounded(number: float, units: tuple[str, ...]) -> str:
    power = min(len(units) - 1, (len(str(int(number))) - 1) // 3)
    return f"{number / 1000**power:.{1 if power else 0}f} {units[power]}".strip()


def what_became_of_rows(report: ReadReport) -> Iterator[str]:
    yield from counts("Dropped", report.dropped)
    yield from counts("Contaminated, by file", report.contaminated)
    yield from counts("Edited", report.edited)
    yield from counts("Masked", report.masked)
    yield from counts("Computed", report.computed)
    yield from counts("Gaps", report.gaps)
