"""From staged band records to clusters: links, distinct edges, components and sizes."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rp2_utils.corpus.shard import Shard
from rp2_utils.neardup.components import components, distinct, rename_and_swap
from rp2_utils.spill.links import link
from rp2_utils.spill.nodes import part_of, to_nodes
from rp2_utils.spill.pile import Part, Pile, Table
from rp2_utils.spill.staging import BANDS, Staging
from rp2_utils.spill.survivors import Clusters
from rp2_utils.spill.workspace import Workspace


def find_clusters(
    staging: Staging, shards: Iterator[Shard], copies: Pile, workspace: Workspace
) -> Clusters:
    files = (staging.records(BANDS, shard) for shard in shards)
    if copies.files:
        task = partial(_without_copies, staging, copies)
        return cluster(
            workspace.gather(workspace.step("bands", task, shards, 3).files, 3), workspace
        )
    return cluster(workspace.gather(files, 3), workspace)


def cluster(records: Pile, workspace: Workspace) -> Clusters:
    edges = distinct(link(records, workspace), workspace)
    members = components(edges, workspace.within("solve"))
    by_survivor = rename_and_swap(members, Pile((), 2), workspace, "by-survivor")
    task = partial(_sizes, by_survivor, workspace.limit)
    return Clusters(members, workspace.step("sizes", task, by_survivor.parts(workspace.limit), 2))


def _without_copies(staging: Staging, copies: Pile, shard: Shard) -> list[Table]:
    records = Pile((staging.records(BANDS, shard),), 3).read()
    return [records[:, ~np.isin(records[2], to_nodes(copies.read(part_of(shard))[0]))]]


def _sizes(by_survivor: Pile, limit: int, part: Part) -> list[Table]:
    import polars as pl

    totals = pl.DataFrame(schema={"key": pl.UInt64, "members": pl.UInt64})
    for keys, _ in by_survivor.chunks(part, limit):
        more = pl.DataFrame({"key": keys, "members": np.ones_like(keys)})
        totals = pl.concat([totals, more]).group_by("key").sum()
    return [np.stack([totals["key"].to_numpy(), totals["members"].to_numpy() + np.uint64(1)])]
