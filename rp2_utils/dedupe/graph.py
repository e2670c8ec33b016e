"""Connected components of a graph on disk, holding a bounded number of edges at a time.

A component's root is its smallest node. Edges that fit in memory are solved there. Otherwise they
are cut in two, as in this example with the edges 5-3, 4-2, 5-4 and 2-1:

1. Solve the first half, 5-3 and 4-2. As (member, root), that gives (5, 3) and (4, 2).
2. In the second half, replace each member by its root. 5-4 becomes 3-2, and 2-1 stays.
3. Solve those edges: (3, 1) and (2, 1).
4. Some roots of step 1 have now become members, so replace them: (5, 1) and (4, 1).

The answer is the pairs of steps 3 and 4. Files are sorted by their first column, so only that
column can be looked up. `rename_and_swap` replaces it and then turns each pair round: twice in a
row, it replaces both ends.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rp2_utils.dedupe.nodes import to_keys, to_nodes
from rp2_utils.dedupe.sorted_runs import Part, SortedRuns, Table
from rp2_utils.dedupe.workspace import Workspace


def components(edges: SortedRuns, workspace: Workspace) -> SortedRuns:
    """(member, root) for each member but the root, which is its component's smallest node."""
    if edges.rows() <= workspace.limit:
        return workspace.step("components", _solve, [edges], 2)
    # No file has more than `limit` rows, so there are at least two.
    half = len(edges.files) // 2
    first = components(SortedRuns(edges.files[:half], 2), workspace.within("0"))
    rest = rename_and_swap(SortedRuns(edges.files[half:], 2), first, workspace, "rename-from")
    rest = rename_and_swap(rest, first, workspace, "rename-to")
    second = components(rest, workspace.within("1"))
    by_root = rename_and_swap(first, SortedRuns((), 2), workspace, "by-root")
    return SortedRuns(rename_and_swap(by_root, second, workspace, "reroot").files + second.files, 2)


def _solve(edges: SortedRuns) -> list[Table]:
    nodes, ends = np.unique(to_nodes(edges.read()).ravel(), return_inverse=True)
    left, right = ends.reshape(2, -1)
    parent = np.arange(len(nodes))
    # Each round hangs every root under its smallest neighbour, then flattens the trees.
    while (apart := left != right).any():
        left, right = left[apart], right[apart]
        np.minimum.at(parent, np.maximum(left, right), np.minimum(left, right))
        while not np.array_equal(grandparent := parent[parent], parent):
            parent = grandparent
        left, right = parent[left], parent[right]
    members = np.flatnonzero(parent != np.arange(len(nodes)))
    return [to_keys(np.stack([nodes[members], nodes[parent[members]]]))]


def rename_and_swap(
    pairs: SortedRuns, names: SortedRuns, workspace: Workspace, step: str
) -> SortedRuns:
    """(a, b) becomes (b, the new name of a). Pairs that become loops are dropped."""
    pairs, names = (
        workspace.merged(f"{step}-pairs", pairs),
        workspace.merged(f"{step}-names", names),
    )
    parts = max(names.parts(workspace.limit), pairs.parts(workspace.limit), key=len)
    return workspace.step(step, partial(_renamed, pairs, names, workspace.limit), parts, 2)


def _renamed(pairs: SortedRuns, names: SortedRuns, limit: int, part: Part) -> Iterator[Table]:
    import polars as pl

    old, new = map(pl.Series, names.read(part))
    for first, second in pairs.chunks(part, limit):
        renamed = pl.Series(first).replace(old, new).to_numpy() if len(old) else first
        yield np.stack([second, renamed])[:, renamed != second]


def distinct(edges: SortedRuns, workspace: Workspace) -> SortedRuns:
    """A pair is found once for each band that it shares."""
    edges = workspace.merged("links", edges)
    task = partial(_without_repeats, edges, workspace.limit)
    return workspace.step("edges", task, edges.parts(workspace.limit), 2)


def _without_repeats(edges: SortedRuns, limit: int, part: Part) -> Iterator[Table]:
    import polars as pl

    for first, second in edges.chunks(part, limit):
        distinct = pl.DataFrame({"a": first, "b": second}).unique()
        yield np.stack([distinct["a"].to_numpy(), distinct["b"].to_numpy()])
