"""`exclude`: drop the sites and the texts that a list names, and the texts of an earlier build.

A site is dropped by address, and a text by digest, so that its copies go too. Before the step is
applied, `work.look` turns the URLs and ids of the lists into digests.
"""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import FileError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.read.origin import Origin
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step, step_of
from rp2_utils.steps.document_keys import EntriesByKey, KeyColumns, hashes_of
from rp2_utils.steps.entries import DIGEST, DOMAIN, ID, PREFIX, SITES, URL, Entries
from rp2_utils.steps.excluded_builds import ExcludedBuild
from rp2_utils.steps.find_output import FindOutput
from rp2_utils.steps.key_sets import KeySet
from rp2_utils.steps.recipe import EXCLUDED
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import locate
from rp2_utils.storage.manifests import finished_build
from rp2_utils.storage.source import Store
from rp2_utils.stored.manifests import Exclusion
from rp2_utils.stored.settings import Settings

EXCLUDED_COPY = "excluded_copy"
# The kinds of entry that name a text.
TEXTS = (URL, ID, DIGEST)
# In place of an entry's number, where it is a build that names a text.
A_BUILD = -1
# The columns by which each kind of entry can be matched. For digests, see `work.look`.
_MATCHED_BY = {URL: ("url",), PREFIX: ("url",), DOMAIN: ("url", "source_domain"), ID: ("doc_id",)}


def exclusion_steps(reader: Reader) -> Iterator[Step]:
    if reader.options.exclude:
        yield Exclude.of(reader.options, reader.origin)


def _check_offered(kinds: Collection[str], given: str, origin: Origin) -> None:
    for kind, columns in _MATCHED_BY.items():
        if kind in kinds and not any(map(origin.offers, columns)):
            raise UsageError(
                f"exclude: {given} names documents by {kind}, and the export {origin.source.label} "
                f"does not hold {' or '.join(columns)}. Use the export's own source, or export "
                "again with that column."
            )


@dataclass(frozen=True)
class NamedTexts:
    """The result of the look: the digests that the lists and builds name in one source."""

    digests: EntriesByKey = field(default_factory=lambda: EntriesByKey.of([]))
    # In a pool, for each build, the digests that stand for those of the build.
    linked: tuple[KeySet, ...] = ()
    # Whether the look skipped a shard, so that a named document may have a digest that it missed.
    has_gaps: bool = False
    # The numbers of the entries of which it cannot be known whether they name anything, in order.
    unjudged: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    # The selected shards that the look skipped.
    skipped: Mapping[Shard, FileError] = field(default_factory=dict)
    # Whether the source is a near-deduplicated pool, whose clusters the digests cover.
    has_clusters: bool = False

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.digests.hashes.tobytes() + self.digests.entries.tobytes())
        digest.update(" ".join(sorted(keys.name for keys in self.linked)).encode())
        return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Verdict:
    """Which of some documents are named, and which are only copies of named ones."""

    is_named: Mask
    is_copy: Mask
    # Each pair of a document's position and the name of an entry that takes it.
    hits: set[tuple[int, str]]

    def count_hits(self, tally: Tally) -> None:
        tally.details[EXCLUDED].update(name for _, name in self.hits)


