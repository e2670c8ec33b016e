"""Dedupe across shards, in two passes.

The first pass stages each shard's rows and their fingerprints in a work folder, and finds the
copies. The second replays the staged rows that survive. Every file is thus transferred once, and a
row is dropped only in favour of a copy that is already on disk. `graph` explains nodes and keys,
the numbers that stand for documents.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import BANDS, DOCUMENTS, DUPLICATES, SIGNALS, Shard, bands_column
from rp2_utils.dest.records import entry_of, outcome_of
from rp2_utils.digests import digest_of
from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.exports.graph import (
    Clusters,
    cluster,
    ids_of,
    link,
    nodes_of,
    part_of,
    rename_and_swap,
    rows_in,
    to_nodes,
)
from rp2_utils.exports.remembering import Remembering
from rp2_utils.exports.sorted_runs import (
    RunFile,
    SortedRuns,
    Table,
    Workspace,
    blocks,
    rows_within,
    write_run,
)
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, as_numpy, bytes_of, schema_of
from rp2_utils.read.large_fetch import tell_of_reading
from rp2_utils.read.reader import Batches, Reader
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.run.loop import JobLoop
from rp2_utils.steps.compute import DIFFERENT, ComputeBands
from rp2_utils.steps.document_keys import KEYS, EntriesByKey, KeyColumns, text_digests
from rp2_utils.steps.exclude import A_BUILD, EXCLUDED_COPY, Exclude, Verdict, exclusion_in
from rp2_utils.steps.recipe import DUPLICATE, EXCLUDED, NEAR_DUPLICATE
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.retry import Watcher
from rp2_utils.stored.records import FileEntry, Record
from rp2_utils.timing import READING, charged, pass_named
from rp2_utils.work.staging import (
    Notes,
    Stager,
    Stages,
    Staging,
    batch_writer,
    batches_in,
    digest_of_files,
    rows_path,
)

# The two kinds of fingerprint: of a text's digest, and of a minhash band. Each names a folder.
DIGESTS, BAND_RECORDS = "digests", "bands"
_KEYS, _KEPT, _MARKS = "keys", "kept", "marks"
# No document has this key.
_EXCLUDED = np.uint64(2**64 - 1)
# A mark is a band record of a named row that a step dropped. In place of a node it has this plus
# its entry's number, which is above every node, so that it is never the best of a band.
_MARK = (0xFFFFFFFF << 32) - A_BUILD
_NO_RECORDS = np.empty((3, 0), np.uint64)

T = TypeVar("T")
NO_PAIRS = SortedRuns((), 2)


@dataclass(frozen=True)
class Survivors:
    """The second pass: a ShardReader that gives the staged rows, without the dropped copies.

    Which copies survive depends on the shards that were missing or `skipped`, and on the source's
    files, which `inputs_digest` covers.
    """

    stager: Stager
    schema: pa.Schema
    skipped: Selection
    inputs_digest: str
    copies: SortedRuns  # (a dropped document's key, a better copy's key)
    clusters: Clusters | None
    # Applied after the comparison, so that leaving a document out does not bring in its copy.
    exclusion: Exclude | None
    # (a survivor's key, the number of an entry that names the text of one of its near-duplicates)
    named_clusters: SortedRuns
    # With a list: `clusters.members`, with _EXCLUDED in place of each survivor that is excluded.
    members_left: SortedRuns | None

    def read(
        self, shard: Shard, consume: Callable[[Batches], T], watcher: Watcher | None = None
    ) -> Outcome[T]:
        staged = outcome_of(self.stager.record_of(shard))
        value = (
            None if staged.error else consume(charged(READING, self._batches(shard, staged.tally)))
        )
        return Outcome(value, staged.tally, staged.error, staged.inputs)

    def _batches(self, shard: Shard, tally: Tally) -> Batches:
        part, clusters = part_of(shard), self.clusters or Clusters(NO_PAIRS, NO_PAIRS)
        copies, members = (rows_in(runs.read(part)[0]) for runs in (self.copies, clusters.members))
        tally.dropped.update({DUPLICATE: len(copies), NEAR_DUPLICATE: len(members)})
        beaten, size_of = np.concatenate([copies, members]), self.sizes(shard)
        keys = _keys_of(self.stager.folder, shard) if self.exclusion else None
        named = self.named_clusters.read(part)
        for batch in batches_in(self.stager.folder, rows_path(shard)):
            batch = batch.filter(arrays.booleans(~np.isin(_numbers(batch), beaten)))
            if self.exclusion and (numbers := _numbers(batch)).size:
                verdict = _verdict(self.exclusion, _keys_at(keys, numbers), named, shard)
                verdict.count_hits(tally)
                tally.dropped[EXCLUDED] += int(verdict.is_named.sum())
                tally.dropped[EXCLUDED_COPY] += int(verdict.is_copy.sum())
                batch = batch.filter(arrays.booleans(~(verdict.is_named | verdict.is_copy)))
            sizes = [size_of.get(row, 1) for row in _numbers(batch).tolist()]
            if self.clusters:
                tally.cluster_sizes.update(sizes)
            if sizes:
                columns = [
                    arrays.integers(sizes) if name == CLUSTER_SIZE else batch.column(name)
                    for name in self.schema.names
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def keys(self, shard: Shard) -> list[pa.RecordBatch] | None:
        """Those of all the rows that the source had. None if they were not staged."""
        path, staged = _keys_path(shard), self.stager.record_of(shard).files or ()
        has_keys = any(entry.path == path for entry in staged)
        return list(batches_in(self.stager.folder, path)) if has_keys else None

    def uncompared(self, shard: Shard, keys: list[pa.RecordBatch]) -> Ints:
        """The rows that a step dropped before near-dedupe, and whose near-copies may be left."""
        if not (self.clusters and keys and outcome_of(self.stager.record_of(shard)).tally.dropped):
            return np.empty(0, np.int64)
        read = arrays.joined(keys)
        settled = list(map(_numbers, batches_in(self.stager.folder, rows_path(shard))))
        if self.exclusion:
            settled.append(_numbers(read)[self.exclusion.texts_among(read, shard)[0]])
        return np.setdiff1d(_numbers(read), np.concatenate([np.empty(0, np.int64), *settled]))

    def sizes(self, shard: Shard) -> dict[int, int]:
        """The size of each cluster above 1 that has its survivor in the shard, by that row."""
        keys, counts = (self.clusters.sizes if self.clusters else NO_PAIRS).read(part_of(shard))
        return dict(sorted(zip(rows_in(keys).tolist(), counts.tolist(), strict=True)))

    def survivor_ids(self, shard: Shard) -> dict[int, str]:
        """For each row that the shard loses as a near-duplicate, in order, its survivor's id."""
        assert self.clusters
        pairs = to_nodes(self.clusters.members.read(part_of(shard)))
        members, survivors = pairs[:, np.argsort(pairs[0])]
        return dict(zip(rows_in(members).tolist(), ids_of(survivors), strict=True))

    def not_excluded(self, shard: Shard, survivors: dict[int, str]) -> dict[int, str]:
        """`survivor_ids` without the pairs that have an excluded id, which must stay private."""
        if not (survivors and self.exclusion and self.members_left):
            return survivors
        members, theirs = self.members_left.read(part_of(shard))
        rows = np.array(list(survivors), np.int64)
        verdict = self.exclusion.judge(_keys_at(_keys_of(self.stager.folder, shard), rows), shard)
        is_hidden = verdict.is_named | verdict.is_copy
        is_hidden |= np.isin(rows, rows_in(members[theirs == _EXCLUDED]))
        return {row: survivors[row] for row in rows[~is_hidden].tolist()}


