"""Clusters of copies, as the connected components of a graph on disk.

A node is a document as a uint64: its shard's precedence in the upper half, and its row number in
the lower. Of two copies, the smaller node survives. A key is a node with its upper half scrambled,
so that keys are spread evenly and can be the first column of sorted runs. An edge joins two
documents that share a fingerprint.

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
from dataclasses import dataclass
from functools import partial

import numpy as np

from rp2_utils.corpus.shard import BUCKETS, LANGUAGES, NUMBERS, SNAPSHOTS, Shard
from rp2_utils.exports.sorted_runs import Part, SortedRuns, Table, Workspace, sorted_with_places
from rp2_utils.read.arrays import Ints, Mask

_SHAPE = (len(SNAPSHOTS), len(LANGUAGES), len(BUCKETS), NUMBERS)
_NEWEST_FIRST = SNAPSHOTS[::-1]
_SCRAMBLE = 0x9E3779B1
_UNSCRAMBLE = pow(_SCRAMBLE, -1, 1 << 32)
_ODD = np.uint64(0x9E3779B97F4A7C15)
_ROW = np.uint64(0xFFFFFFFF)


@dataclass(frozen=True)
class Clusters:
    members: SortedRuns  # (a dropped document's key, its survivor's key)
    sizes: SortedRuns  # (a survivor's key, its cluster's size), for sizes above 1


def cluster(records: SortedRuns, workspace: Workspace) -> Clusters:
    """Group the documents that share a fingerprint, directly or through other documents."""
    edges = distinct(link(records, workspace), workspace)
    members = components(edges, workspace.within("solve"))
    by_survivor = rename_and_swap(members, SortedRuns((), 2), workspace, "by-survivor")
    by_survivor = workspace.merged("by-survivor", by_survivor)
    task = partial(_sizes, by_survivor, workspace.limit)
    sizes = workspace.step("sizes", task, by_survivor.parts(workspace.limit), 2)
    return Clusters(
        workspace.for_lookups("members", members), workspace.for_lookups("sizes", sizes)
    )


def link(records: SortedRuns, workspace: Workspace) -> SortedRuns:
    """The edges: for each fingerprint, from every document that has it to the smallest such node.

    `records` are (fingerprint, node), and an edge is a pair of keys.
    """
    records = workspace.merged("records", records)
    task = partial(_links, records, workspace.limit)
    return workspace.step("links", task, records.parts(workspace.limit), 2)


def _links(records: SortedRuns, limit: int, part: Part) -> Iterator[Table]:
    # Only each fingerprint's smallest node is carried over to the next chunk, so a million copies
    # take no more memory than one.
    previous, beaten = np.empty((3, 0), np.uint64), np.empty(0, np.int64)
    for chunk in records.chunks(part, limit):
        if previous.size:
            chunk = np.concatenate([np.delete(previous, beaten, axis=1), chunk], axis=1)
        places, starts = _equal_fingerprints(chunk[0], chunk[1])
        nodes = chunk[2].take(places)
        best = np.repeat(np.minimum.reduceat(nodes, starts), np.diff(starts, append=len(nodes)))
        is_beaten = nodes != best
        previous, beaten = chunk, places[is_beaten]
        yield to_keys(np.stack([nodes[is_beaten], best[is_beaten]]))


def _equal_fingerprints(high: Table, low: Table) -> tuple[Ints, Ints]:
    """Places, with those of equal fingerprints side by side, and where each such group starts.

    Nearly all fingerprints that occur only once are left out.
    """
    # The leading bits of `low` do the sorting, since those of `high` are alike throughout a part.
    bits = len(low).bit_length()
    packed, place_mask = sorted_with_places(low, bits), np.uint64((1 << bits) - 1)
    is_like_next = packed[1:] ^ packed[:-1] <= place_mask
    packed = packed[np.append(is_like_next, False) | np.append(False, is_like_next)]
    places, leading = (packed & place_mask).view(np.int64), packed & ~place_mask

    is_start = _changes(high.take(places)) | _changes(low.take(places))
    # Where different fingerprints share their leading bits, they may still be mixed up.
    if len(shared := leading[is_start & ~_changes(leading)]):
        is_mixed = np.isin(leading, shared)
        mixed = places[is_mixed]
        places[is_mixed] = mixed = mixed[np.lexsort((high[mixed], low[mixed]))]
        is_start[is_mixed] = _changes(high[mixed]) | _changes(low[mixed])
    return places, np.flatnonzero(is_start)


def _changes(values: Table) -> Mask:
    """True for the first value, and for each that differs from the one before it."""
    result = np.ones(len(values), bool)
    result[1:] = values[1:] != values[:-1]
    return result


def distinct(edges: SortedRuns, workspace: Workspace) -> SortedRuns:
    """The edges without repeats. `link` finds a pair once for each band that the two share."""
    edges = workspace.merged("links", edges)
    task = partial(_without_repeats, edges, workspace.limit)
    return workspace.step("edges", task, edges.parts(workspace.limit), 2)


def _without_repeats(edges: SortedRuns, limit: int, part: Part) -> Iterator[Table]:
    for chunk in edges.chunks(part, limit):
        # Multiplying by an odd number loses nothing, so only equal edges get equal fingerprints.
        places, starts = _equal_fingerprints(chunk[1], (chunk[0] * _ODD + chunk[1]) * _ODD)
        yield np.delete(chunk, np.delete(places, starts), axis=1)


def components(edges: SortedRuns, workspace: Workspace) -> SortedRuns:
    """(member, root) for every node that is not the root of its component."""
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
    """`components`, for edges that fit in memory."""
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


def _sizes(by_survivor: SortedRuns, limit: int, part: Part) -> list[Table]:
    """(survivor, cluster size) for one part. The size counts the survivor too."""
    import polars as pl

    totals = pl.DataFrame(schema={"key": pl.UInt64, "members": pl.UInt64})
    for keys, _ in by_survivor.chunks(part, limit):
        more = pl.DataFrame({"key": keys, "members": np.ones_like(keys)})
        totals = pl.concat([totals, more]).group_by("key").sum()
    return [np.stack([totals["key"].to_numpy(), totals["members"].to_numpy() + np.uint64(1)])]


def nodes_of(shard: Shard, rows: Ints) -> Table:
    return rows.astype(np.uint64) | np.uint64(_precedence(shard) << 32)


def _precedence(shard: Shard) -> int:
    """A shard's rank among all shards. Newer snapshots come first, so their copies survive."""
    snapshot, language = _NEWEST_FIRST.index(shard.snapshot), LANGUAGES.index(shard.language)
    place = (snapshot, language, BUCKETS.index(shard.bucket), shard.number)
    return int(np.ravel_multi_index(place, _SHAPE))


def rows_in(nodes_or_keys: Table) -> Ints:
    return (nodes_or_keys & _ROW).astype(np.int64)


def ids_of(nodes: Table) -> list[str]:
    """Each node's `doc_id`."""
    places = np.unravel_index((nodes >> np.uint64(32)).astype(np.int64), _SHAPE)
    return [
        f"{Shard(LANGUAGES[language], _NEWEST_FIRST[s], BUCKETS[bucket], number).id_prefix}{row}"
        for s, language, bucket, number, row in np.stack([*places, rows_in(nodes)], 1).tolist()
    ]


def to_keys(nodes: Table) -> Table:
    return _times(nodes, _SCRAMBLE)


def to_nodes(keys: Table) -> Table:
    return _times(keys, _UNSCRAMBLE)


def _times(values: Table, factor: int) -> Table:
    """Multiply each value's upper half by `factor`, modulo 2**32, and keep its lower half."""
    result: Table = (values & ~_ROW) * np.uint64(factor) | values & _ROW
    return result


def part_of(shard: Shard) -> Part:
    """The part of the key range that holds this shard's keys, and no others."""
    scrambled = _precedence(shard) * _SCRAMBLE % (1 << 32)
    return scrambled, scrambled + 1