@dataclass(frozen=True)
class Exclude(Step):
    builds: tuple[ExcludedBuild, ...]
    # Those of all the lists together, and those among them that name sites.
    entries: Entries | None
    sites: Entries | None
    columns: KeyColumns
    described: list[Exclusion]
    # Each list alone, by its digest. Workers do not get these.
    lists: Mapping[str, Entries]
    # None until the look is done.
    named: NamedTexts | None = None

    @classmethod
    def of(cls, options: Options, origin: Origin | None) -> "Exclude":
        """With no origin, the step judges keys that come from elsewhere."""
        builds: dict[str, ExcludedBuild] = {}
        lists: dict[str, Entries] = {}
        for given in options.exclude:
            place = locate(given, options.network)
            if isinstance(place, Folder) and not os.path.isdir(place.root):
                if (output := FindOutput.at(Path(place.root))) and output.is_empty:
                    continue
                entries = Entries.in_file(Path(place.root), options.is_for_finished_build)
                lists[entries.digest()], kinds = entries, entries.kinds
            elif isinstance(place, Store) and (manifest := finished_build(place)):
                build = ExcludedBuild.of(place, manifest)
                builds[build.digest], kinds = build, frozenset([ID])
            else:
                raise UsageError(
                    f"exclude: {place.label} is neither a build nor a file on this machine. Give "
                    "the DEST of `rp2 build`, or a local text file with a domain, URL, id or "
                    "digest on each line."
                )
            if origin:
                _check_offered(kinds, given, origin)
        described = [
            *(Exclusion.of_build(key, builds[key].documents) for key in builds),
            *(Exclusion.of_list(key, len(lists[key])) for key in lists),
        ]
        described.sort(key=lambda one: one.digest)
        pieces = [*lists.values()]
        merged = Entries.joined(pieces, options.is_for_finished_build) if pieces else None
        sites = merged.only(*SITES) if merged else None
        step = cls(tuple(builds.values()), merged, sites, KeyColumns(), described, lists)
        return replace(step, columns=step._columns_to_read(origin)) if origin else step

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"lists": {}}

    def _columns_to_read(self, origin: Origin) -> KeyColumns:
        offered = KeyColumns.of(origin)
        return KeyColumns(
            offered.doc_id if self.builds or ID in self.kinds else None,
            offered.url if self.kinds & {*SITES, URL} else None,
            offered.digest if self.takes_copies else None,
        )

    @property
    def kinds(self) -> frozenset[str]:
        return self.entries.kinds if self.entries else frozenset()

    @property
    def takes_copies(self) -> bool:
        return not self.kinds.isdisjoint(TEXTS) or any(one.offers("digest") for one in self.builds)

    @property
    def reasons(self) -> Sequence[str]:
        return (EXCLUDED, EXCLUDED_COPY) if self.takes_copies else (EXCLUDED,)

    def needs(self, shard: Shard) -> Collection[str]:
        return self.columns.needed

    def identity(self, languages: Collection[str]) -> Settings:
        """After the look it also covers what that found. A job's settings are from before."""
        found = [f"texts {self.named.digest}"] if self.named and self.takes_copies else []
        return Settings.of(exclude=[*(one.digest for one in self.described), *found])

    @cached_property
    def _indexes(self) -> list[KeySet]:
        return [build.index for build in self.builds]

    def prepare(self) -> None:
        for index in self._indexes:
            index.prepare()

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        verdict = self.judge(self.columns.keys_of(rows), rows.shard)
        verdict.count_hits(tally)
        rows = tally.keep(EXCLUDED, rows, ~verdict.is_named)
        if verdict.is_copy.any():
            return tally.keep(EXCLUDED_COPY, rows, ~verdict.is_copy[~verdict.is_named])
        return rows

    def judge(
        self, keys: pa.RecordBatch, shard: Shard | None, also: tuple[Ints, Ints] | None = None
    ) -> Verdict:
        """`shard` is that of all the documents, if they have one.

        `also` are further named texts among them, in the form that `texts_among` gives.
        """
        assert self.named, "the look comes first"
        positions, numbers, is_named = self._texts_among(keys, shard)
        if also:
            positions, numbers = np.append(positions, also[0]), np.append(numbers, also[1])
        is_taken, hits = np.zeros(len(keys), bool), set()
        is_taken[positions] = True
        if self.entries:
            # Only a row with a named digest can have a named URL or id, which spares the rest.
            is_listed = numbers != A_BUILD
            rows = np.arange(len(keys)) if self.named.has_gaps else np.unique(positions[is_listed])
            if len(rows):
                some = keys.take(arrays.numbers(rows))
                hits = {(int(rows[n]), name) for n, name in hits_of(self.entries, some)}
            if self.sites:
                hits.update(self.sites.hits([], keys.column("url").to_pylist()))
            is_named[[position for position, _ in hits]] = True
            names = self.entries.names.take(arrays.numbers(numbers[is_listed])).to_pylist()
            hits.update(zip(positions[is_listed].tolist(), names, strict=True))
        return Verdict(is_named, is_taken & ~is_named, hits)

    def texts_among(self, keys: pa.RecordBatch, shard: Shard) -> tuple[Ints, Ints]:
        """The positions of the named texts, and for each the number of the entry that names it."""
        return self._texts_among(keys, shard)[:2]

    def _texts_among(self, keys: pa.RecordBatch, shard: Shard | None) -> tuple[Ints, Ints, Mask]:
        """The third value says which documents are themselves in a build."""
        assert self.named, "the look comes first"
        digests = keys.column("digest")
        is_in_build, is_text_of_build = np.zeros((2, len(keys)), bool)
        for build, index in zip(self.builds, self._indexes, strict=True):
            has_text = index.holds(digests) if build.offers("digest") else np.zeros(len(keys), bool)
            is_text_of_build |= has_text
            if build.has_corpus_digests and self.columns.digest == "digest":
                # The build's own documents are among those that have its digests.
                rows = np.flatnonzero(has_text)
            else:
                rows = np.arange(len(keys) if shard is None or shard in build.shards else 0)
            if len(rows):
                is_in_build[rows] |= index.holds(keys.column("doc_id").take(arrays.numbers(rows)))
        for linked in self.named.linked:
            is_text_of_build |= linked.holds(digests)
        positions = np.flatnonzero(is_in_build | is_text_of_build)
        numbers = np.full(len(positions), A_BUILD)
        if self.named.digests:
            listed = self.named.digests.matches(hashes_of(digests))
            positions, numbers = np.append(positions, listed[0]), np.append(numbers, listed[1])
        return positions, numbers, is_in_build


def hits_of(entries: Entries, keys: pa.RecordBatch) -> list[tuple[int, str]]:
    """The entries that name these documents themselves, each with the document's position."""

    def values(key: str, *kinds: str) -> list[str]:
        column = keys.column(key)
        is_wanted = not entries.kinds.isdisjoint(kinds) and column.null_count < len(column)
        return column.to_pylist() if is_wanted else []

    return entries.hits(values("doc_id", ID), values("url", URL, *SITES), values("digest", DIGEST))


def exclusion_in(steps: Iterable[Step]) -> Exclude | None:
    return step_of(steps, Exclude)


@dataclass(frozen=True)
class ListSize:
    """What a report needs to know of a job's lists."""

    entries: int = 0
    # The names of those that cannot be judged.
    unjudged: pa.Array | None = None

    @classmethod
    def of(cls, steps: Iterable[Step]) -> "ListSize":
        if not ((step := exclusion_in(steps)) and step.entries):
            return cls()
        unjudged = step.named and step.entries.names.take(arrays.numbers(step.named.unjudged))
        return cls(len(step.entries), unjudged)

    def unknown(self, tally: Tally) -> int:
        """How many entries had no hit, and may yet name a text that is there."""
        if not self.unjudged:
            return 0
        import pyarrow.compute as pc

        has_hit = pc.is_in(self.unjudged, arrays.strings(list(tally.details[EXCLUDED])))
        return int((~arrays.as_mask(has_hit)).sum())

    def report_of(self, tally: Tally) -> dict[str, Any]:
        """The fields that the reports of all reading jobs share."""
        unknown = self.unknown(tally)
        return tally.to_report(self.entries - unknown) | {"entries_unknown": unknown}
