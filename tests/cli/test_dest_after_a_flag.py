"""A word after a flag that can take it is that flag's value, and never DEST."""

import os
from pathlib import Path

import pytest

from rp2_utils.cli.main import main

INPUTS = ["a.csv", "legal.txt", "s.py"]


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("s.py").write_text("from rp2_utils import Keep\nA, B = Keep(repr), Keep(len)")
    Path("a.csv").write_text("which of the nine words here is the odd one")
    Path("legal.txt").write_text("example.org")


def run(words):
    job, *rest = words.split()
    return main([job, "--source=demo", "--languages=it", "--workers=1", *rest])


@pytest.fixture
def refusal(capsys):
    def refusal(words):
        assert (run(words), sorted(os.listdir())) == (2, INPUTS)
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize("words", ["export --dedupe selecton", "export out --dedupe selecton"])
def test_a_misspelt_dedupe_is_refused_with_the_values_that_it_takes(words, refusal):
    message = refusal(words)
    assert "Valid values: true, false, selection." in message
    assert ("DEST is missing" in message) == ("out" not in words)


@pytest.mark.parametrize(
    ("words", "taken"),
    [
        ("export --dedupe out", "--dedupe took 'out'"),
        ("export --dedupe selection", "--dedupe took 'selection'"),
        ("near-dedupe --step s.py:A out", "--step took 'out'"),
        ("build --exclude legal.txt out", "--exclude took 'out'"),
        ("export --decontaminate a.csv out --decontaminate a.csv", "--decontaminate took 'out'"),
        (
            "export --step s.py:A s.py:B --dedupe out",
            "--dedupe took 'out' and --step took 's.py:B'",
        ),
    ],
)
def test_a_flag_that_may_have_taken_dest_is_named_with_the_cure(words, taken, refusal):
    message = refusal(words)
    assert f"DEST is missing, and {taken} as a value. Put DEST before the flags" in message


@pytest.mark.parametrize("flags", ["", "--dedupe", "--step s.py:A", "--filter c4"])
def test_no_flag_is_blamed_that_took_only_what_it_needs(flags, refusal):
    assert "DEST is missing. For example" in refusal(f"export {flags}")


@pytest.mark.parametrize(
    "words",
    [
        "export out --step s.py:A s.py:B --exclude legal.txt --dedupe",
        "export --filter gopher-basic out",
        "export --step=s.py:A out",
    ],
)
def test_dest_may_stand_wherever_no_flag_can_take_it(words):
    assert run(words) == 0
    assert "manifest.json" in os.listdir("out")
