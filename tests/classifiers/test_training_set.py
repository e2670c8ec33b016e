"""The manual's commands, from a mirror to tokens, beside a plain oracle."""

from collections import Counter

import pytest

from tests.support import builds, classifiers, plain
from tests.support.running import rp2


def run(*words):
    done = rp2(*words)
    assert done.returncode == 0, done.stderr


def test_a_scored_pool_gives_each_document_its_copies(corpus, model, tmp_path):
    pool, build = tmp_path / "pool", tmp_path / "build"
    selection = ["--source", corpus, "--languages=en", "--filter=gopher-basic"]
    words = ["--within=snapshot", "--columns=default,cluster_size", f"--score=quality={model}:hq"]
    run("near-dedupe", pool, *selection, *words)
    rows = plain.exported(pool)
    scores = [classifiers.library_score(model, "hq", row["raw_content"]) for row in rows]
    assert [row["quality"] for row in rows] == pytest.approx(scores, abs=1e-4)

    run("build", build, "--source", pool, "--tokenizer=bytes", "--copies=quality=40%:1,80%:3,95%:7")
    ranked, counts = sorted(row["quality"] for row in rows), Counter()
    for percent, count in ((40, 1), (80, 3), (95, 7)):
        for row in rows:
            if row["quality"] >= ranked[len(rows) * percent // 100]:
                counts[row["doc_id"]] = count
    built = builds.rows(build)
    assert (Counter(plain.ids(built)), set(counts.values())) == (counts, {1, 3, 7})
    texts = {row["doc_id"]: row["raw_content"].encode() for row in rows}
    assert all(bytes(row["input_ids"][:-1]) == texts[row["doc_id"]] for row in built)


def test_one_build_scores_and_copies(corpus, model, out):
    words = ["--tokenizer=bytes", f"--score=quality={model}:hq", "--copies=quality=0.5:2"]
    run("build", out, "--source", corpus, "--partition=head", "--languages=en", *words)
    good = {
        row["doc_id"]: 2
        for row in plain.rows(corpus)
        if "en_head" in row["doc_id"]
        and classifiers.library_score(model, "hq", row["raw_content"]) >= 0.5
    }
    assert good and Counter(builds.ids(out)) == good
