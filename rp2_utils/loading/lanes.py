"""Dealing shards out to workers, and dealing what is left out again.

All epochs form one sequence: position p is the (p mod N)th shard in the order of epoch p // N.
A worker's lane is an arithmetic progression of positions. With fewer shards than workers, it
also takes only every `stride`th row. So any work that is left is a few small progressions.
"""

from collections.abc import Sequence

from rp2_utils.stored.checkpoints import Piece, Run, Work


def _lane(start: int, shards: int, worker: int, workers: int) -> Run:
    """A worker's endless share of the positions from `start` on."""
    if shards >= workers:
        return Run(Piece(start + worker), workers, None)
    first, place = divmod(worker, shards)
    return Run(Piece(start + place, first, len(range(place, workers, shards))), shards, None)


def deal(earlier: Sequence[Work], shards: int, worker: int, workers: int) -> Work:
    """This worker's share of what is left to read.

    `earlier` has the Work of every worker of the previous deal, and is empty at the start.
    """
    lanes = [work.runs[-1] for work in earlier]
    # Nothing at or past the frontier has been touched.
    frontier = max((lane.next.position - lane.step + 1 for lane in lanes), default=0)
    if shards < max(workers, len(earlier)):
        frontier += -frontier % shards
    left = [Run(piece, 1, 1) for work in earlier for piece in work.open]
    left += [run for work in earlier for run in work.runs[:-1]]
    left += [
        Run(lane.next, lane.step, count)
        for lane in lanes
        if (count := len(range(lane.next.position, frontier, lane.step)))
    ]
    if shards < workers and 0 < _size(left) < workers:
        left = _split_rows(left, -(-workers // _size(left)))
    total = _size(left)
    mine = _cut(left, total * worker // workers, total * (worker + 1) // workers)
    return Work([], [*mine, _lane(frontier, shards, worker, workers)])


def _size(runs: list[Run]) -> int:
    return sum(run.count or 0 for run in runs)


def _split_rows(runs: list[Run], ways: int) -> list[Run]:
    """Divide each piece's rows into `ways` pieces, so that every worker can get one."""
    return [
        Run(Piece(piece.position, first, piece.stride * ways, piece.rows), run.step, run.count)
        for run in runs
        for piece in [run.next]
        for first in range(piece.first, piece.first + piece.stride * ways, piece.stride)
        if piece.rows is None or first < piece.rows
    ]


def _cut(runs: list[Run], start: int, stop: int) -> list[Run]:
    """Pieces `start` to `stop` of the runs laid end to end."""
    taken = []
    for run in runs:
        count = run.count or 0
        if (low := max(start, 0)) < (high := min(stop, count)):
            taken.append(Run(run.advanced(low).next, run.step, high - low))
        start, stop = start - count, stop - count
    return taken
