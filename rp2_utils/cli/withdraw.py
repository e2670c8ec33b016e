"""`rp2 withdraw`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import paths
from rp2_utils.reports import WithdrawReport


def summary(report: WithdrawReport) -> Iterator[str]:
    yield f"{report.mirror} no longer expects {len(report.withdrawn):,} absent files."
    yield from paths("Withdrawn", report.withdrawn)


COMMAND = Command(
    "withdraw",
    "stop expecting files that a download was asked for and never got",
    "rp2 withdraw mirror --snapshots 2023-06 --shards 7",
    summary,
    ("mirror", "MIRROR", "the DEST of a download"),
)
