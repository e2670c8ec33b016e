"""Exporting, loading and streaming from a folder."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
from pyarrow import feather

from benchmarks import generate
from benchmarks.bench import FILTERED, MOST_SHARDS, TYPED, Bench
from benchmarks.clustering import MEMORY
from benchmarks.measure import RP2, agree, once, script, table


def export(bench: Bench) -> None:
    def sizes(names) -> dict[str, dict[str, str]]:
        files = {name: bench.parquet_files(name) for name in names}
        totals = {name: sum(f.stat().st_size for f in found) for name, found in files.items()}
        return {"Output MB": {name: f"{size / 1e6:.1f}" for name, size in totals.items() if size}}

    mirror = bench.mirror(8)
    commands = {"rp2": bench.exporting(mirror, *FILTERED)}
    commands["rp2, plain reader"] = ["env", "RP2_PLAIN_READER=1", *commands["rp2"]]
    _save_kept_rows(bench, mirror)
    if bench.against:
        earlier = bench.work / "earlier"
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ".", earlier], check=True)
        subprocess.run(["git", "-C", earlier, "checkout", "--quiet", bench.against], check=True)
        commands[f"rp2 at {bench.against}"] = ["env", f"PYTHONPATH={earlier}", *commands["rp2"]]
    peers = {"DuckDB": "duckdb", "polars": "polars", "Row at a time": "plain"}
    peers["The floor: inflating, and writing the same parquet"] = "floor"
    commands |= {name: script("peers", peer, mirror, "OUT") for name, peer in peers.items()}
    results = bench.compare(commands)
    agree("exports", {name: bench.checksum(name) for name in commands})
    table("Dedupe, filter and write parquet, 8 shards", results, **sizes(results))

    datatrove = script("peers", "datatrove", bench.mirror(2), "OUT")
    results = bench.compare(
        {"rp2": bench.exporting(bench.mirror(2), *TYPED), "datatrove": datatrove}
    )
    agree("exports", {name: bench.checksum(name, ("raw_content", "url")) for name in results})
    table("Documents alone to parquet, 2 shards", results, **sizes(results))


def _save_kept_rows(bench: Bench, mirror: Path) -> None:
    """For the floor, which is to write the same rows without finding them."""
    exported, kept = bench.work / "exported", mirror.with_name("kept-rows")
    once([RP2, "export", exported, "--source", mirror, *FILTERED])
    kept.mkdir(exist_ok=True)
    for number, path in enumerate(exported.glob("data/*/*/*.parquet")):
        feather.write_feather(pq.read_table(path), kept / f"{number}.arrow", "uncompressed")
    shutil.rmtree(exported)


def load(bench: Bench) -> None:
    ways = {
        "load_dataset": "datasets-ours",
        "Row at a time, into from_generator": "datasets-plain",
    }
    bench.loading("Download mode, 1 shard", {n: (way, bench.mirror(1)) for n, way in ways.items()})


def stream(bench: Bench) -> None:
    ways = {
        "TrainingStream, shuffled": "train",
        "load_dataset(streaming=True)": "datasets-stream-ours",
        "Row at a time": "plain",
    }
    bench.loading("Streams, 2 shards", {name: (way, bench.mirror(2)) for name, way in ways.items()})
    ways = {"Of 1 shard": ("first", bench.mirror(1)), "Of 8 shards": ("first", bench.mirror(8))}
    bench.loading("TrainingStream, to the first row", ways, same_rows=False)


def steps(bench: Bench) -> None:
    (rules := bench.work / "rules.py").write_text(
        "import rp2_utils\nSTEP = rp2_utils.Keep(lambda row: len(row['raw_content']) > 0)\n"
    )
    plain = bench.exporting(bench.mirror(2), *FILTERED)
    results = bench.compare(
        {
            "Filtered export": plain,
            "With a trivial Keep": [*plain, "--step", f"{rules}:STEP"],
            "With masking": [*plain, "--mask", "emails,ips"],
        }
    )
    table("Steps, 2 shards", results)


def stats(bench: Bench) -> None:
    typed = bench.work / "typed"
    once([RP2, "export", typed, "--source", bench.mirror(4), "--layout", "typed"])
    sources = {"A typed export": typed, "Its mirror": bench.mirror(4)}
    words = [RP2, "stats", "--filter", "c4", "--quantiles=0.5", "--source"]
    results = bench.compare({name: [*words, source] for name, source in sources.items()})
    printed = {name: once([*words, source]).printed for name, source in sources.items()}
    # Only the first paragraph, since a typed export has no quantiles of line signals.
    agree("counts", {name: tuple(lines[: lines.index("")]) for name, lines in printed.items()})
    table("Stats, 4 shards", results)
    shutil.rmtree(typed)


def workers(bench: Bench) -> None:
    plain = bench.exporting(bench.mirror(MOST_SHARDS), *FILTERED, "--workers")
    results = bench.compare({f"{count} worker(s)": [*plain, count] for count in (2, 1)})
    manifests = {name: (bench.output(name) / "manifest.json").read_text() for name in results}
    agree("exports", manifests)
    table(f"Filtered export, {MOST_SHARDS} shards", results)


def start(bench: Bench) -> None:
    commands = {
        "python": [sys.executable, "-c", ""],
        "rp2 --help": [RP2, "--help"],
        "rp2 plan": [RP2, "plan"],
    }
    table("Starting", bench.compare(commands))


def near(bench: Bench) -> None:
    """The larger size runs once, and without the peer, to keep the benchmark short."""
    root, large = bench.work / "signatures", bench.signatures
    small = large // 10
    expected = {"The generator": str(generate.signatures(root, small))}
    ways = {f"polars and scipy, {small:,}": "peer", f"rp2, {small:,}": "ours"}
    results = bench.compare(
        {name: script("clustering", way, root, "OUT") for name, way in ways.items()}
    )
    agree("clusters", expected | {name: one.printed[0] for name, one in results.items()})
    peer, ours = results.values()
    for folder in (root, bench.work / "out"):
        shutil.rmtree(folder)

    expected = {"The generator": str(generate.signatures(root, large))}
    larger = once(script("clustering", "ours_freeing_disk", root, bench.work / "out"))
    shutil.rmtree(bench.work / "out")
    agree("clusters", expected | {"rp2": larger.printed[-1]})
    cpu, clock = map(float, larger.printed[0].split())
    larger = replace(larger, cpu=larger.cpu - cpu, clock=larger.clock - clock)
    targets = {
        f"rp2, {small:,}": f"{ours.cpu / peer.cpu:.2f} times the peer's CPU (at most 1.25)",
        f"rp2, {large:,}": f"{larger.cpu / ours.cpu:.1f} times the CPU of a tenth (at most 13)",
    }
    targets[f"rp2, {large:,}"] += f", {larger.megabytes:.0f} MB (at most {MEMORY // 10**6})"
    results[f"rp2, {large:,}"] = larger
    table(f"Clustering signatures, with --memory {MEMORY / 1e9:g}GB", results, Target=targets)
