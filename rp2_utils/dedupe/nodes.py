"""Documents as 64-bit numbers.

A node is a shard's precedence, then a row: of two copies, the smaller node survives. A key is
the same with the shard's half scrambled, so that it can be the first column of sorted runs.
"""

import numpy as np

from rp2_utils.corpus.shard import BUCKETS, LANGUAGES, NUMBERS, SNAPSHOTS, Shard
from rp2_utils.dedupe.sorted_runs import Part, Table
from rp2_utils.read.arrays import Ints

_SHAPE = (len(SNAPSHOTS), len(LANGUAGES), len(BUCKETS), NUMBERS)
_NEWEST_FIRST = SNAPSHOTS[::-1]
_SCRAMBLE = 0x9E3779B1
_UNSCRAMBLE = pow(_SCRAMBLE, -1, 1 << 32)
_ROW = np.uint64(0xFFFFFFFF)


def _precedence(shard: Shard) -> int:
    snapshot, language = _NEWEST_FIRST.index(shard.snapshot), LANGUAGES.index(shard.language)
    place = (snapshot, language, BUCKETS.index(shard.bucket), shard.number)
    return int(np.ravel_multi_index(place, _SHAPE))


def nodes_of(shard: Shard, rows: Ints) -> Table:
    return rows.astype(np.uint64) | np.uint64(_precedence(shard) << 32)


def rows_in(nodes_or_keys: Table) -> Ints:
    return (nodes_or_keys & _ROW).astype(np.int64)


def ids_of(nodes: Table) -> list[str]:
    places = np.unravel_index((nodes >> np.uint64(32)).astype(np.int64), _SHAPE)
    return [
        f"{Shard(LANGUAGES[language], _NEWEST_FIRST[s], BUCKETS[bucket], number).id_prefix}{row}"
        for s, language, bucket, number, row in np.stack([*places, rows_in(nodes)], 1).tolist()
    ]


def _times(values: Table, factor: int) -> Table:
    result: Table = (values & ~_ROW) * np.uint64(factor) | values & _ROW
    return result


def to_keys(nodes: Table) -> Table:
    return _times(nodes, _SCRAMBLE)


def to_nodes(keys: Table) -> Table:
    return _times(keys, _UNSCRAMBLE)


def part_of(shard: Shard) -> Part:
    """The part of the key range that holds this shard's keys, and no others."""
    scrambled = _precedence(shard) * _SCRAMBLE % (1 << 32)
    return scrambled, scrambled + 1
