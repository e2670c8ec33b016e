"""`rp2 find`: the documents of a mirror, an export or a build that a list names."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import REAL_URL
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.place import Holds, open_place
from rp2_utils.dest.records import Totals
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read import arrays
from rp2_utils.read.large_fetch import tell_of_reading
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.read.selection import check_matched, listed_shards, refuse_whole_corpus
from rp2_utils.reports import NO_HIT_CAVEAT, FindReport, FoundDocument
from rp2_utils.run.loop import job_loop
from rp2_utils.steps.document_keys import CORPUS_DIGEST, EntriesByKey, KeyColumns, hashes_of
from rp2_utils.steps.entries import DIGEST, ID, SITES, URL, Entries
from rp2_utils.steps.exclude import Exclude, ListSize, NamedTexts, exclusion_in
from rp2_utils.steps.excluded_builds import ExcludedBuild
from rp2_utils.steps.find_output import FindOutput
from rp2_utils.steps.pipeline import open_reader
from rp2_utils.storage.locate import source_of
from rp2_utils.storage.manifests import finished_build, has_manifest
from rp2_utils.storage.source import Store
from rp2_utils.stored.manifests import BuildManifest
from rp2_utils.timing import READING, charged, pass_named, timed
from rp2_utils.work.look import after_look, by_number, hashed_hits, hidden_by_masks, numbers_of

_MATCHING = pass_named("matching")
log = logging.getLogger("rp2_utils")


@timed
def find(entries: object, options: Options) -> FindReport:
    if not (lists := Options.parse({"exclude": entries}, ["exclude"]).exclude):
        raise UsageError("find needs a list. Give the path of a file with an entry on each line.")
    options = replace(options, exclude=lists)
    refuse_whole_corpus(options)
    source = source_of(options.chosen_source)
    if isinstance(source, Store) and (manifest := _build_in(source)):
        exclusion, documents, totals = _in_build(source, manifest, options)
    else:
        exclusion, documents, totals = _in_shards(open_reader(options))
    fields = totals.finish(ListSize.of([exclusion]))
    report = FindReport(
        source=source.label,
        documents=documents,
        hits=fields["excluded"],
        has_clusters=bool(exclusion.named and exclusion.named.has_clusters),
        **{
            name: fields[name]
            for name in ("shards", "failed", "entries_without_hits", "entries_unknown")
        },
    )
    log.warning(
        "%s: found %s document(s) in %s shard(s). Entries with no hit: %s. Unknown: %s.",
        report.source,
        *(f"{n:,}" for n in (len(documents), report.shards, report.entries_without_hits)),
        f"{report.entries_unknown:,}",
    )
    if report.entries_without_hits and URL in exclusion.kinds:
        log.warning("%s", NO_HIT_CAVEAT)
    return report


def _build_in(store: Store) -> BuildManifest | None:
    is_build = has_manifest(store) and open_place(store).holds is Holds.BUILD
    return finished_build(store) if is_build else None


def _documents_among(
    keys: pa.RecordBatch, exclusion: Exclude, shard: Shard | None, tally: Tally
) -> Iterator[FoundDocument]:
    verdict = exclusion.judge(keys, shard)
    verdict.count_hits(tally)
    positions = np.flatnonzero(verdict.is_named | verdict.is_copy)
    rows = keys.take(arrays.numbers(positions)).to_pylist()
    for row, is_copy in zip(rows, verdict.is_copy[positions].tolist(), strict=True):
        digest = row["digest"] if (row["digest"] or "").startswith(CORPUS_DIGEST) else None
        yield FoundDocument(digest, row["doc_id"], row["url"], is_copy)


def _in_shards(reader: Reader) -> tuple[Exclude, list[FoundDocument], Totals]:
    columns = KeyColumns.of(reader.origin)
    # A line of the output is a digest or an id.
    needed = [*columns.needed, "digest" if reader.origin.offers("digest") else "doc_id"]
    reader = replace(reader, columns=tuple(dict.fromkeys(needed)))
    reader.announce()
    found: dict[Shard, list[FoundDocument]] = {}
    totals = Totals()

    def record(shard: Shard, outcome: Outcome[list[FoundDocument]]) -> None:
        totals.add(shard, outcome)
        if outcome.value:
            found[shard] = outcome.value

    with job_loop(reader.options.running) as loop:
        loop.check_workers_see(reader.source)
        exclusion = exclusion_in(after_look(reader, loop, may_skip=True).steps)
        assert exclusion and exclusion.named
        skipped = exclusion.named.skipped
        for shard, error in skipped.items():
            record(shard, Outcome(None, Tally(), error))
        left = Selection.of(shard for shard in reader.selection if shard not in skipped)
        reader = replace(reader, steps=(), selection=left)
        tell_of_reading(reader)
        with loop.progress("find", len(reader.selection)) as progress:
            task = partial(_in_shard, reader, columns, exclusion)
            loop.run(task, reader.selection, record, progress, prefetcher=reader, part=_MATCHING)
    in_order = sorted(found, key=lambda shard: shard.ordinal)
    return exclusion, [one for shard in in_order for one in found[shard]], totals


def _in_shard(
    reader: Reader, columns: KeyColumns, exclusion: Exclude, shard: Shard
) -> Outcome[list[FoundDocument]]:
    def consume(blocks: Iterator[Rows], tally: Tally) -> list[FoundDocument]:
        batches = map(columns.keys_of, blocks)
        found = [one for keys in batches for one in _documents_among(keys, exclusion, shard, tally)]
        return found if columns.url == REAL_URL else [replace(one, url=None) for one in found]

    return reader.read_rows(shard, consume)


def _in_build(
    store: Store, manifest: BuildManifest, options: Options
) -> tuple[Exclude, list[FoundDocument], Totals]:
    """Two passes over its ids: for the digests of what is named, and for all that have them."""
    build, exclusion = ExcludedBuild.of(store, manifest), Exclude.of(options, None)
    exclusion, settled = _for_build(exclusion, build, manifest, options)
    selection = Selection.of(filter(options.selector(), build.shards))
    if options.listing:
        listed = listed_shards(options.listing, options.network)
        selection = Selection.of(filter(selection.__contains__, listed))
    check_matched(selection, options, f"the build {store.label}")
    named, totals = NamedTexts(), Totals(shards=len(selection))
    documents: dict[str, list[FoundDocument]] = {}

    def record(path: str, result: tuple[list[FoundDocument], Tally]) -> None:
        documents[path] = result[0]
        totals.tally.add(result[1])

    with job_loop(options.running) as loop:
        loop.check_workers_see(store)
        if entries := exclusion.entries:
            hits: list[tuple[int, int]] = []
            if located := entries.only(URL, ID):
                task = partial(_hits_in_file, build, located)
                loop.run(
                    task,
                    build.files,
                    lambda _, more: hits.extend(more),
                    part=_MATCHING,
                    name_of=str,
                )
            named = _named_in_build(build, manifest, entries, hits, settled)
        exclusion = replace(exclusion, named=named)
        exclusion.prepare()
        with loop.progress("find", len(build.files), "file") as progress:
            finding = partial(_in_file, build, exclusion, selection)
            loop.run(finding, build.files, record, progress, part=_MATCHING, name_of=str)
    once = {one.doc_id: one for path in build.files for one in documents[path]}  # despite `copies`
    return exclusion, list(once.values()), totals


def _for_build(
    exclusion: Exclude, build: ExcludedBuild, manifest: BuildManifest, options: Options
) -> tuple[Exclude, set[str]]:
    """The exclusion to look with, and the kinds of entry whose text the build can show it lacks.

    A build remembers nothing, so only `rp2 find` on its source can tell the survivor of a cluster
    or, if the build has no digests, the ids of a text's copies.
    """
    has_clusters = manifest.may_have_clusters
    outputs = [FindOutput.at(Path(given)) for given in options.exclude]
    usable = [one for one in outputs if one and (one.has_clusters or not has_clusters)]
    is_from_find = len(usable) == len(outputs)
    if build.has_corpus_digests:
        return exclusion, {DIGEST} if is_from_find or not has_clusters else set()
    if is_from_find and all(ids := [one.by_id() for one in usable]):
        return replace(exclusion, entries=Entries.joined([*filter(None, ids)]), sites=None), {ID}
    return exclusion, set()


def _keys_in(build: ExcludedBuild, path: str) -> Iterator[pa.RecordBatch]:
    """In a build with no digests, a document's id stands for its text."""
    for keys in charged(READING, build.keys_in(path, ("doc_id", "url", "digest"))):
        place = keys.schema.get_field_index("digest")
        has_digests = build.offers("digest")
        yield keys if has_digests else keys.set_column(place, "digest", keys.column("doc_id"))