def _verdict(exclusion: Exclude, keys: pa.RecordBatch, named: Table, shard: Shard) -> Verdict:
    """On some survivors. `named` is the shard's part of `Survivors.named_clusters`."""
    numbers = _numbers(keys)
    is_here = np.isin(rows_in(named[0]), numbers)
    positions = numbers.searchsorted(rows_in(named[0][is_here]))
    return exclusion.judge(keys, shard, (positions, named[1][is_here].view(np.int64)))


def _excluded_survivors(
    exclusion: Exclude, sizes: SortedRuns, named: SortedRuns, folder: Folder, shard: Shard
) -> list[Table]:
    """(a survivor's key, _EXCLUDED), for the shard's excluded survivors of near-duplicates."""
    leaders = sizes.read(part := part_of(shard))[0]
    if not len(leaders := leaders[rows_in(leaders).argsort()]):
        return []
    keys = _keys_at(_keys_of(folder, shard), rows_in(leaders))
    verdict = _verdict(exclusion, keys, named.read(part), shard)
    excluded = leaders[verdict.is_named | verdict.is_copy]
    return [np.stack([excluded, np.full_like(excluded, _EXCLUDED)])]


def _keys_path(shard: Shard) -> str:
    return f"keys/{shard.tag}.arrow"


def _keys_of(folder: Folder, shard: Shard) -> pa.RecordBatch | None:
    batches = list(batches_in(folder, _keys_path(shard)))
    return arrays.joined(batches) if batches else None


