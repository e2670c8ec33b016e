import inspect
import subprocess

import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.options.parsed import ACCEPTED
from tests.support.isolation import ROOT
from tests.support.running import BIN
from tools.write_options import rendered


def test_the_signatures_and_the_reference_page_are_as_the_options_are_declared():
    stale = [path.name for path, text in rendered().items() if path.read_text() != text]
    assert not stale, "Run: python -m tools.write_options"


@pytest.mark.parametrize("name", ACCEPTED)
def test_each_keyword_is_typed_and_explained_and_a_mistyped_one_gets_the_nearest(name):
    function = getattr(rp2_utils, name)
    parameters = inspect.signature(function).parameters
    assert set(ACCEPTED[name]) <= set(parameters)
    for parameter in parameters.values():
        assert parameter.kind is not parameter.VAR_KEYWORD
        assert parameter.annotation is not parameter.empty
        assert (
            f"{parameter.name}: " in function.__doc__ or f"`{parameter.name}`" in function.__doc__
        )
    last = list(parameters)[-1]
    with pytest.raises(UsageError, match=f"Did you mean '{last}'"):
        function(**{f"{last}x": 1})


PROGRAM = """import rp2_utils
report: rp2_utils.ExportReport = rp2_utils.export("out", languages=["it"], workers=2)
rp2_utils.export("out", language="it")
rp2_utils.download("out", connections="many")
rp2_utils.TrainingStream(sed=1)
rp2_utils.load_dataset(split="train", dedup=True)
rp2_utils.load_dataset("togethercomputer/RedPajama-Data-V2", "sample", streaming=True, dedupe=True)
report.rows_writen
"""


def test_mypy_finds_a_wrong_option_in_a_users_program(tmp_path):
    (tmp_path / "mine.py").write_text(PROGRAM)
    words = [BIN / "mypy", tmp_path / "mine.py"]
    found = subprocess.run(words, cwd=ROOT, capture_output=True, text=True).stdout
    lines = {int(line.split(":")[1]) for line in found.splitlines() if ": error:" in line}
    assert lines == {3, 4, 5, 6, 8}
