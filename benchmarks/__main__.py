"""Run benchmarks side by side, check that their outputs agree, and print Markdown tables."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import builds, classifier, driver, network, reading, snapshots, text, training_sets
from benchmarks.bench import MOST_SHARDS, Bench
from benchmarks.measure import Failed

BENCHMARKS = {
    one.__name__: one
    for one in (
        *(
            reading.start,
            reading.export,
            reading.steps,
            reading.stats,
            reading.load,
            reading.stream,
        ),
        *(builds.build, builds.llmc, text.compute, text.decontaminate, text.sizes),
        *(training_sets.blend, training_sets.exclude, training_sets.look),
        training_sets.copies,
        *(network.overlap, network.connections, reading.workers, reading.near),
        classifier.score,
        snapshots.within,
        driver.driver,
    )
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument(
        "--mirror", type=Path, help=f"with shards 2023-06/0000-00{MOST_SHARDS - 1}/en_head"
    )
    parser.add_argument("--prose", type=Path, help="a mirror of natural text, for score and builds")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--signatures",
        type=int,
        default=20_000_000,
        help="the larger size; needs 700 bytes of disk each",
    )
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit's export")
    parser.add_argument("--tokenizers-1", default=sys.executable, help="a Python with tokenizers 1")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {unknown.pop()}")
    status = 0
    with tempfile.TemporaryDirectory(prefix="rp2-bench-") as work:
        bench = Bench(
            Path(work),
            args.runs,
            args.signatures,
            args.mirror,
            args.against,
            args.tokenizers_1,
            args.prose,
        )
        for name in args.names or BENCHMARKS:
            began = time.monotonic()
            try:
                BENCHMARKS[name](bench)
            except Failed as failure:
                print(f"\n{name} FAILED. {failure}")
                status = 1
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return status


sys.exit(main())
