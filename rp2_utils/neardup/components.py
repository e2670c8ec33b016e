"""Connected components of a pile of edges, holding a bounded number of them at a time.

Edges that fit are solved in memory. Otherwise the first half is solved, the second half is
renamed to the first's roots and solved, and the first's roots are renamed in turn.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from rp2_utils.spill.nodes import to_keys, to_nodes
from rp2_utils.spill.pile import Part, Pile, Table
from rp2_utils.spill.workspace import Workspace


def components(edges: Pile, workspace: Workspace) -> Pile:
    """(member, root) for each member but the root, which is its component's smallest node."""
    if edges.rows() <= workspace.limit:
        return workspace.step("components", _solve, [edges], 2)
    # No file has more than `limit` rows, so there are at least two.
    half = len(edges.files) // 2
    first = components(Pile(edges.files[:half], 2), workspace.within("0"))
    rest = rename_and_swap(Pile(edges.files[half:], 2), first, workspace, "rename-from")
    rest = rename_and_swap(rest, first, workspace, "rename-to")
    second = components(rest, workspace.within("1"))
    by_root = rename_and_swap(first, Pile((), 2), workspace, "by-root")
    return Pile(rename_and_swap(by_root, second, workspace, "reroot").files + second.files, 2)


def _solve(edges: Pile) -> list[Table]:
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


def rename_and_swap(pairs: Pile, names: Pile, workspace: Workspace, step: str) -> Pile:
    """(a, b) becomes (b, the new name of a). Pairs that become loops are dropped."""
    parts = max(names.parts(workspace.limit), pairs.parts(workspace.limit), key=len)
    return workspace.step(step, partial(_renamed, pairs, names, workspace.limit), parts, 2)


def _renamed(pairs: Pile, names: Pile, limit: int, part: Part) -> Iterator[Table]:
    import polars as pl

    old, new = map(pl.Series, names.read(part))
    for first, second in pairs.chunks(part, limit):
        renamed = pl.Series(first).replace(old, new).to_numpy() if len(old) else first
        yield np.stack([second, renamed])[:, renamed != second]


def distinct(edges: Pile, workspace: Workspace) -> Pile:
    """A pair is found once for each band that it shares."""
    task = partial(_without_repeats, edges, workspace.limit)
    return workspace.step("edges", task, edges.parts(workspace.limit), 2)


def _without_repeats(edges: Pile, limit: int, part: Part) -> Iterator[Table]:
    import polars as pl

    for first, second in edges.chunks(part, limit):
        distinct = pl.DataFrame({"a": first, "b": second}).unique()
        yield np.stack([distinct["a"].to_numpy(), distinct["b"].to_numpy()])
