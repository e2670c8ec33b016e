"""What the producer's lists of duplicates cost a selection that lacks the newer snapshots.

The producer went through the snapshots newest first, and listed each later copy of a text.
"""

from collections import Counter

from rp2_utils.corpus.estimates import LISTED_AS_DUPLICATES
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import NUMBERS, SNAPSHOTS, Shard


def loss_to_unselected_copies(selection: Selection) -> str | None:
    """A warning, if the copy that the lists keep of a text may be outside the selection."""
    oldest: dict[tuple[str, str], str] = {}
    newer_selected = Counter[tuple[str, str]]()
    for first, length in selection.runs:  # a language's runs come oldest snapshot first
        if not (shard := Shard.at(first)).is_tail:
            kind = shard.language, shard.bucket
            newer_selected[kind] += length * (
                oldest.setdefault(kind, shard.snapshot) < shard.snapshot
            )
    newer = NUMBERS * sum(len(SNAPSHOTS) - 1 - SNAPSHOTS.index(one) for one in oldest.values())
    if not (lacking := newer - newer_selected.total()):
        return None
    return (
        "The published duplicates include each document that has a copy in a newer snapshot. This "
        f"selection lacks {lacking:,} of the {newer:,} newer shards, so dedupe drops some texts of "
        f"which it keeps no copy. Over the corpus {LISTED_AS_DUPLICATES:.0%} of documents are "
        'listed, and more in old snapshots. An export with dedupe="selection" (--dedupe selection) '
        "keeps one copy of each text."
    )
