"""Near-dedupe within snapshots: the work folder's peak, and the cost of each further snapshot."""

import os
import random
import sys
from contextlib import suppress
from pathlib import Path

import rp2_utils
from benchmarks.bench import Bench
from benchmarks.measure import script, table
from rp2_utils.corpus.shard import SNAPSHOTS
from tools import made_up

_SHARDS, _ROWS = 2, 100


def within(bench: Bench) -> None:
    rng, mirror = random.Random(0), bench.work / "snapshots"
    tags = [f"{one}/{n:04d}/en_head" for one in SNAPSHOTS[-10:] for n in range(_SHARDS)]
    texts = {tag: [rng.randbytes(600).hex(" ", 3) for _ in range(_ROWS)] for tag in tags}
    made_up.write_corpus(mirror, texts)
    ways = {
        "1 snapshot": (1, "snapshot"),
        "10, within each": (10, "snapshot"),
        "10, across all": (10, ""),
    }
    results = bench.compare(
        {name: script("snapshots", mirror, "OUT", *way) for name, way in ways.items()}
    )
    peaks = {name: f"{max(map(int, one.printed)) / 1e3:,.0f}" for name, one in results.items()}
    table(f"Near-dedupe, {_SHARDS * _ROWS} rows a snapshot", results, **{"Work folder kB": peaks})


def _size_of(folder: Path) -> int:
    size = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                size += os.path.getsize(os.path.join(parent, name))
    return size


def _peak_of_work(mirror: str, dest: str, count: str, within: str) -> int:
    """The folder is at its largest just before a part of it is removed."""
    work, sizes = Path(dest, "work"), [0]

    def measure(event: str, _: object) -> None:
        if event == "shutil.rmtree":
            sizes.append(_size_of(work))

    sys.addaudithook(measure)
    rp2_utils.near_dedupe(
        Path(dest, "pool"),
        source=mirror,
        snapshots=SNAPSHOTS[-int(count) :],
        within=within or None,
        work_dir=work,
        workers=1,
        progress=False,
    )
    return max(sizes)


if __name__ == "__main__":
    print(_peak_of_work(*sys.argv[1:]))
