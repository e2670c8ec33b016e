"""`--score` beside the fastText library, with a model of DCLM's shape."""

import sys
import time
from pathlib import Path

import pyarrow.parquet as pq

from benchmarks.bench import REPEATS, Bench
from benchmarks.measure import Failed, once, script, table
from benchmarks.text_peers import texts_in
from tests.support import classifiers


def score(bench: Bench) -> None:
    prose, model = bench.prose, bench.work / "model.bin"
    texts = [text for batch in texts_in(prose) for text in batch]
    labelled = (("hq" if text.count(",") > 45 else "cc", text) for text in texts)
    classifiers.train(model, labelled, dim=100, wordNgrams=2, bucket=2_000_000, epoch=1)
    source = bench.repeated_prose
    plain = bench.exporting(source, "--layout=typed", "--workers=1")
    plain += ["--columns=doc_id,raw_content"]
    scoring = ["env", f"RP2_CACHE={bench.work}/cache", *plain, f"--score=quality={model}:hq"]
    folding = once([bench.work / "first" if word == "OUT" else word for word in scoring])
    library = script("classifier", source, model)
    results = bench.compare({"Export": plain, "With --score": scoring, "The library": library})
    title = f"Scoring with a model of {model.stat().st_size / 1e6:.0f} MB"
    table(title, results | {"With --score, first run": folding})

    rows = pq.read_table(bench.parquet_files("With --score")[0]).to_pylist()
    gap = max(
        abs(row["quality"] - classifiers.library_score(model, "hq", row["raw_content"]))
        for row in rows
    )
    if gap > 0.001:
        raise Failed(f"a score differs from the library's by {gap}")
    megabytes = REPEATS * sum(len(text.encode()) for text in texts) / 1e6
    ours = results["With --score"].cpu - results["Export"].cpu
    theirs = min(map(float, results["The library"].printed))
    print(
        f"\nFor {megabytes:.0f} MB of text, --score adds {ours:.2f} CPU seconds, and the library's "
        f"scoring alone takes {theirs:.2f}: {theirs / ours:.1f} times as long. Scores differ by at "
        f"most {gap:.5f}."
    )


def _time_the_library(mirror: Path, model: Path) -> None:
    """Prints the CPU seconds of scoring alone, without those of loading the model and the text."""
    classifiers.loaded(model)
    seconds = 0.0
    for batch in texts_in(mirror):
        began = time.process_time()
        for text in batch:
            classifiers.library_score(model, "hq", text)
        seconds += time.process_time() - began
    print(seconds)


if __name__ == "__main__":
    _time_the_library(*map(Path, sys.argv[1:]))
