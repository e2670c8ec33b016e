"""Run benchmarks side by side, check that their outputs agree, and print Markdown tables."""

import argparse
import json
import shutil
import statistics
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import generate
from benchmarks.measure import RP2, agree, folder_of, script, side_by_side, table
from tests.support import corpora, plain
from tests.support.server import Server

TYPED = ["--layout", "typed", "--columns", "doc_id,raw_content,url"]
FILTERED = ["--dedupe", "--filter", "gopher-basic", *TYPED]


@dataclass
class Bench:
    work: Path
    runs: int
    signatures: int
    given: Path | None

    @property
    def mirror(self) -> Path:
        self.given = self.given or generate.mirror(self.work / "mirror", 8)
        return self.given

    def compare(self, commands: dict[str, list]):
        shutil.rmtree(self.work / "out", ignore_errors=True)
        return side_by_side(commands, self.work / "out", self.runs)

    def parquet_files(self, name: str) -> list[Path]:
        return list(folder_of(self.work / "out", name).rglob("*.parquet"))

    def checksum(self, name: str, columns=("doc_id", "raw_content", "url")) -> int:
        tables = (pq.read_table(file, columns=list(columns)) for file in self.parquet_files(name))
        rows = ("\0".join(row.values()) for one in tables for row in one.to_pylist())
        return sum(zlib.crc32(row.encode()) for row in rows)

    def exporting(self, *more: object, source: Path | None = None) -> list:
        return [RP2, "export", "OUT", "--source", source or self.mirror, *more]

    def loading(self, title: str, ways: dict[str, str]) -> None:
        results = self.compare(
            {name: script("loaders", way, self.mirror, "OUT") for name, way in ways.items()}
        )
        found = {name: list(map(json.loads, one.printed)) for name, one in results.items()}
        agree(
            "rows", {name: (runs[0]["rows"], runs[0]["checksum"]) for name, runs in found.items()}
        )
        seconds = {
            name: statistics.median(one["seconds"] for one in runs) for name, runs in found.items()
        }
        first = next(iter(seconds.values()))
        beyond = {name: f"{value:.2f} ({value / first:.2f})" for name, value in seconds.items()}
        table(title, results, **{"Seconds beyond imports (ratio)": beyond})


def export(bench: Bench) -> None:
    def sizes(names) -> dict[str, dict[str, str]]:
        files = {name: bench.parquet_files(name) for name in names}
        return {
            "Output MB": {
                n: f"{sum(f.stat().st_size for f in found) / 1e6:.1f}"
                for n, found in files.items()
                if found
            }
        }

    peers = {"Row at a time": "plain", "DuckDB": "duckdb", "polars": "polars"}
    commands = {name: script("peers", peer, bench.mirror, "OUT") for name, peer in peers.items()}
    floor = {"ISA-L, inflating only": script("peers", "floor", bench.mirror, "OUT")}
    results = bench.compare({"rp2": bench.exporting(*FILTERED), **commands, **floor})
    agree("exports", {name: bench.checksum(name) for name in ("rp2", *peers)})
    table("Dedupe, filter and write parquet", results, **sizes(results))

    datatrove = script("peers", "datatrove", bench.mirror, "OUT")
    results = bench.compare({"rp2": bench.exporting(*TYPED), "datatrove": datatrove})
    agree("exports", {name: bench.checksum(name, ("raw_content", "url")) for name in results})
    table("Documents alone to parquet", results, **sizes(results))


def load(bench: Bench) -> None:
    bench.loading(
        "load_dataset, download mode", {"rp2": "datasets-ours", "Row at a time": "datasets-plain"}
    )


def stream(bench: Bench) -> None:
    ways = {
        "TrainingStream, shuffled": "train",
        "load_dataset(streaming=True)": "datasets-stream-ours",
        "Row at a time": "plain",
        "Row at a time, as a datasets stream": "datasets-stream-plain",
    }
    bench.loading("Streams", ways)
    state = bench.work / "state.json"
    side_by_side({"save": script("loaders", "save-late", bench.mirror, state)}, bench.work, 1)
    ways = {"Fresh start": "fresh", "Resumed at 90% of the epoch": "resume"}
    results = bench.compare(
        {name: script("loaders", way, bench.mirror, state) for name, way in ways.items()}
    )
    seconds = {
        name: f"{statistics.median(json.loads(line)['seconds'] for line in one.printed):.2f}"
        for name, one in results.items()
    }
    table("TrainingStream, to the first row", results, **{"Seconds beyond imports": seconds})


def workers(bench: Bench) -> None:
    two = bench.compare(
        {f"{n} worker(s)": bench.exporting(*FILTERED, "--workers", n) for n in (2, 1)}
    )
    agree("exports", {name: bench.checksum(name) for name in two})
    table("Workers", two)


def memory(bench: Bench) -> None:
    sources = {
        "1 shard": generate.mirror(bench.work / "one", 1),
        "10 shards": generate.mirror(bench.work / "ten", 10),
        "1 shard of ten times the rows": generate.mirror(
            bench.work / "long", 1, 10 * generate.ROWS
        ),
    }
    commands = {name: bench.exporting(*FILTERED, source=source) for name, source in sources.items()}
    long = sources["1 shard of ten times the rows"]
    commands["The same, upstream layout"] = bench.exporting("--dedupe", source=long)
    table("Memory", bench.compare(commands))


def start(bench: Bench) -> None:
    table("Starting", bench.compare({"rp2 --help": [RP2, "--help"], "rp2 plan": [RP2, "plan"]}))


def connections(bench: Bench) -> None:
    def slow(reply) -> None:
        time.sleep(0.1)
        reply.rate = 200_000

    root = corpora.numbered(bench.work / "small", [400] * 64)
    with Server(root) as host:
        host.policy = lambda *_: slow
        words = [RP2, "download", "OUT", "--source", host.url, "--shards=0-63", "--partition=head"]
        words += ["--snapshots=2023-06", "--languages=en", "--connections"]
        results = bench.compare({f"{count} connection(s)": [*words, count] for count in (8, 1)})
    mirrors = {name: plain.files(folder_of(bench.work / "out", name)) for name in results}
    agree("mirrors", {name: hash(frozenset(files.items())) for name, files in mirrors.items()})
    table("Download, at 100 ms a request and 200 kB/s a connection", results)


def near(bench: Bench) -> None:
    results = {}
    for count in (bench.signatures // 10, bench.signatures):
        root = generate.signatures(bench.work / "signatures", count)
        ways = {f"rp2, {count:,}": "ours", f"polars and scipy, {count:,}": "peer"}
        found = bench.compare(
            {name: script("clustering", way, root, "OUT") for name, way in ways.items()}
        )
        agree("clusters", {name: one.printed[0] for name, one in found.items()})
        results |= found
        shutil.rmtree(root)
    table("Clustering signatures", results)


BENCHMARKS = {
    one.__name__: one for one in (export, load, stream, workers, memory, start, connections, near)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(BENCHMARKS)} (default: all)")
    parser.add_argument("--mirror", type=Path, help="complete head or middle shards to use")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--signatures", type=int, default=20_000_000, help="needs 700 bytes each")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {unknown.pop()}")
    with tempfile.TemporaryDirectory(prefix="rp2-bench-") as work:
        bench = Bench(Path(work), args.runs, args.signatures, args.mirror)
        for name in args.names or BENCHMARKS:
            BENCHMARKS[name](bench)


main()
