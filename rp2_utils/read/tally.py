"""Counts of what was read, dropped and found wanting. Nothing is left out uncounted."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import DOCUMENTS, MINHASH, SIGNALS, Shard
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Mask
from rp2_utils.read.rows import Rows

log = logging.getLogger("rp2_utils")
# The groups of counts in `Tally.details`. Each is a field of the reports.
DETAILS = ("contaminated", "edited", "masked", "computed")

# Gaps that only reading can find, each with its file and what became of the rows.
_FOUND = {
    "bad_document_lines": (DOCUMENTS, "skipped %d line(s) that are not documents"),
    "rows_with_lone_surrogates": (DOCUMENTS, "lone surrogates became U+FFFD in %d document(s)"),
    "unreadable_signals": (SIGNALS, "%d signal(s) have values that are not spans, read as null"),
    "rows_with_end_token_inside": (DOCUMENTS, "the text of %d document(s) gives the end token"),
    "rows_with_unknown_token": (DOCUMENTS, "the text of %d document(s) gives the unknown token"),
    "rows_with_special_token_inside": (DOCUMENTS, "the text of %d document(s) gives a special id"),
    "bad_signal_lines": (SIGNALS, "skipped %d line(s) that are not signals"),
    "rows_without_signals": (SIGNALS, "no signals for %d document(s)"),
    "rows_without_minhash": (MINHASH, "no row for %d document(s), which are kept"),
}


@dataclass
class Tally:
    rows_read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    gaps: Counter[str] = field(default_factory=Counter)
    cluster_sizes: Counter[int] = field(default_factory=Counter)
    details: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    @property
    def rows_kept(self) -> int:
        return self.rows_read - self.dropped.total()

    def keep(self, reason: str, rows: Rows, keep: Mask) -> Rows:
        """The rows that are kept. The others are counted as dropped for this reason."""
        kept = rows.where(keep)
        self.dropped[reason] += len(rows) - len(kept)
        return kept

    def edit(self, reason: str, rows: Rows, changes: Mapping[int, bytes]) -> Rows:
        """The rows with new texts at some places. `stats` overrides this to measure the edit."""
        return rows.with_text(arrays.replaced(rows.column(TEXT), changes)) if changes else rows

    def add(self, other: "Tally") -> None:
        self.rows_read += other.rows_read
        self.dropped += other.dropped
        self.gaps += other.gaps
        self.cluster_sizes += other.cluster_sizes
        for group, counts in other.details.items():
            self.details[group] += counts

    def to_json(self) -> dict[str, Any]:
        return {
            "rows_read": self.rows_read,
            "rows_written": self.rows_kept,
            "dropped": dict(sorted((+self.dropped).items())),
            "gaps": dict(sorted((+self.gaps).items())),
            "cluster_sizes": dict(sorted(self.cluster_sizes.items())),
            **{group: counts for group, counts in self._details().items() if counts},
        }

    def _details(self) -> dict[str, dict[str, int]]:
        return {group: dict(sorted((+self.details[group]).items())) for group in DETAILS}

    def to_report(self) -> dict[str, Any]:
        """The fields that the reports of all reading jobs share."""
        stored = self.to_json()
        return {"rows_kept": self.rows_kept, **self._details()} | {
            name: stored[name] for name in ("rows_read", "dropped", "gaps")
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        sizes = Counter({int(size): count for size, count in stored["cluster_sizes"].items()})
        tally = cls(stored["rows_read"], Counter(stored["dropped"]), Counter(stored["gaps"]), sizes)
        tally.details.update({group: Counter(stored.get(group)) for group in DETAILS})
        return tally

    def warn(self, shard: Shard) -> None:
        for gap, (component, text) in _FOUND.items():
            # A listed file was announced before the run.
            if self.gaps[gap] and not self.gaps[f"listed_{component}"]:
                log.warning(f"%s: {text}.", shard.path(component), self.gaps[gap])
