"""Which earlier work a correction of our rules has outdated, so that a rerun does it again.

Work that no correction touches is reused, whichever release did it.
"""

from collections.abc import Mapping
from typing import Any

from rp2_utils.corpus.shard import BANDS, Shard, bands_column
from rp2_utils.read.json_lines import STRAY_LINES
from rp2_utils.read.reader import Reader
from rp2_utils.read.signals import WHOLE

# The edition of the rules that decide rows. Raise it with each correction that changes the rows
# which some options give, and say below which those are.
EDITION = 2


def correction_of(
    edition: int, counts: Mapping[str, Any], reader: Reader, shard: Shard
) -> str | None:
    """What today's rules would do otherwise for this shard, or None if they give the same rows.

    `edition` and `counts` are those that the earlier work recorded.
    """
    if edition >= EDITION:
        return None
    needed, gaps = reader.needs(shard), counts["gaps"]
    if max(gaps.get("bad_document_lines", 0), gaps.get("bad_signal_lines", 0)) > STRAY_LINES:
        return "a file with many bad lines is now refused"
    if reader.options.dedupe != "selection" and needed & set(map(bands_column, BANDS)):
        return "near-dedupe now joins exact copies that have no minhash"
    if WHOLE in needed and any(step.changes_text for step in reader.steps):
        return "the signals of an edited row now have no offsets"
    if WHOLE in needed and counts.get("computed", {}).get("signals"):
        return "computed counts of words are now floats"
    return None
