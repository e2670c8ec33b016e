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
from rp2_utils.dedupe.staging import BAND_RECORDS, DIGESTS, Staging, with_comparison_columns
from rp2_utils.dedupe.survivors import NO_PAIRS, Survivors
from rp2_utils.dedupe.workspace import Workspace, rows_within
from rp2_utils.request.request import Request
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.stages import Stages
from rp2_utils.transfer.folder import Folder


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
    compared = with_comparison_columns(request, similarity)
    staging = Staging(compared.reader, work, by_digest, similarity)
    staging.run(compared, loop)

    skipped, inputs, files = set(), hashlib.sha256(), hashlib.sha256()
    for shard in request.selection:
        receipt = staging.receipt(shard)
        inputs.update(digest_of(receipt.get("inputs")).encode())
        files.update(digest_of(receipt["files"]).encode())
        if receipt["error"]:
            skipped.add(shard)
    limit = rows_within(request.options)
    workspace = Workspace(Stages(work, f"compare-{limit}", loop, [files.hexdigest()]), limit)

    def staged() -> Iterator[Shard]:
        return (shard for shard in request.selection if shard not in skipped)

    def records(kind: str) -> SortedRuns:
        return workspace.runs_of((staging.records(kind, shard) for shard in staged()), 3)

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
    return Survivors(staging, request.reader.schema, *digests, copies, clusters)


def _without_copies(copies: SortedRuns, staged: tuple[Shard, Run]) -> list[Table]:
    records = SortedRuns((staged[1],), 3).read()
    return [records[:, ~np.isin(records[2], to_nodes(copies.read(part_of(staged[0]))[0]))]]