def _hits_in_file(build: ExcludedBuild, entries: Entries, path: str) -> list[tuple[int, int]]:
    return [hit for keys in _keys_in(build, path) for hit in hashed_hits(entries, keys)]


def _in_file(
    build: ExcludedBuild, exclusion: Exclude, selection: Selection, path: str
) -> tuple[list[FoundDocument], Tally]:
    tally, documents = Tally(), list[FoundDocument]()
    prefixes = {shard.id_prefix for shard in selection}
    for keys in _keys_in(build, path):
        if len(selection) < len(build.shards):
            ids = keys.column("doc_id").to_pylist()
            is_selected = np.array([one.rstrip("0123456789") in prefixes for one in ids])
            keys = keys.filter(arrays.booleans(is_selected))
        documents += _documents_among(keys, exclusion, None, tally)
    return documents, tally


def _named_in_build(
    build: ExcludedBuild,
    manifest: BuildManifest,
    entries: Entries,
    hits: list[tuple[int, int]],
    settled: set[str],
) -> NamedTexts:
    found, listed = by_number(entries, hits), numbers_of(entries, DIGEST)
    digests = hashes_of(entries.names.take(arrays.numbers(listed)))
    # A build does not remember what it left out, so the text of such a page may be in it.
    kinds = {URL, ID, DIGEST} - settled
    source_columns = manifest.parent.settings.columns if manifest.parent else ["url"]
    has_urls = build.offers("url") and not {"url", "meta"}.isdisjoint(source_columns)
    unjudged = numbers_of(entries, *kinds, *([] if has_urls else SITES))
    if manifest.may_have_masks:
        unjudged = np.union1d(unjudged, hidden_by_masks(entries))
    if len(unjudged := np.setdiff1d(unjudged, found[1])):
        log.warning(
            "%s cannot show that the text of %s of the entries is not in it, so those with no hit "
            "are reported as unknown. Run `rp2 find` with the list on the build's source, and then "
            "with its output on the build.",
            *(build.store.label, f"{len(unjudged):,}"),
        )
    return NamedTexts(EntriesByKey.of([found, (digests, listed)]), unjudged=unjudged)
