"""Whole-process measurements of commands that are run in turn, so that they share any noise."""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

RP2 = str(Path(sys.executable).with_name("rp2"))
# A small parent, because a child's peak memory starts at that of the process that forked it.
_TIMER = """
import resource, subprocess, sys, time
began = time.perf_counter()
code = subprocess.call(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(time.perf_counter() - began, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
sys.exit(code)
"""
_POOLS = ("POLARS_MAX_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS")
_ONE_THREAD = dict.fromkeys(_POOLS, "1")
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0", "PYTHONDONTWRITEBYTECODE": ""}


class Failed(Exception):
    """A command failed, or two that should agree did not."""


@dataclass(frozen=True)
class Measured:
    """`megabytes` is the peak of the largest single process."""

    clock: float
    cpu: float
    megabytes: float
    printed: list[str]


def script(module: str, *args: object) -> list[str]:
    return [sys.executable, "-m", f"benchmarks.{module}", *map(str, args)]


def once(command: Sequence[object]) -> Measured:
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | _ONE_THREAD | _OFFLINE | {"HF_HOME": home, "RP2_CACHE": home}
        words = [sys.executable, "-c", _TIMER, *map(str, command)]
        done = subprocess.run(words, capture_output=True, text=True, env=env)
    if done.returncode:
        raise Failed(f"{command} failed:\n{done.stderr[-3000:]}")
    *printed, used = done.stdout.splitlines()
    return Measured(*map(float, used.split()), printed)


def side_by_side(commands: dict[str, list], out: Path, runs: int) -> dict[str, Measured]:
    """Medians. "OUT" in a command stands for `out`/NAME, which keeps the last run's output."""
    results: dict[str, list[Measured]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            shutil.rmtree(place := folder_of(out, name), ignore_errors=True)
            results[name].append(once([place if word == "OUT" else word for word in command]))
    return {
        name: Measured(
            statistics.median(one.clock for one in found),
            statistics.median(one.cpu for one in found),
            statistics.median(one.megabytes for one in found),
            [one.printed[-1] for one in found if one.printed],
        )
        for name, found in results.items()
    }


def folder_of(out: Path, name: str) -> Path:
    return out / "".join(filter(str.isalnum, name))


def table(title: str, results: dict[str, Measured], **more: dict[str, str]) -> None:
    """Ratios are to the first row."""
    first = next(iter(results.values()))
    heads = ["", "CPU s", "Clock s", "Peak MB", "CPU ratio", "Clock ratio", *more]
    print(f"\n### {title}\n\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for name, one in results.items():
        cells = [name, f"{one.cpu:.2f}", f"{one.clock:.2f}", f"{one.megabytes:.0f}"]
        cells += [f"{one.cpu / first.cpu:.2f}", f"{one.clock / first.clock:.2f}"]
        print(f"| {' | '.join([*cells, *(column.get(name, '') for column in more.values())])} |")
    sys.stdout.flush()


def agree(what: str, answers: dict[str, object]) -> None:
    if len(set(answers.values())) != 1:
        raise Failed(f"The {what} differ: {answers}")
