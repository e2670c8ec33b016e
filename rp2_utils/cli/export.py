"""`rp2 export`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import failures, what_became_of_rows
from rp2_utils.reports import ExportReport


def summary(report: ExportReport) -> Iterator[str]:
    reused = f" ({report.shards_reused:,} finished earlier)" if report.shards_reused else ""
    yield (
        f"{report.dest}: wrote {report.rows_written:,} of {report.rows_read:,} rows, "
        f"from {report.shards:,} shards{reused}."
    )
    yield from what_became_of_rows(report)
    if report.shards_outstanding:
        yield f"{report.shards_outstanding:,} shards of other ranks are outstanding."
    yield from failures("Skipped, and tried again by the same command", report.failed)


COMMAND = Command(
    "export",
    "write a deduplicated, filtered selection as parquet or JSON lines",
    "rp2 export out --snapshots 2023-06 --languages it --dedupe --filter gopher --workers 8",
    summary,
    ("dest", "DEST", "a folder, or an s3:// or gs:// address"),
)
