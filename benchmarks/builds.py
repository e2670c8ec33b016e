"""Building from natural text, beside the tokenizer alone and beside datatrove."""

import json
import sys
from dataclasses import replace
from itertools import islice
from pathlib import Path

from isal import igzip

from benchmarks.bench import Bench, by_speed
from benchmarks.measure import RP2, Measured, agree, script, table
from benchmarks.text_peers import megabytes_in
from tools.fetch_models import GPT2, folder_of

# The slow ways get one document in so many, and a run for the cost of starting gets one a shard.
_ONE_IN, _ONE_A_SHARD = 5, 10**9


def building(python: str, mirror: Path, *more: object) -> list:
    words = ["build", "OUT", "--source", mirror, "--tokenizer", folder_of(GPT2), *more]
    return [python, "-m", "rp2_utils", *words]


def build(bench: Bench) -> None:
    def alone(mirror: Path) -> list:
        return [bench.tokenizers_1, *script("text_peers", "inflate_and_encode", mirror, "OUT")[1:]]

    def tokens(name: str, pattern: str) -> int:
        return sum(path.stat().st_size for path in bench.output(name).glob(pattern)) // 2

    floor, ours = "Inflating and encode_batch alone", "rp2 build, tokenizers 1"
    ways = {floor: alone, ours: lambda mirror: building(bench.tokenizers_1, mirror)}
    # This ratio is of four timings, so it needs more runs to be as steady as the others.
    steadier = replace(bench, runs=3 * bench.runs)
    results = _beyond_the_start(steadier, ways, source := bench.repeated_prose)
    agree("tokens", {ours: tokens(ours, "train/*.bin"), floor: int(results[floor].printed[0])})
    by_speed("Build, beyond its start", results, dict.fromkeys(ways, megabytes_in(source)))
    print(f"\nThe build's own report, with its start: {results[ours].printed[-1]}")

    older, peer = "rp2 build, tokenizers 0.2x", "datatrove, tokenizers 0.2x"
    slow = {
        older: lambda mirror: building(sys.executable, mirror),
        peer: lambda mirror: script("text_peers", "datatrove_tokens", mirror, "OUT"),
    }
    results = _beyond_the_start(bench, {ours: ways[ours]}, bench.prose)
    results |= _beyond_the_start(bench, slow, part := _thinned(bench, _ONE_IN))
    agree("tokens", {older: tokens(older, "train/*.bin"), peer: tokens(peer, "data/*.ds")})
    sizes = {ours: megabytes_in(bench.prose)} | dict.fromkeys(slow, megabytes_in(part))
    by_speed("Build of text that is read once, beyond its start", results, sizes)

    words = ["--tokenizer=bytes", "--memory=400MB", "--source"]
    commands = {
        f"{count} shards": [RP2, "build", "OUT", *words, bench.mirror(count, 4000)]
        for count in (3, 30)
    }
    table("Build with --memory 400MB, shards of 4,000 rows", bench.compare(commands))


def llmc(bench: Bench) -> None:
    words = building(bench.tokenizers_1, bench.repeated_prose, "--format")
    results = bench.compare({kind: [*words, kind] for kind in ("megatron", "llmc")})
    manifests = {kind: (bench.output(kind) / "manifest.json").read_text() for kind in results}
    agree("tokens", {kind: str(json.loads(one)["tokens"]) for kind, one in manifests.items()})
    table("A build in each format", results)


def _beyond_the_start(bench: Bench, ways: dict, mirror: Path) -> dict[str, Measured]:
    """Each way's time on the mirror, less its time on a few documents. A way gives a command."""
    few = _thinned(bench, _ONE_A_SHARD)
    commands = {name: way(mirror) for name, way in ways.items()}
    found = bench.compare(commands | {f"{name}, start": way(few) for name, way in ways.items()})
    results = {}
    for name in ways:
        whole, start = found[name], found[f"{name}, start"]
        print(f"\n{name} starts in {start.cpu:.2f} CPU seconds.")
        results[name] = replace(whole, cpu=whole.cpu - start.cpu, clock=whole.clock - start.clock)
    return results


def _thinned(bench: Bench, one_in: int) -> Path:
    root = bench.work / f"prose-one-in-{one_in}"
    for path in bench.prose.glob("documents/*/*/*.json.gz"):
        (target := root / path.relative_to(bench.prose)).parent.mkdir(parents=True, exist_ok=True)
        with igzip.open(path) as lines, igzip.open(target, "wb", 3) as file:
            file.writelines(islice(lines, 0, None, one_in))
    return root
