"""From (fingerprint, node) records to edges between documents that share a fingerprint."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rp2_utils.dedupe.nodes import to_keys
from rp2_utils.dedupe.sorted_runs import Part, SortedRuns, Table
from rp2_utils.dedupe.workspace import Workspace


def link(records: SortedRuns, workspace: Workspace) -> SortedRuns:
    """A pair (key, a better key) for each record of a fingerprint but the best."""
    records = workspace.merged("records", records)
    task = partial(_links, records, workspace.limit)
    return workspace.step("links", task, records.parts(workspace.limit), 2)


def _links(records: SortedRuns, limit: int, part: Part) -> Iterator[Table]:
    import polars as pl

    # Only the best of each group is carried over, so a million copies take no more room than one.
    previous, beaten = np.empty((3, 0), np.uint64), np.empty(0, np.uint32)
    for chunk in records.chunks(part, limit):
        if previous.size:
            chunk = np.concatenate([np.delete(previous, beaten, axis=1), chunk], axis=1)
        ordered = np.sort(chunk[0])
        shared = pl.Series(ordered[1:][ordered[1:] == ordered[:-1]]).unique().implode()
        del ordered
        found = (
            pl.DataFrame(dict(zip(("high", "low", "node"), chunk, strict=True)))
            .with_row_index()
            .filter(pl.col("high").is_in(shared))
            .with_columns(best=pl.col("node").min().over("high", "low"))
            .filter(pl.col("node") != pl.col("best"))
        )
        previous, beaten = chunk, found["index"].to_numpy()
        yield to_keys(np.stack([found["node"].to_numpy(), found["best"].to_numpy()]))
