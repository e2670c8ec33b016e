"""Telling a program's log about the files that a job could not have."""

import logging
from collections.abc import Iterable

from rp2_utils.errors import SKIP_CURE
from rp2_utils.reports import Failure, lines_by_cause

# Marks a log record that says what the report says, so that the command prints it only once.
IN_REPORT = "in_report"


def warn_of_failures(lead: str, failed: Iterable[Failure]) -> None:
    for line in lines_by_cause(failed):
        text = line.replace(f", or {SKIP_CURE}", "")
        logging.getLogger("rp2_utils").warning("%s %s", lead, text, extra={IN_REPORT: True})
