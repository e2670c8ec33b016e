"""From a request to its survivors: stage the shards, then link exact and near copies."""

import hashlib
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from rp2_utils.corpus.shard import DOCUMENTS, DUPLICATES, SIGNALS, Shard
from rp2_utils.corpus.versions import digest_of
from rp2_utils.dedupe.clusters import cluster
from rp2_utils.dedupe.links import link
from rp2_utils.dedupe.nodes import part_of, to_nodes
from rp2_utils.dedupe.sorted_runs import Run, SortedRuns, Table
from rp2_utils.dedupe.staging import BAND_RECORDS, DIGESTS, Fingerprints, stage_shards
from rp2_utils.dedupe.survivors import NO_PAIRS, Survivors
from rp2_utils.dedupe.workspace import Workspace, rows_within
from rp2_utils.request.request import Request
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.stages import Stages, digest_of_files
from rp2_utils.storage.folder import Folder


def gaps_digest(request: Request, skipped: Iterable[Shard] = ()) -> str:
    """The listed and the skipped shards. If they change, other copies may survive."""
    index, reader = request.scope.index, request.reader
    gaps = (index.gaps(request.selection, name) for name in (DOCUMENTS, SIGNALS, DUPLICATES))
    listed = {shard.tag: reader.listed(shard) for shards in gaps for shard in shards}
    used = {tag: components for tag, components in listed.items() if components}
    return digest_of([used, sorted(shard.tag for shard in skipped)])


def find_survivors(
    request: Request, similarity: str | None, work: Folder, loop: JobLoop
) -> Survivors:
    """With a `similarity`, near-duplicates are dropped too, after any exact copies."""
    by_digest = request.options.dedupe == "selection"
    notes = Fingerprints(by_digest, similarity)
    stager = stage_shards(request, notes, work, loop)
    skipped, inputs, files = set(), hashlib.sha256(), hashlib.sha256()
    for shard in request.selection:
        record = stager.record_of(shard)
        inputs.update(digest_of({} if record.error else record.inputs).encode())
        files.update(digest_of_files(record.files).encode())
        if record.error:
            skipped.add(shard)
    limit = _limit_in(work, rows_within(request.options))
    history = [files.hexdigest(), *notes.kinds]
    workspace = Workspace(Stages(work, f"compare-{limit}", loop, history), limit)

    def staged() -> Iterator[Shard]:
        return (shard for shard in request.selection if shard not in skipped)

    def records(kind: str) -> SortedRuns:
        entries = (
            entry
            for shard in staged()
            for entry in stager.record_of(shard).files or ()
            if entry.path == notes.path(kind, shard)
        )
        return workspace.runs_of(entries, 3)

    copies, clusters = NO_PAIRS, None
    if by_digest:
        exact = workspace.within("exact")
        copies = exact.for_lookups("copies", link(records(DIGESTS), exact))
    if similarity:
        near, bands = workspace.within("near"), records(BAND_RECORDS)
        if copies.files:
            pairs = zip(staged(), bands.files, strict=True)
            bands = near.step("bands", partial(_without_copies, copies), pairs, 3)
        clusters = cluster(bands, near)
    digests = gaps_digest(request, skipped), inputs.hexdigest()[:16]
    return Survivors(stager, request.reader.schema, *digests, copies, clusters)


def _limit_in(work: Folder, most: int) -> int:
    """The limit on rows under which an earlier run began to compare, if this run can hold it."""
    names = (path.name.removeprefix("compare-") for path in work.root.glob("compare-*"))
    limits = [int(name) for name in names if name.isdecimal()]
    # A far smaller one would cost more time than starting over does.
    return max((limit for limit in limits if most // 4 <= limit <= most), default=most)


def _without_copies(copies: SortedRuns, staged: tuple[Shard, Run]) -> list[Table]:
    records = SortedRuns((staged[1],), 3).read()
    return [records[:, ~np.isin(records[2], to_nodes(copies.read(part_of(staged[0]))[0]))]]
