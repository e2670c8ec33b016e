"""Pieces of the summaries that commands print."""

from collections.abc import Iterator
from typing import Any

from rp2_utils.jobs.reports import Failure

BYTES = ("B", "kB", "MB", "GB", "TB")
WORDS = ("", "thousand", "million", "billion", "trillion")


def counts(title: str, found: dict[Any, int]) -> Iterator[str]:
    if found:
        yield f"{title}: " + ", ".join(f"{name} {count:,}" for name, count in found.items())


def failures(title: str, failed: list[Failure]) -> Iterator[str]:
    if failed:
        yield f"{title} ({len(failed):,}):"
        yield from (f"  {failure.error}" for failure in failed)


def rounded(number: float, units: tuple[str, ...]) -> str:
    power = min(len(units) - 1, (len(str(int(number))) - 1) // 3)
    return f"{number / 1000**power:.{1 if power else 0}f} {units[power]}".strip()
