"""Every column, filter and command agrees on which lines are rows, and on what is damaged."""

import gzip
import io
import json
import random

import pytest

import rp2_utils
from rp2_utils import CorruptFileError
from rp2_utils.storage.damage import line_blocks
from tests.support import plain
from tests.support.corpora import SHARD, one_shard
from tests.support.running import export_rows
from tools.made_up import write_lines

WAYS = [
    {"columns": "doc_id", "filter": "c4"},
    {"filter": "c4"},
    {"layout": "typed", "filter": "c4"},
    {"layout": "typed", "columns": "default,lines,quality_signals", "filter": "c4"},
]
ALL_IDS = [f"{SHARD.id_prefix}{row}" for row in range(6)]


def verdicts(root, folder):
    """The ids that each way of reading gives, or "damaged", and whether verify agrees."""
    found = []
    for number, options in enumerate(WAYS):
        try:
            found.append(plain.ids(export_rows(folder / str(number), source=root, **options)))
        except CorruptFileError:
            found.append("damaged")
    assert found == [found[0]] * len(WAYS)
    assert rp2_utils.verify(root, workers=1).ok == (found[0] != "damaged")
    return found[0]


@pytest.mark.parametrize(
    ("field", "written", "expected"),
    [
        ("perplexity", "NaN", None),
        ("language_score", "-Infinity", None),
        ("perplexity", "1e999", None),
        ("length", "10.0", 10),
        ("nlines", "NaN", None),
        ("line_ids", "[1.0, 2]", [1, 2]),
        ("title", '"half \\ud83d"', "half \ufffd"),
        ("raw_content", '"\\ude00 and \\ud83d\\ude00"', "\ufffd and 😀"),
    ],
)
def test_what_json_loads_reads_is_a_document(tmp_path, field, written, expected):
    root = tmp_path / "in"
    documents, _ = one_shard(root)
    documents[2] = json.dumps(documents[2] | {field: "HERE"}).replace('"HERE"', written).encode()
    write_lines(root, SHARD, "documents", documents)
    assert verdicts(root, tmp_path) == ALL_IDS
    report = rp2_utils.export(tmp_path / "out", source=root, layout="typed")
    assert plain.exported(tmp_path / "out")[2][field] == expected
    assert report.gaps == ({"rows_with_lone_surrogates": 1} if "\\u" in written else {})


@pytest.mark.parametrize("field", ["length", "title", "line_ids"])
def test_a_field_of_the_wrong_type_is_damage_to_every_job(tmp_path, field):
    documents, _ = one_shard(tmp_path / "in")
    documents[2][field] = {"not": "right"}
    write_lines(tmp_path / "in", SHARD, "documents", documents)
    assert verdicts(tmp_path / "in", tmp_path) == "damaged"


def with_odd_signal(root, row, name, written):
    _, signals = one_shard(root)
    signals[row]["quality_signals"][name] = "HERE"
    line = json.dumps(signals[row], separators=(",", ":"))
    signals[row] = line.replace('"HERE"', written).encode()
    write_lines(root, SHARD, "quality_signals", signals)


ODD_LISTS = ["[[0,1,NaN]]", "[[0,1,-Infinity]]", "[[0,1,1e999]]", "[[0,1]]", "[[0,1,oops]]"]


@pytest.mark.parametrize("row", [0, 3])
@pytest.mark.parametrize("written", [*ODD_LISTS, '[[0,1,"x"]]', "NaN"])
def test_a_score_that_is_no_number_is_null_whether_or_not_a_rule_uses_it(tmp_path, written, row):
    root = tmp_path / "in"
    with_odd_signal(root, row, "ccnet_perplexity", written)
    assert verdicts(root, tmp_path / "unused") == ALL_IDS
    found = plain.exported(tmp_path / "unused/2")[row]
    assert (found["ccnet_perplexity"], found["rps_doc_word_count"]) == (None, 60)
    assert rp2_utils.stats(source=root).signals["en"]["ccnet_perplexity"]["nulls"] == 1
    with_odd_signal(root, row, "rps_doc_num_sentences", written)
    assert verdicts(root, tmp_path / "used") == ALL_IDS[:row] + ALL_IDS[row + 1 :]


@pytest.mark.parametrize("written", ["3", '"three"', "{}"])
def test_a_signal_that_is_no_list_is_damage_even_if_no_rule_uses_it(tmp_path, written):
    with_odd_signal(tmp_path / "in", 3, "ccnet_perplexity", written)
    assert verdicts(tmp_path / "in", tmp_path) == "damaged"


def test_a_signals_line_whose_start_is_not_json_is_skipped_by_every_job(tmp_path):
    _, signals = one_shard(tmp_path / "in")
    line = json.dumps(signals[3] | {"id_int": 7}, separators=(",", ":"))
    signals[3] = line.replace('"id_int":7', '"id_int":oops').encode()
    write_lines(tmp_path / "in", SHARD, "quality_signals", signals)
    assert verdicts(tmp_path / "in", tmp_path) == ALL_IDS[:3] + ALL_IDS[4:]


