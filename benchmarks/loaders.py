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


def main(name: str, mirror: Path, out: str) -> None:
    if name.startswith("datasets"):
        import datasets

        plain = {"generator": upstream_rows, "gen_kwargs": {"mirror": mirror}}
        ours = partial(rp2_utils.load_dataset, source=mirror, split="train", cache_dir=out)
        ways = {
            "datasets-ours": lambda: some_of(ours()),
            "datasets-plain": lambda: some_of(
                datasets.Dataset.from_generator(**plain, cache_dir=out)
            ),
            "datasets-stream-ours": lambda: ours(streaming=True),
            "datasets-stream-plain": lambda: datasets.IterableDataset.from_generator(**plain),
        }
        report(ways[name])
    elif name == "plain":
        report(lambda: upstream_rows(mirror))
    else:
        stream = rp2_utils.TrainingStream(source=mirror)
        if name == "save-late":
            total = sum(1 for _ in stream)
            sum(1 for _ in zip(range(total * 9 // 10), stream, strict=False))
            Path(out).write_text(json.dumps(stream.state_dict()))
        elif name == "resume":
            stream.load_state_dict(json.loads(Path(out).read_text()))
        report(lambda: stream, first_only=name != "train")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
