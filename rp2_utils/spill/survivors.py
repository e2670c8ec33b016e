"""The second pass: the staged rows, less those that a copy elsewhere has beaten."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.recipe import DUPLICATE, NEAR_DUPLICATE
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.parallel.executors import Runner
from rp2_utils.read import arrays
from rp2_utils.read.reader import Batches, Outcome
from rp2_utils.read.schema import schema_of
from rp2_utils.read.tally import Tally
from rp2_utils.spill.links import link
from rp2_utils.spill.nodes import ids_of, part_of, rows_in, to_nodes
from rp2_utils.spill.pile import Pile
from rp2_utils.spill.staging import DIGESTS, Staging, basis_of
from rp2_utils.spill.workspace import Workspace
from rp2_utils.transfer.retry import Watcher

T = TypeVar("T")
_NONE = Pile((), 2)


@dataclass(frozen=True)
class Clusters:
    members: Pile  # (a dropped document's key, its survivor's key)
    sizes: Pile  # (a survivor's key, its cluster's size), for sizes above 1


@dataclass(frozen=True)
class Survivors:
    staging: Staging
    basis: str
    copies: Pile = _NONE  # (a dropped document's key, a better copy's key)
    clusters: Clusters | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        return self.staging.reader.columns

    def read(
        self, shard: Shard, consume: Callable[[Batches], T], watcher: Watcher | None = None
    ) -> Outcome[T]:
        staged = self.staging.outcome(shard)
        value = None if staged.error else consume(self._batches(shard, staged.tally))
        return Outcome(value, staged.tally, staged.error)

    def _batches(self, shard: Shard, tally: Tally) -> Batches:
        part, clusters = part_of(shard), self.clusters or Clusters(_NONE, _NONE)
        copies, members = (rows_in(pile.read(part)[0]) for pile in (self.copies, clusters.members))
        tally.dropped.update({DUPLICATE: len(copies), NEAR_DUPLICATE: len(members)})
        beaten = {*copies.tolist(), *members.tolist()}
        keys, counts = clusters.sizes.read(part)
        size_of = dict(zip(rows_in(keys).tolist(), counts.tolist(), strict=True))
        for staged in self.staging.batches(shard):
            rows = arrays.as_numpy(staged.column(ROW), np.int64).tolist()
            batch = staged.filter(arrays.booleans(np.array([row not in beaten for row in rows])))
            sizes = [size_of.get(row, 1) for row in rows if row not in beaten]
            if self.clusters:
                tally.cluster_sizes.update(sizes)
            if sizes:
                columns = [
                    arrays.integers(sizes) if name == CLUSTER_SIZE else batch.column(name)
                    for name in self.columns
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=schema_of(self.columns))

    def dropped_members(self, shard: Shard) -> pa.RecordBatch:
        """The shard's near-duplicates beside their survivors."""
        assert self.clusters
        pairs = to_nodes(self.clusters.members.read(part_of(shard)))
        columns = [arrays.strings(ids_of(nodes)) for nodes in pairs[:, np.argsort(pairs[0])]]
        return pa.RecordBatch.from_arrays(columns, schema=schema_of(("doc_id", "survivor_id")))


# Given the staged shards, the exact copies to leave out and a workspace, finds clusters.
FindClusters = Callable[[Staging, Iterator[Shard], Pile, Workspace], Clusters]


def find_survivors(
    staging: Staging,
    selection: Selection,
    runner: Runner,
    limit: int,
    find_clusters: FindClusters | None = None,
) -> Survivors:
    skipped = staging.run(selection, runner)
    basis = basis_of(staging.reader, selection, skipped)
    workspace = Workspace(staging.folder, f"{basis}-{limit}", runner, limit)

    def staged() -> Iterator[Shard]:
        return (shard for shard in selection if shard not in skipped)

    copies = _NONE
    if staging.by_digest:
        exact = workspace.within("exact")
        files: Iterator[Path] = (staging.records(DIGESTS, shard) for shard in staged())
        copies = link(exact.gather(files, 3), exact)
    near = workspace.within("near")
    clusters = find_clusters(staging, staged(), copies, near) if find_clusters else None
    return Survivors(staging, basis, copies, clusters)
