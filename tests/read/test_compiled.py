"""The compiled path against the plain one, and both against `json.loads`."""

import gzip
import importlib.util
import json
import random
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rp2_utils.read import compiled
from rp2_utils.read.documents import rows_of
from rp2_utils.read.json_lines import JsonValues
from rp2_utils.read.scores import JsonScores
from rp2_utils.storage.damage import Damage
from tests.support import both_paths
from tests.support.both_paths import SHARD
from tests.support.running import rp2

# What a mutation puts into a line.
PIECES = [
    *(bytes([byte]) for byte in b'"\\[]{},: \t\r\n\x00\x1f\x7f\x80\xc3\xe0\xed\xf4\xff-+.eE019nu'),
    *(b"null", b"NaN", b"true", b"-0", b"-0.0", b"1e999", b"1e-99", b"10.0", b"9" * 16, b"1" * 45),
    *(b"\\ud800", b"\\udc00", b"\\u0000", b"\\u0069", b"\xed\xa0\x80", b"\xc0\xaf", b"[" * 20),
    *(b'"url":1,', b'"length":null,', b'"raw_content":null,', b'"id":"x",', b'"metadata":[],'),
    *(b'"ccnet_length":null,', b'"ccnet_length":5,', b'"ccnet_nlines":{},', b'"new":[1],'),
    *(b'"quality_signals":{},', b'"quality_signals":[1],', b"[0,1,2,3],", b"[],", b"]}}"),
]


@pytest.fixture(autouse=True)
def compiled_path_on(monkeypatch):
    monkeypatch.delenv("RP2_PLAIN_READER", raising=False)


@pytest.fixture(scope="module")
def with_plain_loops(tmp_path_factory):
    """The module as it is built for a processor without SSE2."""
    path = tmp_path_factory.mktemp("scan") / "_scan.so"
    words = ["cc", "-O1", "-Wall", "-Werror", "-shared", "-fPIC", "-DRP2_PLAIN_LOOPS", "-o", path]
    source = Path(compiled.__file__).with_name("_scan.c")
    subprocess.run([*words, f"-I{sysconfig.get_path('include')}", source], check=True)
    return importlib.util.module_from_spec(importlib.util.spec_from_file_location("_scan", path))


@pytest.fixture(params=["as built", "plain loops"])
def each_build(request, monkeypatch):
    if request.param == "plain loops":
        monkeypatch.setattr(compiled, "_scan", request.getfixturevalue("with_plain_loops"))


def test_the_module_was_built_and_the_command_says_which_path_is_in_use(monkeypatch):
    assert "compiled reader" in rp2("--version").stdout
    monkeypatch.setenv("RP2_PLAIN_READER", "1")
    assert "plain reader" in rp2("--version").stdout


def test_the_compiled_path_takes_the_producers_lines(corpus, each_build):
    document, *signals = both_paths.ordinary_lines()
    documents = gzip.decompress((corpus / SHARD.path("documents")).read_bytes()) + document
    assert len(compiled.scan_documents(documents, ("raw_content",), "S")) == 24
    lines = gzip.decompress((corpus / SHARD.path("quality_signals")).read_bytes()) + signals[1]
    for fields in (both_paths.NAMES, (*both_paths.NAMES, "quality_signals")):
        rows, values = compiled.scan_signals(lines, fields, SHARD.id_prefix)
        assert rows.tolist() == [*range(23), 17]
        assert compiled.scores(values.block, values.spans_of("rps_lines_num_words"))


@pytest.mark.slow
def test_both_paths_agree_on_lines_that_are_changed_at_random(each_build):
    rng, lines = random.Random(0), both_paths.ordinary_lines()
    for _ in range(500):
        kind = rng.choice([lines[:1] * 2, lines[1:]])
        data = bytearray(b"\n".join(kind) + rng.choice([b"", b"\n", b"\r\n"]))
        for _ in range(rng.choice([1, 1, 2])):
            after_marks = [n + 1 for n, byte in enumerate(data) if byte in b'{[,:"']
            start = rng.choice([rng.randrange(len(data)), rng.choice(after_marks)])
            data[start : start + rng.choice([0, 0, 1, 2, 9])] = rng.choice([b"", *PIECES])
        both_paths.check(bytes(data))


@pytest.mark.slow
@pytest.mark.any_version
def test_both_paths_agree_on_a_line_that_is_cut_anywhere(each_build):
    for line in both_paths.ordinary_lines()[:2]:
        for end in range(len(line)):
            both_paths.check(line + b"\n" + line.replace(b"gz/0", b"gz/1")[:end])


@settings(max_examples=60)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs"])), min_size=1), st.booleans())
def test_texts_equal_those_that_were_written(each_build, texts, is_ascii):
    lines = (json.dumps({"raw_content": text}, ensure_ascii=is_ascii) for text in texts)
    values = compiled.scan_documents("\n".join(lines).encode(), ("raw_content",), "S")
    data, offsets = compiled.texts(values.block, values.spans_of("raw_content"))
    assert [part.tobytes().decode() for part in np.split(data, offsets[1:-1])] == texts


SCORES = st.one_of(
    st.none(),
    st.integers(-(2**70), 2**70),
    st.floats(allow_nan=False, allow_infinity=False),
    st.floats(-1e6, 1e6).map(lambda value: round(value, 8)),
)


@given(st.lists(st.none() | st.lists(SCORES, max_size=4), min_size=1), st.sampled_from([",", ", "]))
def test_scores_and_their_aggregates_equal_plain_python(documents, comma):
    lists = [one and [[0, 1, score] for score in one] for one in documents]
    cells = [json.dumps(one, separators=(comma, ":")).encode() for one in lists]
    scores = JsonScores(np.ones(len(cells), bool), "", JsonValues.of({"name": cells}, len(cells)))
    expected = np.array([score for one in documents for score in one or ()], float)
    assert set(both_paths.by_both_paths(lambda: scores.of_lines("name").scores.tolist())) == {
        repr(expected.tolist())
    }
    lines = scores.of_lines("name")
    assert lines.present.tolist() == [one is not None for one in documents]
    for how, plainly in {"sum": sum, "min": min, "max": max}.items():
        values = [
            plainly(map(float, one)) if one and None not in one else None for one in documents
        ]
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(lines.aggregate(how), np.array(values, float))


@pytest.mark.parametrize("span", [(-1, 2), (3, 2), (0, 8), (0, 2**31 - 1)])
def test_spans_outside_the_block_or_too_large_for_the_output_are_refused(span):
    spans, ends = np.array([span], np.int32), np.zeros(1, np.int32)
    for function in ("copies", "texts", "numbers", "scores"):
        convert = getattr(compiled._scan, function)
        assert not convert(b"[[0,0,0]]"[:7], spans, np.empty(99), ends)
        assert not convert(b"[[0,0,0]]", np.array([(0, 9)], np.int32), np.empty(0), ends)


@pytest.mark.parametrize("number", ["", "01", "-1", "1.0", "1\n", "١", "1234567890"])
def test_an_id_with_an_odd_row_number_is_damage(number):
    ids = [f"{SHARD.id_prefix}{row}" for row in (0, 999_999_999)]
    assert rows_of(ids, SHARD, "path").tolist() == [0, 999_999_999]
    with pytest.raises(Damage, match="id of another shard"):
        rows_of([*ids, SHARD.id_prefix + number], SHARD, "path")
