"""Summing up the files that a job could not have."""

import logging
import re
from collections.abc import Iterable

from rp2_utils.errors import SKIP_CURE
from rp2_utils.reports import Failure

# Marks a log record that says what the report says, so that the command prints it only once.
IN_REPORT = "in_report"


def lines_by_cause(failures: Iterable[Failure]) -> list[str]:
    """One line for each cause: the first file that it struck, and how many more."""
    groups: dict[str, list[Failure]] = {}
    for failure in failures:
        cause = re.sub(r"\S*/\S*|(?<!HTTP )\b\d+", "", failure.error)
        groups.setdefault(cause, []).append(failure)
    return [
        first.error
        + (f" The same for {len(rest):,} more: {1 + len(rest):,} files." if rest else "")
        for first, *rest in groups.values()
    ]


def warn_of_failures(lead: str, failed: Iterable[Failure]) -> None:
    for line in lines_by_cause(failed):
        text = line.replace(f", or {SKIP_CURE}", "")
        logging.getLogger("rp2_utils").warning("%s %s", lead, text, extra={IN_REPORT: True})