def test_a_broken_list_is_counted_where_the_whole_map_is_written(tmp_path):
    with_odd_signal(tmp_path / "in", 2, "rps_doc_word_count", "[[0,835,1x]]")
    report = rp2_utils.export(tmp_path / "out", source=tmp_path / "in")
    assert report.gaps == {"unreadable_signals": 1}


@pytest.mark.parametrize(
    "written",
    [
        '[[0,1,1x]],"rps_doc_curly_bracket":3,"other":[]',
        '[[0,1,1x]],"rps\\u005fdoc_curly_bracket":[]',
        '[]},"quality_signals":{"ccnet_length":[[0,1,1x]]',
    ],
    ids=["a number for a list", "an escaped name", "a second map"],
)
def test_a_line_is_not_read_around_a_broken_list_if_that_loses_more(tmp_path, written):
    with_odd_signal(tmp_path / "in", 2, "rps_doc_word_count", written)
    assert verdicts(tmp_path / "in", tmp_path) == [*ALL_IDS[:2], *ALL_IDS[3:]]
    report = rp2_utils.export(tmp_path / "out", source=tmp_path / "in")
    assert report.gaps == {"bad_signal_lines": 1, "rows_without_signals": 1}


@pytest.mark.parametrize("end", ["1e30", "-5"])
def test_stats_takes_no_impossible_length_from_the_signals(tmp_path, end):
    def stats(name, end):
        with_odd_signal(tmp_path / name, 2, "ccnet_length", f"[[0,{end},1]]")
        return rp2_utils.stats(source=tmp_path / name, filter="c4", workers=1)

    odd, empty = stats("odd", end), stats("empty", "0")
    assert odd.gaps == {"unreadable_signals": 1}
    assert odd.recipes == empty.recipes


@pytest.mark.parametrize("component", ["documents", "quality_signals"])
@pytest.mark.parametrize(
    ("lines", "bad", "is_damage"), [(6, 2, False), (6, 3, True), (300, 3, False), (299, 3, True)]
)
def test_past_two_bad_lines_and_one_percent_a_file_is_damaged(
    tmp_path, component, lines, bad, is_damage
):
    root = tmp_path / "in"
    good = one_shard(root, lines, words=5)[component == "quality_signals"]
    write_lines(root, SHARD, component, [good[0], *[b"not JSON"] * bad, *good[1 + bad :]])
    assert rp2_utils.verify(root, workers=1).ok != is_damage
    if is_damage:
        with pytest.raises(CorruptFileError, match=f"{bad} of its {lines} lines are not") as error:
            rp2_utils.export(tmp_path / "out", source=root)
        assert error.value.path == SHARD.path(component)
    else:
        gap = "bad_document_lines" if component == "documents" else "bad_signal_lines"
        assert rp2_utils.export(tmp_path / "out", source=root).gaps[gap] == bad


class CountingFile(io.BytesIO):
    bytes_read = 0

    def read(self, size):
        self.bytes_read += len(data := super().read(size))
        return data


def test_a_gzip_member_for_each_line_is_read_in_few_blocks_and_a_few_times_at_most():
    rng = random.Random(0)
    lines = [
        rng.randbytes(rng.choice([0, 2000, 20_000])).hex().encode() + b"\n" for _ in range(300)
    ]
    file = CountingFile(b"".join(map(gzip.compress, [b"", *lines, b""])))
    blocks = list(line_blocks(file, "path"))
    assert b"".join(blocks) == b"".join(lines)
    assert len(blocks) < 20
    assert file.bytes_read < 3 * len(file.getvalue())


def with_other_text(document):
    text = document["raw_content"] + " More."
    return document | {"raw_content": text, "length": len(text)}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda one: one | {"url": "https://other.example/"}, "row 4 has another URL"),
        (with_other_text, "row 4 has another length"),
        (lambda one: with_other_text(one) | {"length": None}, "row 4 has another length"),
    ],
)
def test_a_document_never_gets_the_signals_of_another(tmp_path, change, cause):
    root = tmp_path / "in"
    documents, signals = one_shard(root)
    write_lines(root, SHARD, "documents", [*documents[:4], change(documents[4]), documents[5]])
    for order in (signals, [signals[5], signals[4], signals[0]]):
        write_lines(root, SHARD, "quality_signals", order)
        assert verdicts(root, tmp_path) == "damaged"
        with pytest.raises(CorruptFileError, match=f"{SHARD.path('documents')}: {cause}"):
            rp2_utils.export(tmp_path / "out", source=root)
    report = rp2_utils.download(tmp_path / "copy", source=root)
    assert [cause in failure.error for failure in report.failed] == [True]


def test_a_url_with_another_query_or_signals_with_no_url_still_match(tmp_path):
    documents, signals = one_shard(tmp_path / "in")
    documents[1]["url"] += "?seen=1"
    del signals[2]["metadata"], signals[3]["quality_signals"]["ccnet_length"]
    write_lines(tmp_path / "in", SHARD, "documents", documents)
    write_lines(tmp_path / "in", SHARD, "quality_signals", signals)
    assert verdicts(tmp_path / "in", tmp_path) == ALL_IDS