def _keys_at(keys: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
    return keys.take(arrays.numbers(_numbers(keys).searchsorted(rows)))


def _named_clusters(
    exclusion: Exclude, members: SortedRuns, marked: SortedRuns, folder: Folder, shard: Shard
) -> list[Table]:
    """A shard's part of `Survivors.named_clusters`."""
    own, survivors = members.read(part_of(shard))
    named = np.array(marked.read(part_of(shard)))
    if len(own):
        order = own.argsort()
        is_member = np.isin(named[0], own)
        named[0, is_member] = survivors[order[own[order].searchsorted(named[0, is_member])]]
        keys = _keys_at(_keys_of(folder, shard), rows_in(own))
        positions, entries = exclusion.texts_among(keys, shard)
        named = np.hstack([named, np.stack([survivors[positions], entries.view(np.uint64)])])
    return [np.unique(named, axis=1)]


def _marked(bands: SortedRuns, marks: SortedRuns, workspace: Workspace) -> SortedRuns:
    """(a document's key, an entry's number), for each band that the document shares with a mark.

    One document stands for all that have the band. The marks join no clusters.
    """
    if not marks.rows():
        return NO_PAIRS
    edges = link(SortedRuns(bands.files + marks.files, 3), workspace)
    return workspace.for_lookups("marked", workspace.step("marked", _from_marks, edges.files, 2))


def _from_marks(edges: RunFile) -> list[Table]:
    keys = SortedRuns((edges,), 2).read()
    nodes = to_nodes(keys)
    is_mark = nodes >= np.uint64(_MARK + A_BUILD)
    chosen = is_mark[0] & ~is_mark[1]
    return [np.unique(np.stack([keys[1, chosen], nodes[0, chosen] - np.uint64(_MARK)]), axis=1)]


def _numbers(staged: pa.RecordBatch) -> Ints:
    return as_numpy(staged.column(ROW), np.int64)


def find_survivors(
    reader: Reader, similarity: str | None, work: Folder, loop: JobLoop
) -> Survivors:
    """The first pass: stage every shard, and find the rows that are copies.

    Exact copies are dropped under `dedupe="selection"`. With a `similarity`, near-duplicates are
    then dropped from what is left.
    """
    notes = Fingerprints.of(reader, similarity)
    by_digest, exclusion = notes.by_digest, notes.exclusion
    stager = stage_shards(reader, notes, work, loop)
    skipped, inputs, files = set(), hashlib.sha256(), hashlib.sha256()
    for shard in reader.selection:
        record = stager.record_of(shard)
        inputs.update(digest_of({} if record.error else record.inputs).encode())
        files.update(digest_of_files(record.files).encode())
        if record.error:
            skipped.add(shard)
    limit = _limit_in(work, rows_within(reader.options.running))
    history = [files.hexdigest(), *notes.kinds]
    part = pass_named("clustering" if similarity else "comparing")
    workspace = Workspace(Stages(work, f"compare-{limit}", loop, history, part), limit)

    def staged() -> Iterator[Shard]:
        return (shard for shard in reader.selection if shard not in skipped)

    def records(kind: str) -> SortedRuns:
        entries = (
            entry
            for shard in staged()
            for entry in stager.record_of(shard).files or ()
            if entry.path == notes.path(kind, shard)
        )
        return workspace.runs_of(entries, 3)

    copies, clusters, named, left = NO_PAIRS, None, NO_PAIRS, None
    if by_digest:
        exact = workspace.within("exact")
        copies = exact.for_lookups("copies", link(records(DIGESTS), exact))
    if similarity:
        near, bands = workspace.within("near"), records(BAND_RECORDS)
        if copies.files:
            pairs = zip(staged(), bands.files, strict=True)
            bands = near.step("bands", partial(_without_copies, copies), pairs, 3)
        clusters = cluster(bands, near)
        if exclusion and notes.marks:
            excluding = near.within(f"exclude-{digest_of(exclusion.identity(()))}")
            marked = _marked(bands, records(notes.marks), excluding)
            task = partial(_named_clusters, exclusion, clusters.members, marked, work)
            named = excluding.for_lookups("named", excluding.step("named", task, staged(), 2))
        if exclusion and exclusion.entries:
            hiding = near.within(f"hide-{digest_of(exclusion.identity(()))}")
            task = partial(_excluded_survivors, exclusion, clusters.sizes, named, work)
            excluded = hiding.step("excluded", task, staged(), 2)
            by_survivor = rename_and_swap(clusters.members, NO_PAIRS, hiding, "by-survivor")
            left = hiding.for_lookups(
                "left", rename_and_swap(by_survivor, excluded, hiding, "left")
            )
    basis = Selection.of(skipped), inputs.hexdigest()[:16]
    return Survivors(stager, reader.schema, *basis, copies, clusters, exclusion, named, left)


def gaps_digest(reader: Reader, skipped: Iterable[Shard] = ()) -> str:
    """A digest of the shards that are listed as missing, and of those that were skipped.

    If either set changes, other copies may survive.
    """
    index = reader.origin.index
    gaps = (index.gaps(reader.selection, name) for name in (DOCUMENTS, SIGNALS, DUPLICATES))
    listed = {shard.tag: reader.listed(shard) for shards in gaps for shard in shards}
    used = {tag: components for tag, components in listed.items() if components}
    return digest_of([used, sorted(shard.tag for shard in skipped)])


def _limit_in(work: Folder, most: int) -> int:
    """How many rows a task may hold: an earlier run's limit if possible, and otherwise `most`.

    The files of a comparison can be reused only under the limit with which they were made.
    """
    names = (path.name.removeprefix("compare-") for path in work.root.glob("compare-*"))
    limits = [int(name) for name in names if name.isdecimal()]
    # Continuing under a far smaller limit would take longer than starting over.
    return max((limit for limit in limits if most // 4 <= limit <= most), default=most)


def _without_copies(copies: SortedRuns, staged: tuple[Shard, RunFile]) -> list[Table]:
    """A shard's band records, without those of the rows that were dropped as exact copies."""
    records = SortedRuns((staged[1],), 3).read()
    return [records[:, ~np.isin(records[2], to_nodes(copies.read(part_of(staged[0]))[0]))]]


def with_comparison_columns(reader: Reader, similarity: str | None) -> Reader:
    """The reader of the first pass. It has the columns by which rows are compared."""
    columns = [name for name in reader.columns if name != CLUSTER_SIZE] + [ROW]
    if reader.options.dedupe == "selection" or (similarity and reader.origin.offers("digest")):
        columns.append("digest")
    if similarity:
        columns.append(bands_column(similarity))
    if similarity or reader.options.dedupe == "selection":
        exclusion = exclusion_in(reader.steps)
        reader = replace(reader, steps=tuple(one for one in reader.steps if one is not exclusion))
    return reader.with_steps([], columns)


@dataclass(frozen=True)
class Fingerprints(Notes[dict[str, Any]]):
    """A staged shard's (fingerprint, node) records: one sorted file for each kind.

    A further file has the keys of all its rows, to exclude them by and for the pool to remember.
    """

    by_digest: bool
    similarity: str | None
    columns: KeyColumns
    exclusion: Exclude | None
    # The steps that give a row the bands which the source lacks.
    computing: tuple[Step, ...]

    @classmethod
    def of(cls, reader: Reader, similarity: str | None) -> "Fingerprints":
        by_digest, columns = reader.options.dedupe == "selection", KeyColumns.of(reader.origin)
        computing = tuple(step for step in reader.steps if isinstance(step, ComputeBands))
        return cls(by_digest, similarity, columns, exclusion_in(reader.steps), computing)

    @property
    def marks(self) -> str | None:
        """The folder for the bands of named rows that a step drops, if clusters can be named."""
        step = self.exclusion
        if self.similarity and step and (step.takes_copies or step.builds):
            return f"{_MARKS}-{digest_of(step.identity(()))}"
        return None

    @property
    def kinds(self) -> list[str]:
        return [DIGESTS] * self.by_digest + [BAND_RECORDS] * bool(self.similarity)

    def path(self, kind: str, shard: Shard) -> str:
        return f"{kind}/{shard.tag}.u64"

    def paths(self, shard: Shard) -> list[str]:
        runs = (self.path(kind, shard) for kind in filter(None, (*self.kinds, self.marks)))
        # Without an exclusion the keys may be absent, and the pool then only remembers less.
        return [rows_path(shard), *runs, *[_keys_path(shard)] * bool(self.exclusion)]

    @property
    def needs(self) -> list[str]:
        return self.columns.needed

    def of_source(self, rows: Rows) -> list[dict[str, Any]]:
        keys = self.columns.keys_of(rows)
        return [{_KEYS: keys}, *([{_MARKS: self._marks_of(rows, keys)}] if self.marks else [])]

    def _marks_of(self, rows: Rows, keys: pa.RecordBatch) -> Table:
        """(fingerprint, mark, node) for each band of each named row."""
        assert self.exclusion and self.similarity
        positions, entries = self.exclusion.texts_among(keys, rows.shard)
        if not len(positions):
            return np.empty((4, 0), np.uint64)
        by_node = EntriesByKey.of([(nodes_of(rows.shard, rows.numbers[positions]), entries)])
        named = rows.where(np.isin(np.arange(len(rows)), positions))
        for step in self.computing:
            named = step.apply(named, Tally())
        bands = named.column(bands_column(self.similarity))
        records = band_records(rows.shard, named.numbers, bands, BANDS[self.similarity])
        places, numbers = by_node.matches(records[2])
        marks = numbers.view(np.uint64) + np.uint64(_MARK)
        return np.vstack([records[:2, places], marks, records[2, places]])

    def of_batch(self, rows: Rows, batch: pa.RecordBatch, tally: Tally) -> dict[str, Table]:
        records = {_KEPT: nodes_of(rows.shard, rows.numbers)} if self.marks else {}
        if self.by_digest:
            nodes = nodes_of(rows.shard, rows.numbers)
            records[DIGESTS] = np.vstack([fingerprints(rows.column("digest")), nodes])
        if self.similarity:
            column, count = rows.column(bands_column(self.similarity)), BANDS[self.similarity]
            tally.gaps["rows_without_minhash"] += column.null_count
            records[BAND_RECORDS] = band_records(rows.shard, rows.numbers, column, count)
            if not self.by_digest:  # or else no two rows that are compared have the same digest
                both = [records[BAND_RECORDS], _copy_records(rows, count)]
                records[BAND_RECORDS] = np.concatenate(both, axis=1)
        return records

    def save(self, folder: Folder, shard: Shard, notes: list[dict[str, Any]]) -> list[FileEntry]:
        files = [entry_of(folder, rows_path(shard))]
        for kind in self.kinds:
            tables = [_NO_RECORDS, *(one[kind] for one in notes if kind in one)]
            files.append(write_run(folder, self.path(kind, shard), np.concatenate(tables, axis=1)))
        if self.marks:
            kept = np.concatenate([_NO_RECORDS[0], *(one[_KEPT] for one in notes if _KEPT in one)])
            marks = np.hstack(
                [np.empty((4, 0), np.uint64), *(one[_MARKS] for one in notes if _MARKS in one)]
            )
            dropped = marks[:3, ~np.isin(marks[3], kept)]
            files.append(write_run(folder, self.path(self.marks, shard), dropped))
        with folder.scratch() as file:
            with batch_writer(file, KEYS) as writer:
                for keys in (one[_KEYS] for one in notes if _KEYS in one):
                    writer.write_batch(keys)
            folder.put(_keys_path(shard), file)
        return [*files, entry_of(folder, _keys_path(shard))]


def stager_of(reader: Reader, notes: Fingerprints, work: Folder) -> Stager:
    written = Remembering.of(reader, notes.similarity).written_columns
    reader = with_comparison_columns(reader, notes.similarity)
    reader = reader.with_steps([], (*reader.columns, *written))
    bands = notes.similarity and bands_column(notes.similarity)
    schema = schema_of((name for name in reader.columns if name != bands), reader.added)
    return Stager(reader, work, schema, notes)


def tell_of_first_pass(reader: Reader, similarity: str | None, work: Folder) -> None:
    stager = stager_of(reader, Fingerprints.of(reader, similarity), work)
    tell_of_reading(stager.reading, done=lambda: Staging(stager).counts_done(reader.selection))


def stage_shards(reader: Reader, notes: Fingerprints, work: Folder, loop: JobLoop) -> Stager:
    """Stage every shard that is not staged yet."""
    stager, total = stager_of(reader, notes, work), Tally()

    def check(shard: Shard, record: Record | Rp2Error) -> None:
        if isinstance(record, Rp2Error):
            raise record
        total.add(outcome_of(record).tally)
        if total.gaps[DIFFERENT] and total.details["computed"]["minhash"]:
            raise UsageError(
                f"for {total.gaps[DIFFERENT]} row(s) of {reader.source.label}, the "
                "minhash that is computed here is not the published one, so the two cannot be "
                'compared. Pass compute="all" (--compute all) to compute it for every row.'
            )

    with loop.progress("read", len(reader.selection)) as progress:
        Staging(stager).run(loop, reader.selection, check, progress)
    return stager


def band_records(shard: Shard, numbers: Ints, bands: pa.Array, count: int) -> Table:
    """(fingerprint, node) for each band. A row with no signature has none."""
    signed = numbers[np.diff(as_numpy(bands.offsets, np.int32)) > 0]
    values, records = bands.flatten(), np.empty((3, len(signed), count), np.uint64)
    for rows in blocks(len(signed), 1024):
        groups = np.tile(np.arange(count), rows.stop - rows.start)
        prints = fingerprints(values[rows.start * count : rows.stop * count], groups)
        records[:2, rows] = prints.reshape(2, -1, count)
    records[2] = nodes_of(shard, signed)[:, None]
    return records.reshape(3, -1)


def _copy_records(rows: Rows, band: int) -> Table:
    """Each row's digest as one more band, so that copies are joined even if they have no signature.

    Where the source has no digests, copies are rows with the same text.
    """
    has_digests = "digest" in rows.needed
    digests = rows.column("digest") if has_digests else text_digests(rows.original_text())
    prints = fingerprints(digests, np.full(len(rows), band))
    return np.vstack([prints, nodes_of(rows.shard, rows.numbers)])


def fingerprints(values: pa.Array, groups: Ints | None = None) -> Table:
    """A 128-bit hash of each string, as two columns. Equal strings in different `groups` differ.

    The hash is multilinear, with fixed coefficients. polars' own hash may change between its
    versions, which would corrupt a resumed or distributed run.
    """
    result = np.empty((2, len(values)), np.uint64)
    if not len(values):
        return result
    data, offsets = bytes_of(values)
    widths = np.diff(offsets)
    uniform = widths.min() == widths.max()
    for width in map(int, widths[:1] if uniform else np.unique(widths)):
        chosen = slice(None) if uniform else np.flatnonzero(widths == width)
        if uniform:
            matrix = data.reshape(len(values), width)
        else:
            matrix = data[offsets[chosen][:, None] + np.arange(width)]
        if width % 4:
            matrix = np.pad(matrix, ((0, 0), (0, -width % 4)))
        coefficients = _coefficients(width)
        sums = coefficients[:, 2:] @ matrix.view("<u4").T.astype(np.uint64)
        if groups is not None:
            sums += coefficients[:, 1:2] * groups[chosen].astype(np.uint64)
        result[:, chosen] = sums + coefficients[:, :1]
    return result


@lru_cache(maxsize=64)
def _coefficients(width: int) -> Table:
    """The coefficients for strings of `width` bytes, in one row for each half of a fingerprint.

    A row has a constant, a factor for the group, and a factor for each 32-bit word.
    """
    stream = hashlib.shake_128(b"rp2_utils %d" % width).digest(16 * (2 + (width + 3) // 4))
    return np.frombuffer(stream, "<u8").reshape(2, -1)
