"""Scores are the library's, from the compiled scorer and from the plain one."""

import random

import pytest

from tests.support import classifiers
from tests.support.corpora import PLAIN
from tests.support.running import export_rows
from tools import made_up

BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
WORDS = ["the", "cat", "größe", "€5", "日本語", "😀", "a", "é", "–", "Â", "x\x1fy", "p\xa0q"]
ODD = [
    *(
        "",
        "   ",
        "\0",
        "the\0cat",
        "q" * 5000,
        "é" * 2500,
        "the " * 256,
        "the cat " * 900,
        "a " * 999,
    ),
    *(f"the{one}cat{one}" for one in BREAKS),
    *(f"{one}größe{one}" for one in "\t\x1f\xa0\u1680\u2003\u202f\u205f\u3000\u200b"),
    *("the __label__0 cat", "the __label__none cat", "the </s> cat", "</s>", "unseen words only"),
]
KINDS = {
    "words": ({}, 2),
    "word n-grams": ({"wordNgrams": 3}, 2),
    "character n-grams": ({"minn": 1, "maxn": 4}, 2),
    "five labels": ({"wordNgrams": 2, "minn": 3, "maxn": 5}, 5),
    "one-vs-all": ({"wordNgrams": 2, "loss": "ova"}, 3),
}


@pytest.mark.parametrize("kind", KINDS)
def test_scores_equal_the_librarys(kind, tmp_path, monkeypatch):
    (how, labels), rng = KINDS[kind], random.Random(1)
    labelled = [
        (number % labels, " ".join(rng.choices(WORDS + WORDS[number % labels :: labels] * 2, k=9)))
        for number in range(300)
    ]
    model = classifiers.train(tmp_path / "model.bin", labelled, **how)
    mixed = [
        "".join(rng.choices([*WORDS, *BREAKS[: rng.randint(1, 10)], *"\0\t     "], k=90))
        for _ in range(60)
    ]
    texts = [*ODD, *mixed, *(text for _, text in labelled[:40])]
    made_up.write_corpus(tmp_path / "in", {PLAIN: texts})
    options = {"source": tmp_path / "in", "score": {"one": f"{model}:1"}}
    ours = [row["one"] for row in export_rows(tmp_path / "compiled", **options)]
    theirs = [classifiers.library_score(model, 1, text) for text in texts]
    assert max(theirs) - min(theirs) > 0.5
    assert ours == pytest.approx(theirs, abs=0.01 if "loss" in how else 0.0001)
    monkeypatch.setenv("RP2_PLAIN_READER", "1")
    assert [row["one"] for row in export_rows(tmp_path / "plain", **options)] == ours


def test_a_text_in_which_the_model_knows_nothing_has_no_score(tmp_path):
    labelled = [("hq", "the " * 9), ("cc", "cat " * 9)]
    model = classifiers.train(tmp_path / "model.bin", labelled, minCount=5)
    made_up.write_corpus(tmp_path / "in", {PLAIN: ["dog", "the"]})
    rows = export_rows(tmp_path / "out", source=tmp_path / "in", score=f"q={model}:hq")
    assert classifiers.library_score(model, "hq", "dog") is None
    assert [row["q"] is None for row in rows] == [True, False]
