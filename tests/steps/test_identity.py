"""What a user's step depends on decides whether its work is reused."""

import os
import re
import threading

import pytest

import rp2_utils
from rp2_utils import Keep, UsageError
from tests.support import builds, corpora, plain
from tests.support.running import python

SMALL = {"source": "demo", "languages": "it", "columns": "doc_id"}
# Each has VALUE where the test puts one letter or another.
GLOBALS = {
    "pandas": "import pandas\nS = pandas.Series(['VALUE', 'z'])\ndef f(row): return len(S)",
    "polars": "import polars\nS = polars.Series(['VALUE', 'z'])\ndef f(row): return len(S)",
    "options": "import pyarrow.compute as pc\nO = pc.MatchSubstringOptions('VALUE')\n"
    "def f(row): return O is not None",
    "order": "D = dict.fromkeys(['VALUE', 'a', 'b'])\ndef f(row): return next(iter(D))",
    "attribute": "def f(row): return f.word\nf.word = 'VALUE'",
    "wrapper": "import functools\nclass Wrap:\n"
    "    def __init__(self, g, word): functools.update_wrapper(self, g); self.word = word\n"
    "    def __call__(self, row): return self.word\nf = Wrap(lambda row: 1, 'VALUE')",
    "partial": "import functools\ndef g(word, row): return word\n"
    "f = functools.update_wrapper(functools.partial(g, 'VALUE'), g)",
    "cached": "import functools\n@functools.cache\ndef g(): return g.word\ng.word = 'VALUE'\n"
    "def f(row): return g()",
    "default": "import msgspec\nclass C(msgspec.Struct):\n    word: str = 'VALUE'\n"
    "def f(row): return C().word",
    "from a set": "D = dict.fromkeys({'VALUE', *'uvwxyz'}, 1)\nT = str.maketrans(D)\n"
    "def f(row): return D['z'] + D.get('y') + any(c in D for c in 'x'.translate(T))",
    "argument": "def g(VALUE=0, **rest): return 1 + VALUE\ndef f(row): return g(a=1)",
}


def step_file(folder, code, letter):
    folder.mkdir(exist_ok=True)
    text = code.replace("VALUE", letter) + "\nimport rp2_utils\nSTEP = rp2_utils.Keep(f, name='s')"
    (folder / "rules.py").write_text(text)
    return f"{folder}/rules.py:STEP"


@pytest.mark.parametrize("kind", GLOBALS)
def test_a_changed_value_is_refused_and_an_equal_one_is_not(tmp_path, kind, caplog):
    def export(letter):
        steps = step_file(tmp_path, GLOBALS[kind], letter)
        return rp2_utils.export(tmp_path / "out", steps=steps, **SMALL)

    assert (export("a").shards_reused, export("a").shards_reused) == (0, 3)
    assert "cannot be compared" not in caplog.text
    with pytest.raises(UsageError, match="differs in step s"):
        export("b")


def test_a_refusal_names_the_version_that_carries_work_through_a_harmless_edit(tmp_path):
    before, after = (lambda row: True), (lambda row: 1)
    rp2_utils.export(tmp_path, steps=Keep(before), **SMALL)
    state = rp2_utils.TrainingStream(steps=Keep(before), **SMALL).state_dict()
    for resume in (
        lambda step: rp2_utils.export(tmp_path, steps=step, **SMALL),
        lambda step: rp2_utils.TrainingStream(steps=step, **SMALL).load_state_dict(state),
    ):
        with pytest.raises(UsageError, match="differs in step keep") as raised:
            resume(Keep(after))
        resume(Keep(after, version=re.search(r'version="(.+?)"', str(raised.value))[1]))


def test_staged_rows_of_a_step_with_no_identity_are_reused_under_its_version(
    host, tmp_path, caplog
):
    options = {"source": host.url, **corpora.ONLY_PLAIN}
    with pytest.raises(UsageError, match="too few"):
        rp2_utils.build(tmp_path, rows=99, steps=Keep(with_lock()), **options)
    host.reset()
    version = re.search(r'version="(.+?)"', caplog.text)[1]
    report = rp2_utils.build(tmp_path, steps=Keep(with_lock(), version=version), **options)
    assert (report.rows_kept, host.log) == (23, [])


def test_those_values_have_the_same_identity_in_the_next_process(tmp_path):
    steps = [step_file(tmp_path / kind, code, "a") for kind, code in GLOBALS.items()]
    code = "import sys, rp2_utils\nfor step in sys.argv[1:]:\n"
    code += f"    print(rp2_utils.export(step[:-9], steps=step, **{SMALL}).shards_reused)"
    found = [python(code, *steps, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"]
    assert found == ["0\n" * len(steps), "3\n" * len(steps)]


def with_lock():
    lock = threading.Lock()
    return lambda row: not lock.locked()


def with_model():
    import torch

    model = torch.nn.Linear(1, 1)
    return lambda row: model.in_features


@pytest.mark.parametrize("make", [with_lock, with_model])
@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_a_value_with_no_identity_warns_and_reuse_needs_a_version(tmp_path, caplog, job, make):
    first = job(tmp_path, steps=Keep(make()), **SMALL)
    version = re.search(r'cannot be compared.*version="(.+?)"', caplog.text)[1]
    with pytest.raises(UsageError, match=f'cannot be reused.*version="{version}"'):
        job(tmp_path, steps=Keep(make()), **SMALL)
    assert job(tmp_path, steps=Keep(make(), version=version), **SMALL).rows_kept == first.rows_kept
    with pytest.raises(UsageError, match="differs in step keep"):
        job(tmp_path, steps=Keep(make(), version=2), **SMALL)


def test_staged_and_cached_rows_of_a_step_with_no_identity_are_made_again(tmp_path):
    lock = threading.Lock()
    options = SMALL | {"steps": Keep(lambda row: lock.locked() == row["doc_id"].endswith("/0"))}
    cache = {"split": "train", "cache_dir": str(tmp_path / "cache")}
    with pytest.raises(UsageError, match="too few"):
        rp2_utils.build(tmp_path / "out", rows=99, **options)
    others = plain.ids(rp2_utils.load_dataset(**options, **cache))
    with lock:
        rp2_utils.build(tmp_path / "out", **options)
        firsts = plain.ids(rp2_utils.load_dataset(**options, **cache))
    assert [one.endswith("/0") for one in others + firsts] == [False] * 11 + [True] * 3
    assert sorted(builds.ids(tmp_path / "out")) == sorted(firsts)


@pytest.mark.parametrize(
    "open_stream",
    [
        rp2_utils.TrainingStream,
        lambda **how: rp2_utils.load_dataset(streaming=True, **how)["train"],
    ],
    ids=["TrainingStream", "datasets"],
)
def test_a_checkpoint_of_a_step_with_no_identity_continues_with_the_version_it_names(open_stream):
    def resumed(**how):
        stream = open_stream(steps=Keep(with_lock(), **how), **SMALL)
        stream.load_state_dict(state)
        return list(stream)

    first = open_stream(steps=Keep(with_lock()), **SMALL)
    rows = iter(first)
    next(rows)
    state = first.state_dict()
    with pytest.raises(UsageError, match="cannot be reused") as raised:
        resumed()
    assert resumed(version=re.search(r'version="(.+?)"', str(raised.value))[1]) == list(rows)
