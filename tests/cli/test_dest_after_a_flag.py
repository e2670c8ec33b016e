"""A flag that takes several values swallows a DEST that follows it."""

import os
from pathlib import Path

import pytest

from rp2_utils.cli.main import main


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.py").write_text("from rp2_utils import Keep\nA, B = Keep(repr), Keep(len)")
    for name in ("gsm", "empty"):
        Path(name).mkdir()
    for name in ("a.csv", "gsm/b.csv"):
        Path(name).write_text("which of the nine words here is the odd one")


def export(words):
    return main(["export", "--source=demo", "--languages=it", "--workers=1", *words.split()])


@pytest.mark.parametrize(
    "words",
    [
        "--step s.py:A s.py:B",
        "--decontaminate a.csv gsm/",
        "--decontaminate a.csv gsm/*.csv",
        "--decontaminate a.csv a.csv,gsm",
        "--decontaminate a.csv misspelt.jsonl",
        "--step s.py:A one --decontaminate a.csv two",
    ],
)
def test_a_word_that_may_be_the_flags_is_not_taken_for_dest(words, capsys):
    before = sorted(Path().rglob("*"))
    assert export(words) == 2
    assert "ambiguous" in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize(
    "words",
    [
        "--step s.py:A out",
        "--step s.py:A out:v1",
        "--decontaminate a.csv out",
        "--decontaminate a.csv empty",
        "--step s.py:A s.py:B --decontaminate a.csv out",
        "--decontaminate a.csv gsm --step s.py:A out",
    ],
)
def test_any_other_last_word_is_dest_on_the_first_run_and_the_next(words):
    assert (export(words), export(words)) == (0, 0)
    assert "manifest.json" in os.listdir(words.split()[-1])
