"""`rp2 index refresh`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.reports import RefreshReport


def summary(report: RefreshReport) -> Iterator[str]:
    yield from (f"+ {path}" for path in report.added)
    yield from (f"- {path}" for path in report.removed)
    yield (
        f"{report.path}: {report.files:,} missing files from {report.source}; "
        f"{len(report.added):,} added, {len(report.removed):,} removed."
    )


COMMAND = Command(
    "index refresh",
    "rebuild the index of missing files from the producer's lists",
    "rp2 index refresh",
    summary,
    ("source", "[LISTS]", "a folder or URL with the missing-*.txt lists (default: the Hub)"),
)
