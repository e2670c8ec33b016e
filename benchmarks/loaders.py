"""Ways to get rows into Python: python -m benchmarks.loaders NAME MIRROR OUT

Each prints JSON: the rows, a checksum of their ids and lengths, and seconds beyond the imports.
"""

import json
import sys
import time
import zlib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import rp2_utils
from benchmarks.peers import upstream_rows


def report(make_rows, first_only: bool = False) -> None:
    began, count, checksum = time.perf_counter(), 0, 0
    for row in make_rows():
        count += 1
        checksum += zlib.crc32(f"{row['doc_id']} {len(row['raw_content'])}".encode())
        if first_only:
            break
    print(json.dumps({"rows": count, "checksum": checksum, "seconds": time.perf_counter() - began}))


def some_of(dataset) -> Iterable[dict]:
    """Enough of a built dataset to compare, and too little to count in the time."""
    return dataset.select([*range(0, len(dataset), 997), len(dataset) - 1])


def main(name: str, source: str, out: str, shards: str = "") -> None:
    """A web server cannot be listed, so it needs the number of `shards`."""
    options = {"source": source}
    if shards:
        options |= {
            "snapshots": "2023-06",
            "languages": "en",
            "partition": "head",
            "shards": range(int(shards)),
        }
    if name.startswith("datasets"):
        import datasets

        plain = {"generator": upstream_rows, "gen_kwargs": {"mirror": Path(source)}}
        ours = partial(rp2_utils.load_dataset, **options, split="train", cache_dir=out)
        ways = {
            "datasets-ours": lambda: some_of(ours()),
            "datasets-plain": lambda: some_of(
                datasets.Dataset.from_generator(**plain, cache_dir=out)
            ),
            "datasets-stream-ours": lambda: ours(streaming=True),
        }
        report(ways[name])
    elif name == "plain":
        report(lambda: upstream_rows(Path(source)))
    else:
        stream = rp2_utils.TrainingStream(**options)
        report(lambda: stream, first_only=name == "first")


if __name__ == "__main__":
    main(*sys.argv[1:])
