"""Recognising the output of `rp2 find` when it is given back as a list.

Unlike a list that a user wrote, it may be empty, and it already has the copies of what was named.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from rp2_utils.reports import FIND_HEADING, FIND_HEADING_WITH_CLUSTERS
from rp2_utils.steps.entries import ID, Entries
from rp2_utils.steps.entry import Entry, parse_entry


@dataclass(frozen=True)
class FindOutput:
    path: Path
    # Whether it has the survivor of each named near-duplicate.
    has_clusters: bool

    @classmethod
    def at(cls, path: Path) -> Self | None:
        """None for any other list, and for a pipe, which can be read only once."""
        with suppress(OSError, UnicodeError):  # the reader of lists reports these
            if path.is_file():
                with path.open(encoding="utf-8-sig") as file:
                    first = file.readline(100).strip()
                if first in (FIND_HEADING, FIND_HEADING_WITH_CLUSTERS):
                    return cls(path, first == FIND_HEADING_WITH_CLUSTERS)
        return None

    def _lines(self) -> Iterator[list[str]]:
        """The words of each line that is not a comment."""
        with self.path.open(encoding="utf-8-sig", errors="replace") as file:
            yield from (words for words in map(str.split, file) if words and words[0][0] != "#")

    @property
    def is_empty(self) -> bool:
        return not any(self._lines())

    def by_id(self) -> Entries | None:
        """Its documents by their ids, which may be in the comments. None if a line has no id."""
        entries: list[Entry] = []
        for words in self._lines():
            if not (entry := _id_among(words[:3])):
                return None
            entries.append(entry)
        return Entries.of(entries)


def _id_among(words: list[str]) -> Entry | None:
    for word in words:
        with suppress(ValueError):
            if (entry := parse_entry(word))[0] == ID:
                return entry
    return None
