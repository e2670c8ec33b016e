"""Computing signals, decontaminating, and the sizes of a shard and of one document's build."""

import json
import random
import sys
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks import generate
from benchmarks.bench import Bench, by_speed
from benchmarks.builds import building
from benchmarks.measure import RP2, agree, once, script, table
from benchmarks.text_peers import megabytes_in, texts_in
from rp2_utils.corpus.shard import DOCUMENTS
from tools import made_up


def compute(bench: Bench) -> None:
    whole, part = bench.mirror(3), bench.mirror(1, 600)
    sizes = {whole: megabytes_in(whole), part: megabytes_in(part)}
    words, cache = script("text_peers", "our_signals", part, "OUT"), bench.work / "numba"
    runs = {name: once(["env", f"NUMBA_CACHE_DIR={cache}", *words]) for name in ("First", "Second")}
    table("Compiling the kernels", runs)
    once(words)  # fills the usual cache of compiled code

    def compare(title: str, inputs: dict[str, tuple[list, Path]]) -> None:
        results = bench.compare({name: command for name, (command, _) in inputs.items()})
        by_speed(title, results, {name: sizes[mirror] for name, (_, mirror) in inputs.items()})

    def peer(name: str, mirror: Path) -> tuple[list, Path]:
        return script("text_peers", name, mirror, "OUT"), mirror

    compare(
        "All signals and minhash",
        {"The kernels": peer("our_signals", whole), "Plain Python": peer("plain_signals", part)},
    )
    gopher = bench.exporting(whole, "--compute", "all", "--filter", "gopher")
    compare(
        "Gopher from the text",
        {"rp2 export": (gopher, whole), "datatrove": peer("datatrove_gopher", part)},
    )


def decontaminate(bench: Bench) -> None:
    mirror, rng, file = bench.mirror(3), random.Random(0), bench.work / "test-set.txt"
    # 20,000 texts of 62 words: a million 13-grams. One in a hundred is from the corpus.
    corpus = [words for text in next(texts_in(mirror)) if len(words := text.split()) >= 62]
    vocabulary = [word for words in corpus for word in words if word.isalpha()]
    texts = (
        rng.choices(vocabulary, k=62) if n % 100 else rng.choice(corpus)[:62] for n in range(20_000)
    )
    file.write_text("\n".join(map(" ".join, texts)))
    words = ["--columns", "doc_id", "--decontaminate", file]
    # The peer is slow, so it gets a part. Our run on it also compiles the kernels.
    part, warm = bench.mirror(1), bench.work / "warm"
    once([RP2, "export", warm, "--source", part, *words])
    ours, peer = "rp2 export", "A set of tuples"
    results = bench.compare(
        {ours: bench.exporting(mirror, *words), peer: script("text_peers", "tuple_set", part, file)}
    )
    dropped = json.loads((warm / "manifest.json").read_text())["dropped"]["contaminated"]
    agree("drops", {ours: dropped, peer: int(results[peer].printed[0])})
    sizes = {ours: megabytes_in(mirror), peer: megabytes_in(part)}
    by_speed("Decontamination against a million n-grams", results, sizes)


def sizes(bench: Bench) -> None:
    """What a shard takes on disk, and what tokenising one large document takes in memory."""
    mirror = bench.mirror(1)
    once([RP2, "export", exported := bench.work / "upstream", "--source", mirror])
    rows = pq.read_table(next(exported.glob("data/*/*/*")))
    amounts = {
        "Documents, signals and duplicates, as fetched": sum(
            path.stat().st_size for path in mirror.glob("*/*/*/*")
        ),
        "The four upstream columns, uncompressed": rows.nbytes,
        "The text alone": rows["raw_content"].nbytes,
    }
    print("\n### A shard\n\n| | MB |\n|---|---|")
    print(*(f"| {name} | {size / 1e6:.0f} |" for name, size in amounts.items()), sep="\n")
    text, commands = "\n".join(rows["raw_content"][:3000].to_pylist()), {}
    for length in (1000, 4_000_000):
        source, shard = bench.work / f"document-{length}", generate.shard(0)
        made_up.write_lines(source, shard, DOCUMENTS, [made_up.document(shard, 0, text[:length])])
        for version, python in (("1", bench.tokenizers_1), ("0.2x", sys.executable)):
            commands[f"{length:,} characters, tokenizers {version}"] = building(python, source)
    table("Building one document", bench.compare(commands))
