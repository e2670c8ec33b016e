"""The second pass: the staged rows, less those that a copy elsewhere has beaten."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.shard import Shard
from rp2_utils.dedupe.clusters import Clusters
from rp2_utils.dedupe.nodes import ids_of, part_of, rows_in, to_nodes
from rp2_utils.dedupe.sorted_runs import SortedRuns
from rp2_utils.read import arrays
from rp2_utils.read.arrays import schema_of
from rp2_utils.read.reader import Batches
from rp2_utils.read.rows import Outcome, Tally
from rp2_utils.run.staging import Stager, batches_in, rows_path
from rp2_utils.steps.recipe import DUPLICATE, NEAR_DUPLICATE
from rp2_utils.storage.retry import Watcher

T = TypeVar("T")
NO_PAIRS = SortedRuns((), 2)


@dataclass(frozen=True)
class Survivors:
    """A ShardReader. Its two digests cover all that decided which copies survive."""

    stager: Stager
    schema: pa.Schema
    gaps_digest: str
    inputs_digest: str
    copies: SortedRuns  # (a dropped document's key, a better copy's key)
    clusters: Clusters | None

    def read(
        self, shard: Shard, consume: Callable[[Batches], T], watcher: Watcher | None = None
    ) -> Outcome[T]:
        staged = self.stager.record_of(shard).outcome()
        value = None if staged.error else consume(self._batches(shard, staged.tally))
        return Outcome(value, staged.tally, staged.error, staged.inputs)

    def _batches(self, shard: Shard, tally: Tally) -> Batches:
        part, clusters = part_of(shard), self.clusters or Clusters(NO_PAIRS, NO_PAIRS)
        copies, members = (rows_in(runs.read(part)[0]) for runs in (self.copies, clusters.members))
        tally.dropped.update({DUPLICATE: len(copies), NEAR_DUPLICATE: len(members)})
        beaten = {*copies.tolist(), *members.tolist()}
        keys, counts = clusters.sizes.read(part)
        size_of = dict(zip(rows_in(keys).tolist(), counts.tolist(), strict=True))
        for staged in batches_in(self.stager.folder, rows_path(shard)):
            rows = arrays.as_numpy(staged.column(ROW), np.int64).tolist()
            batch = staged.filter(arrays.booleans(np.array([row not in beaten for row in rows])))
            sizes = [size_of.get(row, 1) for row in rows if row not in beaten]
            if self.clusters:
                tally.cluster_sizes.update(sizes)
            if sizes:
                columns = [
                    arrays.integers(sizes) if name == CLUSTER_SIZE else batch.column(name)
                    for name in self.schema.names
                ]
                yield pa.RecordBatch.from_arrays(columns, schema=self.schema)

    def dropped_members(self, shard: Shard) -> pa.RecordBatch:
        """The shard's near-duplicates beside their survivors."""
        assert self.clusters
        pairs = to_nodes(self.clusters.members.read(part_of(shard)))
        columns = [arrays.strings(ids_of(nodes)) for nodes in pairs[:, np.argsort(pairs[0])]]
        return pa.RecordBatch.from_arrays(columns, schema=schema_of(("doc_id", "survivor_id")))
