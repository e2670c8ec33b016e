"""From minhash files to clusters: python -m benchmarks.clustering ours|peer FOLDER OUT

Each prints the number of documents dropped, the sum of their rows, and the largest cluster.
`ours_freeing_disk` deletes FOLDER once it is read, which saves a quarter of the disk. It first
prints the CPU and clock seconds that this took, since they are no part of the job.
"""

import shutil
import sys
import time
from pathlib import Path

import numpy as np

COLUMN, BANDS = "signature_sim0.8", 9
MEMORY = 10**9


def ours(files: list[Path], root: Path, out: Path, frees_disk=False) -> tuple[int, int, int]:
    """The stages that `rp2 near-dedupe --memory 1GB` runs between reading and writing text."""

    from rp2_utils.corpus.shard import Shard, bands_column
    from rp2_utils.exports.dedupe import band_records
    from rp2_utils.exports.graph import cluster, rows_in
    from rp2_utils.exports.sorted_runs import EVERYTHING, Workspace, rows_within
    from rp2_utils.options.parsed import Options
    from rp2_utils.read.joins import MinhashFile
    from rp2_utils.run.loop import JobLoop, ThisThread
    from rp2_utils.storage.folder import Folder
    from rp2_utils.work.staging import Stages

    def bands(path: Path) -> list[np.ndarray]:
        shard, column = Shard.named(str(path)), bands_column("0.8")
        with path.open("rb") as file:
            read = MinhashFile(file, shard, [column])
        return [band_records(shard, read.numbers, read.bands[column], BANDS)]

    stages = Stages(Folder.at(out), "steps", JobLoop(ThisThread()))
    workspace = Workspace(stages, rows_within(Options(memory=MEMORY).running))
    records = workspace.step("bands", bands, files, 3)
    if frees_disk:
        cpu, clock = time.process_time(), time.perf_counter()
        shutil.rmtree(root)
        print(time.process_time() - cpu, time.perf_counter() - clock)
    found = cluster(records, workspace)
    rows = sum(int(rows_in(chunk[0]).sum()) for chunk in found.members.chunks(EVERYTHING, 10**6))
    return found.members.rows(), rows, int(found.sizes.read()[1].max())


def ours_freeing_disk(files: list[Path], root: Path, out: Path) -> tuple[int, int, int]:
    return ours(files, root, out, frees_disk=True)


def peer(files: list[Path], root: Path, out: Path) -> tuple[int, int, int]:
    """In memory, with polars and scipy. Bands become 64-bit hashes, or 20 million would not fit."""
    import polars as pl
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    hashes = [pl.col(COLUMN).list.get(band).hash().alias(str(band)) for band in range(BANDS)]
    row = pl.col("id").str.split("/").list.last().cast(pl.Int64).alias("row")
    frame = pl.concat(pl.read_parquet(file).select(row, *hashes) for file in files).with_row_index()
    edges = pl.concat(
        frame.select("index", first=pl.col("index").min().over(str(band))).filter(
            pl.col("index") != pl.col("first")
        )
        for band in range(BANDS)
    )
    ends = (edges["index"].to_numpy(), edges["first"].to_numpy())
    graph = coo_array((np.ones(len(edges), bool), ends), shape=(len(frame), len(frame)))
    labels = pl.Series(connected_components(graph, directed=False)[1])
    dropped = frame["row"].filter(~labels.is_first_distinct())
    return len(dropped), dropped.sum(), int(np.bincount(labels).max())


if __name__ == "__main__":
    root = Path(sys.argv[2])
    print(globals()[sys.argv[1]](sorted(root.glob("minhash/*/*/*")), root, Path(sys.argv[3])))
