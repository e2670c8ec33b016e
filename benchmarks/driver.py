"""What a build costs its driver and its Dask scheduler, for each shard.

The shards are tiny, so that the driver's share shows. `--scheduler slurm` runs as on a cluster,
with TLS, but scripts stand in for Slurm, and start two workers on this machine.
"""

import json
import os
import resource
import sys
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.measure import Failed, once, script
from rp2_utils.corpus.shard import DOCUMENTS, NUMBERS, SNAPSHOTS, Shard
from tools import made_up

SIZES, TRILLION_TOKENS = (2_000, 20_000), 130_000
# What 1,280 cores need, and what a node can spare.
MOST_MILLISECONDS, MOST_MEGABYTES = 4, 2_000
_SRUN = """#!/bin/bash
while [[ $1 == --* ]]; do shift; done
tee >("$@") | "$@"
"""
_SCONTROL = """#!/bin/bash
if [[ $2 == hostnames ]]; then echo here; exit; fi
echo "JobId=1 JobName=benchmark
   NumNodes=1 NumCPUs=2 NumTasks=2 CPUs/Task=1
     Nodes=here CPU_IDs=0-1 Mem=8000"
"""
_ALLOCATION = ["SLURM_JOB_ID=1", "SLURM_NTASKS=2", "SLURMD_NODENAME=here"]


def driver(bench: Bench) -> None:
    folder = bench.work / "driver"
    folder.mkdir()
    for name, text in (("srun", _SRUN), ("scontrol", _SCONTROL)):
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    for place in range(max(SIZES)):
        shard = Shard.named(f"{SNAPSHOTS[-1 - place // NUMBERS]}/{place % NUMBERS:04d}/en_head")
        rows = [made_up.document(shard, 0, f"shard {place}")]
        made_up.write_lines(folder / "mirror", shard, DOCUMENTS, rows)

    print("\n### The driver of a build\n\n| Shards | CPU s | CPU ms a shard | Peak MB | Clock s |")
    print("|---|---|---|---|---|")
    used = []
    for size in SIZES:
        command = script("driver", folder / f"out-{size}", folder / "mirror", size)
        run = once(["env", f"PATH={folder}:{os.environ['PATH']}", *_ALLOCATION, *command])
        seconds, megabytes = json.loads(run.printed[-1])
        used.append((1000 * seconds / size, megabytes))
        print(
            f"| {size:,} | {seconds:.1f} | {used[-1][0]:.2f} | {megabytes:.0f} | {run.clock:.0f} |"
        )
    growth = (used[1][1] - used[0][1]) / (SIZES[1] - SIZES[0])
    expected = used[1][1] + growth * (TRILLION_TOKENS - SIZES[1])
    print(f"\nAt {1000 * growth:.1f} kB a shard, {TRILLION_TOKENS:,} would take {expected:.0f} MB.")
    if max(one[0] for one in used) > MOST_MILLISECONDS or expected > MOST_MEGABYTES:
        raise Failed(f"The limits are {MOST_MILLISECONDS} ms a shard and {MOST_MEGABYTES} MB.")


def _build(dest: Path, mirror: Path, shards: int) -> None:
    """Prints the CPU seconds and peak MB of this process, which holds the scheduler too."""
    import rp2_utils

    count = min(shards, NUMBERS)
    report = rp2_utils.build(
        dest,
        source=mirror,
        snapshots=SNAPSHOTS[-shards // count :],
        shards=range(count),
        languages="en",
        partition="head",
        tokenizer="bytes",
        scheduler="slurm",
    )
    assert report.shards == shards
    used = resource.getrusage(resource.RUSAGE_SELF)
    print(json.dumps([used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6]))


if __name__ == "__main__":
    _build(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
