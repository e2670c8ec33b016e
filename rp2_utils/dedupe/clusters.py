"""From staged band records to clusters: links, distinct edges, components and sizes."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from rp2_utils.dedupe.graph import components, distinct, rename_and_swap
from rp2_utils.dedupe.links import link
from rp2_utils.dedupe.sorted_runs import Part, SortedRuns, Table
from rp2_utils.dedupe.workspace import Workspace


@dataclass(frozen=True)
class Clusters:
    members: SortedRuns  # (a dropped document's key, its survivor's key)
    sizes: SortedRuns  # (a survivor's key, its cluster's size), for sizes above 1


def cluster(records: SortedRuns, workspace: Workspace) -> Clusters:
    edges = distinct(link(records, workspace), workspace)
    members = components(edges, workspace.within("solve"))
    by_survivor = rename_and_swap(members, SortedRuns((), 2), workspace, "by-survivor")
    by_survivor = workspace.merged("by-survivor", by_survivor)
    task = partial(_sizes, by_survivor, workspace.limit)
    sizes = workspace.step("sizes", task, by_survivor.parts(workspace.limit), 2)
    return Clusters(
        workspace.for_lookups("members", members), workspace.for_lookups("sizes", sizes)
    )


def _sizes(by_survivor: SortedRuns, limit: int, part: Part) -> list[Table]:
    import polars as pl

    totals = pl.DataFrame(schema={"key": pl.UInt64, "members": pl.UInt64})
    for keys, _ in by_survivor.chunks(part, limit):
        more = pl.DataFrame({"key": keys, "members": np.ones_like(keys)})
        totals = pl.concat([totals, more]).group_by("key").sum()
    return [np.stack([totals["key"].to_numpy(), totals["members"].to_numpy() + np.uint64(1)])]
