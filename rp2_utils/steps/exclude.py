"""`exclude`: drop the documents that an earlier build holds, or that a list names."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.origin import Origin
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.steps.entries import DOMAIN, ID, URL, Entries
from rp2_utils.steps.excluded_builds import BuildIndex, ExcludedBuild
from rp2_utils.steps.recipe import EXCLUDED
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import locate
from rp2_utils.storage.manifests import finished_build
from rp2_utils.storage.source import Store

# The columns by which each kind of entry can be matched, the better one first.
_MATCHED_BY = {URL: ("url",), DOMAIN: ("url", "source_domain"), ID: ("doc_id",)}


def exclusion_steps(reader: Reader) -> Iterator[Step]:
    builds: dict[str, ExcludedBuild] = {}
    lists: dict[str, Entries] = {}
    columns: dict[str, str] = {}
    for given in reader.options.exclude:
        place = locate(given, reader.options)
        if isinstance(place, Folder) and not os.path.isdir(place.root):
            entries = Entries.in_file(Path(place.root))
            lists[entries.digest()], kinds = entries, entries.kinds
        elif isinstance(place, Store) and (manifest := finished_build(place)):
            build = ExcludedBuild.of(place, manifest)
            builds[build.digest], kinds = build, frozenset([ID])
        else:
            raise UsageError(
                f"exclude: {place.label} is neither a build nor a file on this machine. Give the "
                "DEST of `rp2 build`, or a local text file with a domain, URL or id on each line."
            )
        columns |= {kind: _column_for(kind, given, reader.origin) for kind in sorted(kinds)}
    if not columns:
        return
    indexes = tuple(BuildIndex(build, digest) for digest, build in builds.items())
    described = [
        *({"kind": "build", "digest": key, "documents": builds[key].documents} for key in builds),
        *({"kind": "list", "digest": key, "entries": len(lists[key])} for key in lists),
    ]
    merged = (
        Entries.joined([*lists.values()]) if len(lists) > 1 else next(iter(lists.values()), None)
    )
    yield Exclude(indexes, merged, columns, sorted(described, key=lambda one: str(one["digest"])))


def _column_for(kind: str, given: str, origin: Origin) -> str:
    if column := next(filter(origin.offers, _MATCHED_BY[kind]), None):
        return column
    raise UsageError(
        f"exclude: {given} names documents by {kind}, and the export {origin.source.label} does "
        f"not hold {' or '.join(_MATCHED_BY[kind])}. Use the export's own source, or export again "
        "with that column."
    )


@dataclass(frozen=True)
class Exclude(Step):
    indexes: tuple[BuildIndex, ...]
    # Those of all the lists together.
    entries: Entries | None
    # The column to read for each kind of entry.
    columns: dict[str, str]
    # What a manifest says of each build and list. It gets published, so it names no entry.
    described: list[dict[str, Any]]

    @property
    def digests(self) -> list[str]:
        return [one["digest"] for one in self.described]

    @property
    def reasons(self) -> Sequence[str]:
        return (EXCLUDED,)

    @property
    def manifest_fields(self) -> dict[str, Any]:
        return {"exclusions": self.described, "list_entries": len(self.entries or ())}

    def needs(self, shard: Shard) -> Collection[str]:
        return sorted(set(self.columns.values()))

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {"exclude": self.digests}

    def prepare(self) -> None:
        for index in self.indexes:
            index.made()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        is_excluded = self.find(rows.shard, rows.numbers, rows.column, tally)
        return tally.keep(EXCLUDED, rows, ~is_excluded)

    def find(
        self, shard: Shard, numbers: Ints, column: Callable[[str], pa.Array], tally: Tally
    ) -> Mask:
        """Which of these rows are excluded. Every entry that names one of them gets a hit."""
        is_excluded = np.zeros(len(numbers), bool)
        for index in self.indexes:
            is_excluded |= index.holds(shard, numbers)
        if self.entries:
            ids = column("doc_id").to_pylist() if ID in self.entries.kinds else []
            by_place = self.columns.get(DOMAIN) or self.columns.get(URL)
            hits = self.entries.hits(ids, column(by_place).to_pylist() if by_place else [])
            is_excluded[[position for position, _ in hits]] = True
            tally.details[EXCLUDED].update(name for _, name in hits)
        return is_excluded


def exclusion_in(steps: Iterable[Step]) -> Exclude | None:
    return next((step for step in steps if isinstance(step, Exclude)), None)


def entry_count(reader: Reader) -> int:
    """How many entries the reader's lists have."""
    exclusion = exclusion_in(reader.steps)
    return len(exclusion.entries) if exclusion and exclusion.entries else 0
