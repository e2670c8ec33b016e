"""`rp2 near-dedupe`."""

from collections.abc import Iterator

from rp2_utils.cli import export
from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import counts
from rp2_utils.reports import ExportReport


def summary(report: ExportReport) -> Iterator[str]:
    yield from export.summary(report)
    ranges: dict[str, int] = {}
    for size, count in report.cluster_sizes.items():
        top = 1 << (size - 1).bit_length()
        name = f"of {size}:" if size <= 2 else f"of {top // 2 + 1}-{top}:"
        ranges[name] = ranges.get(name, 0) + count
    yield from counts("Clusters", ranges)


COMMAND = Command(
    "near-dedupe",
    "export one document from each cluster of near-duplicates",
    "rp2 near-dedupe out --similarity 0.8 --filter gopher --languages it --snapshots 2023",
    summary,
    export.COMMAND.argument,
)
