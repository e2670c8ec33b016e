"""The look: turning the URLs and ids of a job's lists into digests, before it drops any row.

An id needs its own shard, and a URL the whole selection, or all of a pool. The rows that a pool
remembers are looked at too. Each shard's result is kept, so that a rerun reads no document twice.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain

import numpy as np
import pyarrow as pa
from msgspec import structs

from rp2_utils.cache_folder import cache_folder
from rp2_utils.corpus.columns import ROW, TEXT
from rp2_utils.corpus.estimates import bytes_of, counts_of
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.dest.ledger import Ledger
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.reuse import ShardBases, can_reuse
from rp2_utils.digests import digest_of
from rp2_utils.errors import FileError, MissingFileError, UsageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints
from rp2_utils.read.export import ExportOrigin
from rp2_utils.read.large_fetch import tell_of_reading
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.reports import advise
from rp2_utils.run.loop import JobLoop, ThisThread
from rp2_utils.steps.document_keys import (
    EntriesByKey,
    Hashes,
    KeyColumns,
    hashes_of,
    url_hashes,
    utf8_of,
)
from rp2_utils.steps.entries import DIGEST, DOMAIN, ID, PREFIX, URL, Entries
from rp2_utils.steps.entry import KINDS
from rp2_utils.steps.exclude import TEXTS, Exclude, NamedTexts, exclusion_in, hits_of
from rp2_utils.steps.excluded_builds import ExcludedBuild
from rp2_utils.steps.key_sets import KeySet
from rp2_utils.steps.remembered import UNCOMPARED, Remembered
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Store
from rp2_utils.stored.codec import version_of
from rp2_utils.stored.records import RememberedFile, ShardLook
from rp2_utils.timing import pass_named

# The hashes of some digests, and for each the number of an entry that names it.
Found = tuple[Hashes, Ints]
# The shards that could not be read. One that is listed as missing has no error.
Unread = dict[Shard, FileError | None]
_NO_SKIPPING = (
    "run `rp2 find LIST --on-error skip` and exclude its output in place of the list. With the "
    "list itself this shard cannot be skipped: the copies of a text that it names there would stay"
)
_LOOKING = pass_named("look")
log = logging.getLogger("rp2_utils")


def refuse_urls(reader: Reader, job: str) -> None:
    """For a job that reads only part of its selection, which a look would read whole."""
    exclusion = exclusion_in(reader.steps)
    if exclusion and URL in exclusion.kinds and not isinstance(reader.origin, ExportOrigin):
        raise UsageError(
            f"exclude: a URL names a text, and only a look at every selected document can tell its "
            f"copies. {job} does not read them all. Run `rp2 find LIST > DIGESTS` with this source "
            "and these selectors, and exclude DIGESTS in place of the URLs. Or, to drop pages by "
            "address alone, as a block list does, give the list as a recipe's block_file."
        )


def after_look(
    reader: Reader,
    loop: JobLoop | None = None,
    dest: Store | None = None,
    within: Selection | None = None,
    may_skip: bool = False,
    for_near_dedupe: bool = False,
) -> Reader:
    """The reader, with an exclusion that knows which digests its lists and builds name.

    The result is kept in `dest`, or else in the cache. URLs are looked for `within` some shards,
    which by default are all that are selected, and always in all of a pool. A shard that cannot be
    read stops the job even under `on_error="skip"`, unless the caller says that it `may_skip`.
    """
    if not (exclusion := exclusion_in(reader.steps)):
        return reader
    loop = loop or JobLoop(ThisThread(), reader.options.progress)
    look = _Look(reader, exclusion, loop, dest, may_skip, for_near_dedupe)
    done = replace(exclusion, named=look.run(within or reader.selection))
    return replace(reader, steps=tuple(done if one is exclusion else one for one in reader.steps))


def numbers_of(entries: Entries, *kinds: str) -> Ints:
    """The numbers of the entries of these kinds, in order."""
    return np.flatnonzero(np.isin(entries.codes, list(map(KINDS.index, kinds))))


def hashed_hits(entries: Entries, keys: pa.RecordBatch) -> list[tuple[int, int]]:
    """The `hits` of a ShardLook, among these documents."""
    hits = hits_of(entries, keys)
    names = arrays.strings([name for _, name in hits])
    digests = keys.column("digest").take(arrays.integers([position for position, _ in hits]))
    return list(zip(hashes_of(names).tolist(), hashes_of(digests).tolist(), strict=True))


def by_number(entries: Entries, hits: list[tuple[int, int]]) -> Found:
    names, digests = np.array(hits, np.uint64).reshape(-1, 2).T
    by_name = EntriesByKey.of([(names, np.arange(len(names)))])
    numbers, places = by_name.matches(hashes_of(entries.names if hits else entries.names[:0]))
    return digests[places], numbers


def hidden_by_masks(entries: Entries) -> Ints:
    """The numbers of the sites that a mask may have taken out of a URL: prefixes, and IP hosts."""
    import pyarrow.compute as pc

    is_address = arrays.as_mask(pc.match_substring_regex(entries.names, r"^[\d.]+$|^\["))
    domains = np.intersect1d(numbers_of(entries, DOMAIN), np.flatnonzero(is_address))
    return np.union1d(numbers_of(entries, PREFIX), domains)


@dataclass(frozen=True)
class _Look:
    reader: Reader
    exclusion: Exclude
    loop: JobLoop
    dest: Store | None
    may_skip: bool
    for_near_dedupe: bool

    @cached_property
    def _pool(self) -> Remembered | None:
        origin = self.reader.origin
        return (
            Remembered.of(origin, self.for_near_dedupe)
            if isinstance(origin, ExportOrigin)
            else None
        )

    @property
    def _knows_corpus_digests(self) -> bool:
        return not self._pool or self._pool.index.knows_digests

    @property
    def _has_clusters_by_snapshot(self) -> bool:
        """Whether this job, or one that made its source, near-deduplicates each snapshot alone."""
        source = self.reader.origin.manifest
        earlier = (stage.settings for stage in (source.lineage if source else ()))
        is_here = self.for_near_dedupe and bool(self.reader.options.within)
        return is_here or any(one and one.similarity and one.within for one in earlier)

    def run(self, within: Selection) -> NamedTexts:
        linked = tuple(self._linked_to_builds())
        if self._has_clusters_by_snapshot and self.exclusion.takes_copies:
            log.warning(
                "Near-dedupe compares rows only within each snapshot here, so a near-copy of an "
                "excluded text may stay in a snapshot that has no exact copy of it. A digest, or "
                "a URL or id that was found, is reported as unknown if it has no hit. To exclude "
                "the near-copies too, run near-dedupe on a mirror with this exclusion and without "
                "--within, in a new DEST."
            )
        if not (entries := self.exclusion.entries):
            return NamedTexts(linked=linked)
        if DIGEST in entries.kinds and not self._knows_corpus_digests:
            raise UsageError(
                f"exclude: a list names documents by digest, and the export {self._label} neither "
                "holds nor remembers digests. Use the export's own source, or export again."
            )
        numbers = {kind: numbers_of(entries, kind) for kind in TEXTS}
        names = {kind: entries.names.take(arrays.numbers(numbers[kind])) for kind in TEXTS}
        id_shards = _shards_of(names[ID])
        origin = self.reader.origin
        for_urls = origin.shards if isinstance(origin, ExportOrigin) else within
        shards = Selection.of(
            chain(map(Shard.at, np.unique(id_shards).tolist()), for_urls if len(names[URL]) else ())
        )
        found, unread = self._in_documents(entries, shards, within)
        if self._pool:
            found += self._in_remembered(self._pool, numbers, names)
        located = np.concatenate([np.empty(0, np.int64), *(piece[1] for piece in found)])
        digests = EntriesByKey.of([*found, (hashes_of(names[DIGEST]), numbers[DIGEST])])
        has_gaps = any(shard in for_urls for shard in unread)
        if has_gaps:
            log.warning(
                "The look for a list's URLs and ids skipped some shards, so copies of the texts "
                "that it names there stay in the result. Run again when those can be read."
            )
        unjudged = self._unjudged(entries, numbers, id_shards, unread, has_gaps, located)
        if self._pool:
            digests = self._with_links(self._pool, digests)
            if len(uncompared := digests.matches(hashes_of(arrays.strings([UNCOMPARED])))[1]):
                self._warn_of_uncompared(f"{len(uncompared):,} of the entries")
                unjudged = np.union1d(unjudged, uncompared)
        if self._has_clusters_by_snapshot:
            unjudged = np.union1d(unjudged, digests.entries)
        skipped = {shard: error for shard, error in unread.items() if error and shard in within}
        has_gaps = has_gaps or within is not self.reader.selection
        has_clusters = bool(self._pool and self._pool.index.has_clusters)
        return NamedTexts(digests, linked, has_gaps, unjudged, skipped, has_clusters)

    @property
    def _label(self) -> str:
        return self.reader.source.label

    def _linked_to_builds(self) -> Iterator[KeySet]:
        for build in self.exclusion.builds:
            can_compare = self._knows_corpus_digests
            if not build.has_corpus_digests:
                can_compare = build.offers("digest") and self.exclusion.columns.digest == TEXT
            if not can_compare:
                log.warning(
                    "The build %s and the source have no digests in common, so its documents are "
                    "excluded by id, and their copies stay. To exclude those too, make the build "
                    "again, with digest or meta among its columns and those of its source.",
                    build.store.label,
                )
            elif not build.has_corpus_digests and self._may_differ_in_text(build):
                log.warning(
                    "The build %s and the source are compared by text, which a mask or a step may "
                    "have changed in one of them, so copies of such texts stay. To exclude those "
                    "too, use the build's own source, or pools with digest among their columns.",
                    build.store.label,
                )
            elif self._pool and self._pool.index.has_clusters and not self._pool.index.is_whole:
                log.warning(
                    "%s does not remember its clusters, so near-copies of the documents of %s may "
                    "stay. To exclude those too, make the pool again in a new DEST.",
                    *(self._label, build.store.label),
                )
            pool = self._pool if build.offers("digest") else None
            if pool and (linked := pool.standing_for(build.index)):
                if linked.holds(arrays.strings([UNCOMPARED]))[0]:  # this also prepares it
                    self._warn_of_uncompared(build.store.label)
                yield linked

    def _may_differ_in_text(self, build: ExcludedBuild) -> bool:
        """The build's own source has the same texts, and an export of that remembers them."""
        if not isinstance(origin := self.reader.origin, ExportOrigin):
            return False
        stages = [one.settings for one in origin.head.lineage]
        if build.source_settings in stages[-2:]:
            return False
        return build.source_may_be_edited or origin.head.may_have_edited_text

    def _warn_of_uncompared(self, naming: str) -> None:
        log.warning(
            "%s dropped documents of %s before near-dedupe, so their near-copies may stay, and "
            "an entry with no hit is reported as unknown. To exclude those too, run near-dedupe "
            "with this exclusion and the filter on an unfiltered source, in a new DEST.",
            *(self._label, naming),
        )

    def _in_documents(
        self, entries: Entries, shards: Selection, within: Selection
    ) -> tuple[list[Found], Unread]:
        """What the URLs and ids name in these shards, and the shards that could not be read."""
        if not (located := entries.only(URL, ID)):
            return [], {}
        if isinstance(origin := self.reader.origin, ExportOrigin):
            shards = Selection.of(filter(origin.shards.__contains__, shards))
        offered, kinds = KeyColumns.of(origin), located.kinds
        columns = KeyColumns(
            offered.doc_id if ID in kinds else None,
            offered.url if URL in kinds else None,
            offered.digest,
        )
        reader = replace(self.reader, selection=shards, steps=(), columns=tuple(columns.needed))
        bases, hits, unread = ShardBases(reader), list[tuple[int, int]](), Unread()

        def is_left(shard: Shard) -> bool:
            if (earlier := kept.get(shard)) and can_reuse(earlier.record, bases.of(shard), None):
                hits.extend(earlier.hits)
                return False
            return True

        def record(shard: Shard, outcome: Outcome[list[tuple[int, int]]]) -> None:
            # A source need not have the shards that are not selected.
            is_absent = isinstance(outcome.error, MissingFileError) and shard not in within
            if outcome.error and not (is_absent or self.may_skip):
                raise outcome.error.with_cure(_NO_SKIPPING)
            if outcome.error or not outcome.inputs:
                unread[shard] = outcome.error
                return
            hits.extend(outcome.value or ())
            made = bases.record(bases.of(shard), Outcome([], outcome.tally, None, outcome.inputs))
            kept.put(shard, ShardLook(structs.replace(made, tally=None), outcome.value or []))

        kept = self._kept(located)
        if left := Selection.of(filter(is_left, shards)):
            self._tell_of_reading(left, URL in kinds)
            tell_of_reading(reader, counts_of(left), note=" to look for what a list names")
            task = _ShardReading(reader, columns, located, within)
            with kept, self.loop.progress("look", len(left)) as progress:
                progress.leaves_a_line = False
                self.loop.run(task, left, record, progress, prefetcher=reader, part=_LOOKING)
        return [by_number(entries, hits)], unread

    def _kept(self, located: Entries) -> Ledger[ShardLook]:
        store, share = self.dest, RankShare.of(self.reader.options.running)
        if store is None:
            folder = (
                cache_folder().absolute()
                / f"looked-{version_of(ShardLook)}"
                / digest_of(self._label)
            )
            store, share = Folder.at(folder), RankShare()
        return Ledger(store, f"looked/{located.digest()}", share, ShardLook)

    def _tell_of_reading(self, shards: Selection, has_urls: bool) -> None:
        if not self._pool:
            advise(
                "To find the copies of what a list names by %s, the documents of %s shard(s) are "
                "read first: about %s GB by the corpus's averages. A rerun keeps the result.",
                *("URL" if has_urls else "id", f"{len(shards):,}"),
                f"{bytes_of(DOCUMENTS, counts_of(shards)) / 1e9:,.2f}",
            )

    def _each_file(
        self, pool: Remembered, task: Callable[[RememberedFile], list[Found]]
    ) -> list[Found]:
        found: list[Found] = []
        self.loop.run(task, pool.index.files, lambda _, more: found.extend(more), part=_LOOKING)
        return found

    def _in_remembered(
        self, pool: Remembered, numbers: dict[str, Ints], names: dict[str, pa.Array]
    ) -> list[Found]:
        if not pool.index.files or not (len(names[URL]) or len(names[ID])):
            return []
        urls = EntriesByKey.of([(url_hashes(names[URL]), numbers[URL])])
        ids = EntriesByKey.of([(hashes_of(names[ID]), numbers[ID])])
        return self._each_file(pool, partial(_remembered_among, pool, urls, ids))

    def _with_links(self, pool: Remembered, digests: EntriesByKey) -> EntriesByKey:
        for _ in range(pool.links if digests else 0):
            more = self._each_file(pool, partial(_linked_to, pool, digests))
            digests = EntriesByKey.of([(digests.hashes, digests.entries), *more])
        return digests

    def _unjudged(
        self,
        entries: Entries,
        numbers: dict[str, Ints],
        id_shards: Ints,
        unread: Unread,
        has_gaps: bool,
        located: Ints,
    ) -> Ints:
        """The entries that may name a text in the selection, though the look found none."""
        index, unjudged = self._pool and self._pool.index, [np.empty(0, np.int64)]

        def add(numbers: Ints, cause: str, cure: str) -> None:
            if len(numbers := np.setdiff1d(numbers, np.concatenate([located, *unjudged]))):
                unjudged.append(numbers)
                log.warning(
                    "%s, so if %s of the entries have no hit, their text may still be there. They "
                    "are then reported as unknown. %s",
                    *(cause, f"{len(numbers):,}", cure),
                )

        on_a_mirror = "Run `rp2 find` with the list on a mirror, and exclude its output as well."
        anew = "Make the pool again in a new DEST."
        if not self._knows_corpus_digests:  # it refuses the digests that `rp2 find` gives
            on_a_mirror = anew
        if index and not index.is_whole:
            kinds = TEXTS if index.has_clusters else (URL, ID)
            add(
                np.concatenate([numbers[kind] for kind in kinds]),
                f"{self._label} does not remember the rows that it left out or masked",
                anew if index.has_clusters else on_a_mirror,
            )
        if has_gaps:
            add(numbers[URL], "Some shards were not read", "Mend their files.")
        lacking = [shard.ordinal for shard in unread]
        if index:
            known = Selection(index.shards)
            lacking += [n for n in np.unique(id_shards).tolist() if Shard.at(n) not in known]
        cause = f"Some ids are of shards that were not read from {self._label}"
        add(numbers[ID][np.isin(id_shards, lacking)], cause, on_a_mirror)
        if index and index.has_masks:
            cause = f"A mask may have changed URLs in {self._label}"
            add(hidden_by_masks(entries), cause, on_a_mirror)
        return np.sort(np.concatenate(unjudged))


