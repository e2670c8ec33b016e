"""`rp2 download`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import BYTES, failures, rounded
from rp2_utils.reports import DownloadReport


def summary(report: DownloadReport) -> Iterator[str]:
    yield (
        f"{report.dest}: fetched {report.files_fetched:,} files "
        f"({rounded(report.bytes_fetched, BYTES)}); {report.files_present:,} were already there, "
        f"and {report.files_listed:,} are listed as missing."
    )
    yield from failures("Failed, and tried again by the same command", report.failed)
    if report.files_untried:
        yield f"The source failed, so {report.files_untried:,} files were not tried."


COMMAND = Command(
    "download",
    "copy a selection into a folder, in the host's layout",
    "rp2 download mirror --snapshots 2023-06 --languages it --shards 0-9 --connections 4",
    summary,
    ("dest", "DEST", "the folder to fill"),
)
