"""`rp2 verify`."""

from collections.abc import Iterator

from rp2_utils.cli.command import Command
from rp2_utils.cli.summaries import failures, paths
from rp2_utils.reports import VerifyReport


def summary(report: VerifyReport) -> Iterator[str]:
    yield f"{report.target}: {report.files_intact:,} files are intact."
    yield from paths("Listed as missing at the host, which is no fault", report.listed)
    yield from paths("Repaired", report.repaired)
    yield from paths("Absent", report.absent)
    yield from paths("Not named as on the host, so not read", report.unread)
    yield from failures("Damaged", report.damaged)
    if report.shards_unfinished:
        yield f"It is not finished: at least {report.shards_unfinished:,} shard(s) are outstanding."
    if not report.ok:
        yield "To mend a mirror, add --repair and --source. To mend anything else, run it again."


COMMAND = Command(
    "verify",
    "read every file of a mirror, an export or a build, and report what is wrong",
    "rp2 verify mirror --repair",
    summary,
    ("target", "MIRROR", "a mirror, an export or a build, in a folder or a bucket"),
)
