"""What all benchmarks share: their inputs, and running commands side by side."""

import json
import shutil
import statistics
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import generate
from benchmarks.measure import RP2, Measured, agree, folder_of, script, side_by_side, table

TYPED = ["--layout", "typed", "--columns", "doc_id,raw_content,url"]
FILTERED = ["--dedupe", "--filter", "gopher-basic", *TYPED]
MOST_SHARDS = 32
# The natural text is read this many times, so that starting a process is a small part of the time.
REPEATS = 6


def selectors(count: int) -> list[str]:
    return ["--snapshots=2023-06", "--languages=en", "--partition=head", f"--shards=0-{count - 1}"]


@dataclass
class Bench:
    work: Path
    runs: int
    signatures: int
    given: Path | None
    against: str | None
    tokenizers_1: str
    given_prose: Path | None

    @cached_property
    def _whole(self) -> Path:
        return self.given or generate.mirror(self.work / "mirror", MOST_SHARDS)

    @property
    def prose(self) -> Path:
        """A mirror of natural text. Without one, figures for tokenising and scoring mislead."""
        return self.given_prose or self.mirror(1)

    @cached_property
    def repeated_prose(self) -> Path:
        root = self.work / "repeated"
        for number, path in enumerate(sorted(self.prose.glob("documents/*/*/*.json.gz")) * REPEATS):
            (folder := root / f"documents/2023-06/{number:04}").mkdir(parents=True)
            (folder / path.name).symlink_to(path.absolute())
        return root

    def mirror(self, shards: int, rows: int | None = None) -> Path:
        """The first shards of the input, whole or cut to their first rows."""
        root = self.work / f"part-{shards}-{rows}"
        return root if root.exists() else generate.part_of(self._whole, root, shards, rows)

    def compare(self, commands: dict[str, list]) -> dict[str, Measured]:
        shutil.rmtree(self.work / "out", ignore_errors=True)
        return side_by_side(commands, self.work / "out", self.runs)

    def output(self, name: str) -> Path:
        return folder_of(self.work / "out", name)

    def parquet_files(self, name: str) -> list[Path]:
        return list(self.output(name).rglob("*.parquet"))

    def checksum(self, name: str, columns=("doc_id", "raw_content", "url")) -> int:
        tables = (pq.read_table(file, columns=list(columns)) for file in self.parquet_files(name))
        rows = ("\0".join(row.values()) for one in tables for row in one.to_pylist())
        return sum(zlib.crc32(row.encode()) for row in rows)

    def exporting(self, source: object, *more: object) -> list:
        return [RP2, "export", "OUT", "--source", source, *more]

    def loading(self, title: str, ways: dict[str, tuple[str, object]], same_rows=True) -> None:
        """Each way is a name in `loaders`, and its source."""
        results = self.compare({name: script("loaders", *way, "OUT") for name, way in ways.items()})
        found = {name: list(map(json.loads, one.printed)) for name, one in results.items()}
        if same_rows:
            agree(
                "rows", {name: (one[0]["rows"], one[0]["checksum"]) for name, one in found.items()}
            )
        seconds = {
            name: statistics.median(one["seconds"] for one in runs) for name, runs in found.items()
        }
        first = next(iter(seconds.values()))
        beyond = {name: f"{value:.2f} ({value / first:.2f})" for name, value in seconds.items()}
        table(title, results, **{"Seconds beyond imports (ratio)": beyond})


def by_speed(title: str, results: dict[str, Measured], megabytes: dict[str, float]) -> None:
    """For commands that were given different amounts of text."""
    speeds = {name: megabytes[name] / one.cpu for name, one in results.items()}
    first = next(iter(speeds.values()))
    columns = {
        "MB of text": {name: f"{size:.0f}" for name, size in megabytes.items()},
        "MB a CPU second": {name: f"{speed:.2f}" for name, speed in speeds.items()},
        "Time for equal text": {name: f"{first / speed:.2f}" for name, speed in speeds.items()},
    }
    table(title, results, **columns)
