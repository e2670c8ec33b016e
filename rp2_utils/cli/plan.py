"""`rp2 plan`."""

import sys
from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import BYTES, WORDS, counts, rounded
from rp2_utils.options.parsed import ACCEPTED, Options
from rp2_utils.reports import PlanReport


def summary(report: PlanReport) -> Iterator[str]:
    yield f"{report.source}: {report.shards:,} shards"
    yield from counts("Files", report.files)
    yield from counts("Listed as missing", report.listed)
    yield "Estimates, from the real corpus's averages:"
    yield f"  about {rounded(report.estimated_bytes, BYTES)} to transfer"
    yield f"  about {rounded(report.estimated_documents, WORDS)} documents"
    yield f"  about {rounded(report.estimated_tokens, WORDS)} tokens"
    if report.estimated_disk_bytes is not None:
        output, peak = report.estimated_build_bytes or 0, report.estimated_disk_bytes
        yield f"  about {rounded(output, BYTES)} for the build, with 16-bit ids; twice that with 32"
        yield f"  up to {rounded(peak, BYTES)} of disk while it runs"
    yield from counts("The selection falls short by", report.estimated_shortfall)
    yield "They ignore any filter, and take every snapshot for an average one. After --dedupe, the"
    yield "newest snapshots keep more than that, and old ones far less."


def print_urls(given: dict[str, object]) -> None:
    """One by one, since the whole corpus has 15 million."""
    from rp2_utils.planning.job import Plan

    sys.stdout.writelines(f"{url}\n" for url in Plan(Options.parse(given, ACCEPTED["plan"])).urls())
    sys.stdout.flush()


COMMAND = Command(
    "plan",
    "count a selection's shards and files, and estimate its size, offline",
    "rp2 plan --snapshots 2022-40..2023-14 --languages de,fr --partition head_middle",
    summary,
)