@dataclass(frozen=True)
class _ShardReading:
    """The task that a worker runs for a shard. Its value is the `hits` of a ShardLook."""

    reader: Reader
    columns: KeyColumns
    entries: Entries
    selected: Selection

    def __call__(self, shard: Shard) -> Outcome[list[tuple[int, int]]]:
        try:
            return self.reader.read_rows(shard, self._hits_in)
        except MissingFileError as error:
            if shard in self.selected:
                raise
            return Outcome(None, Tally(), error.with_traceback(None))

    def _hits_in(self, blocks: Iterator[Rows], _: Tally) -> list[tuple[int, int]]:
        batches = map(self.columns.keys_of, blocks)
        return [hit for keys in batches for hit in hashed_hits(self.entries, keys)]


def _shards_of(ids: pa.Array) -> Ints:
    """The ordinal of each id's shard."""

    @cache
    def ordinal(tag: bytes) -> int:
        shard = Shard.named(tag.decode())
        assert shard
        return shard.ordinal

    return np.fromiter((ordinal(one.rpartition(b"/")[0]) for one in utf8_of(ids)), np.int64)


def _remembered_among(
    pool: Remembered, urls: EntriesByKey, ids: EntriesByKey, entry: RememberedFile
) -> list[Found]:
    found, prefix = [], Shard.at(entry.ordinal).id_prefix.encode()
    for rows in pool.rows_in(entry):
        for name, wanted in (("url_hash", urls), (ROW, ids)):
            if not wanted:
                continue
            places = np.flatnonzero(arrays.is_valid(rows.column(name)))
            values = arrays.as_numpy(rows.column(name), np.uint64)[places]
            if name == ROW:
                values = hashes_of(arrays.encoded([b"%b%d" % (prefix, n) for n in values.tolist()]))
            positions, numbers = wanted.matches(values)
            digests = rows.column("digest").take(arrays.numbers(places[positions]))
            found.append((hashes_of(digests), numbers))
    return found


def _linked_to(pool: Remembered, digests: EntriesByKey, entry: RememberedFile) -> list[Found]:
    found = []
    for sources, targets in pool.links_in(entry):
        positions, numbers = digests.matches(hashes_of(sources))
        found.append((hashes_of(targets.take(arrays.numbers(positions))), numbers))
    return found
