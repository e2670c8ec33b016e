"""Each fast path against the standard library's JSON parser."""

import gzip
import io
import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from rp2_utils.read.documents import rows_of
from rp2_utils.read.scores import JsonScores
from rp2_utils.read.shortcuts import json_strings, scan_signals
from rp2_utils.read.signals import WHOLE, SignalLines, cells_of
from rp2_utils.storage.damage import Damage
from tests.support.corpora import SHARD

TEXT = st.text(
    st.sampled_from('\\"/nu0\n\t\x00\x7f\x80é\u07ff\u0800\uffff😀') | st.characters(codec="utf-8")
)
SCORE = st.sampled_from([0.0, 1.0]) | st.sampled_from([None, 0, 1, 10.0, 21.0, -1.0, 0.05, 1e-9])
SPANS = st.lists(st.tuples(st.integers(0, 99), st.just(100), SCORE).map(list), max_size=4)
NAMES = ("ccnet_nlines", "rps_doc_word_count", "rps_lines_num_words")


@settings(max_examples=300)
@given(st.lists(st.tuples(TEXT, st.booleans(), st.booleans()), max_size=6))
def test_unescaping_equals_json_loads(cases):
    literals = [json.dumps(text, ensure_ascii=only_ascii) for text, only_ascii, _ in cases]
    literals = [
        one.replace("/", "\\/") if case[2] else one
        for one, case in zip(literals, cases, strict=True)
    ]
    array = json_strings([Raw(one.encode()) for one in literals])
    array.validate(full=True)
    assert array.to_pylist() == list(map(json.loads, literals))


@st.composite
def signal_files(draw):
    """Lines like the producer's, some with another key order, spacing, or look-alike content."""
    records, lines, usual = [], [], draw(st.permutations([*NAMES, "other"]))
    for row in range(draw(st.integers(1, 4))):
        odd = draw(st.sets(st.sampled_from("knsmut"), max_size=2)) if draw(st.booleans()) else ()
        names = draw(st.permutations(usual)) if "k" in odd else usual
        names = [f"x{names[0]}", *names[1:]] if "n" in odd else names
        metadata = {"url": '","rps_doc_word_count":[[0,1,7]],"' if "u" in odd else "http://a:1/{"}
        metadata |= {"rps_doc_word_count": [[0, 1, 7]]} if "m" in odd else {}
        record = {"id": f"{SHARD.id_prefix}{row}", "metadata": metadata}
        record[WHOLE] = {name: draw(SPANS | st.none()) for name in names}
        if "t" in odd:
            record = dict(draw(st.permutations(list(record.items()))))
        spacing = draw(st.sampled_from([(", ", ": "), (" ,", ":")])) if "s" in odd else (",", ":")
        records.append(record)
        lines.append(json.dumps(record, separators=spacing).encode() + b"\n")
    return records, b"".join(lines)


@settings(max_examples=600)
@given(signal_files(), st.booleans())
def test_picked_signals_equal_json_loads_in_any_key_order_and_spacing(file, whole):
    records, data = file
    fields = (*[WHOLE] * whole, *NAMES)
    blocks = list(SignalLines(io.BytesIO(gzip.compress(data)), SHARD, fields))
    found = [[json.loads(bytes(cell)) for cell in row] for _, cells in blocks for row in cells]
    assert found == [[*[one[WHOLE]] * whole, *map(one[WHOLE].get, NAMES)] for one in records]


def test_the_scan_takes_lines_in_the_producers_form(corpus):
    data = gzip.decompress((corpus / SHARD.path("quality_signals")).read_bytes())
    heads, [counts, last] = scan_signals(
        data, ["rps_doc_word_count", "rps_lines_uppercase_letter_fraction"]
    )
    records = list(map(json.loads, data.splitlines()))
    assert [head.id for head in heads] == [one["id"] for one in records]
    assert list(map(json.loads, counts)) == [one[WHOLE]["rps_doc_word_count"] for one in records]
    assert json.loads(last[0]) == records[0][WHOLE]["rps_lines_uppercase_letter_fraction"]
    assert scan_signals(data[:-9] + b"\n", ["rps_doc_word_count"]) is None


@settings(max_examples=400)
@given(st.lists(SPANS | st.none(), max_size=4), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_line_scores_and_their_aggregates_equal_plain_python(documents, spacing):
    cells = cells_of(
        [[json.dumps(one, separators=spacing).encode() for one in documents]], len(documents)
    )
    lines = JsonScores(np.ones(len(documents), bool), "path", cells, ("name",)).of_lines("name")
    assert lines.present.tolist() == [one is not None for one in documents]
    scores = [[span[2] for span in spans or ()] for spans in documents]
    for how, plain in {
        "sum": sum,
        "min": min,
        "max": max,
        "mean": lambda s: sum(s) / len(s),
    }.items():
        expected = [plain(one) if one and None not in one else np.nan for one in scores]
        np.testing.assert_allclose(lines.aggregate(how), expected, rtol=1e-12, atol=1e-12)


@given(
    st.integers(0, 40_005), st.lists(st.sampled_from([1, 1, 1, 0, 2, -1]), max_size=4), st.data()
)
def test_row_numbers_are_read_from_ids_and_any_odd_id_is_damage(start, steps, data):
    rows = [abs(row) for row in itertools.accumulate(steps, initial=start)]
    ids = [f"{SHARD.id_prefix}{row}" for row in rows]
    assert rows_of(ids, SHARD, "path").tolist() == rows
    place = data.draw(st.integers(0, len(ids) - 1))
    old, new = data.draw(
        st.sampled_from([("head", "tail"), ("gz/", "gz/0"), ("gz/", "gz/-"), ("2023", "\n2023")])
    )
    ids[place] = ids[place].replace(old, new)
    with pytest.raises(Damage, match="another shard"):
        rows_of(ids, SHARD, "path")
