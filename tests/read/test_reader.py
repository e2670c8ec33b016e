import gzip
import json
import random
import zlib

import pytest

import rp2_utils
from rp2_utils import CorruptFileError
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS
from tests.support import corpora, plain
from tests.support.corpora import NO_DUPLICATES, NO_SIGNALS, SHARD, TAIL, one_shard
from tests.support.running import export_rows
from tools.made_up import write_duplicates, write_lines


@pytest.fixture
def root(tmp_path):
    return tmp_path / "mirror"


@pytest.mark.parametrize("dedupe", [False, True])
@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_rows_equal_those_of_a_plain_reader(corpus, out, dedupe, kind):
    found = export_rows(out, source=corpus, dedupe=dedupe, format=kind)
    assert found == plain.rows(corpus, dedupe)
    assert list(found[0]) == ["raw_content", "doc_id", "meta", "quality_signals"]


def test_listed_files_and_tail_signals_are_never_requested(host, corpus, listing, out, caplog):
    report = rp2_utils.export(out, source=host.url, listing=listing, dedupe=True)
    assert plain.exported(out) == plain.rows(corpus, dedupe=True)
    needed = plain.files(corpus, "documents", "quality_signals", "duplicates")
    assert sorted((one.method, one.path[1:]) for one in host.log) == [
        ("GET", p) for p in sorted(needed)
    ]
    assert report.gaps == {
        "listed_documents": 1,
        "listed_duplicates": 1,
        "listed_quality_signals": 1,
        "rows_without_signals": 20,
    }
    for subject in (NO_DUPLICATES, NO_SIGNALS, corpora.NO_DOCUMENTS, "tail shards"):
        assert caplog.text.count(subject) == 1


def test_unknown_is_null_and_never_false(corpus, out):
    marks = {}
    for row in export_rows(out, source=corpus, layout="typed", columns="doc_id,is_duplicate"):
        marks.setdefault(row["doc_id"].split(".")[0], set()).add(row["is_duplicate"])
    assert (marks[TAIL], marks[NO_DUPLICATES], marks[NO_SIGNALS]) == (
        {None},
        {False},
        {False, True},
    )


def test_the_typed_layout_has_every_field_and_signal(corpus, out):
    found = export_rows(out, source=corpus, layout="typed", columns="default,lines")
    for row, record in zip(found, plain.records(corpus), strict=True):
        signals = record.pop("signals") or {}
        scores = {name: [span[2] for span in spans] for name, spans in signals.items()}
        scores |= {name: scores[name][0] for name in DOCUMENT_SIGNALS if name in scores}
        assert row == dict.fromkeys(row) | record | scores
    assert len(found[0]) == 1 + 16 + 36 + 1 + 6


@pytest.mark.parametrize(
    ("options", "components"),
    [
        ({"columns": "raw_content,meta"}, {"documents"}),
        ({"columns": "raw_content", "dedupe": True}, {"documents", "duplicates"}),
        ({"columns": "raw_content", "filter": "c4"}, {"documents", "quality_signals"}),
        ({"columns": "url,word_count", "layout": "typed"}, {"documents", "quality_signals"}),
    ],
)
def test_only_the_components_needed_are_fetched(host, out, options, components):
    rp2_utils.export(out, source=host.url, **corpora.ONLY_PLAIN, **options)
    assert {one.path.split("/")[1] for one in host.log} == components


@pytest.mark.parametrize("order", ["gaps", "reversed", "shuffled", "short"])
def test_signals_are_joined_by_id_across_blocks(root, out, order):
    documents, signals = one_shard(root, 60)
    for number, (document, line) in enumerate(zip(documents, signals, strict=True)):
        document["raw_content"] *= 400
        line["quality_signals"]["unknown_to_us"] = [[0, 1, number]] * 9000
    chosen = {
        "gaps": signals[1:20] + signals[45::2],
        "reversed": signals[::-1],
        "shuffled": random.Random(0).sample(signals, 50),
        "short": signals[:3],
    }[order]
    write_lines(root, SHARD, "documents", documents)
    write_lines(root, SHARD, "quality_signals", chosen)
    report = rp2_utils.export(out, source=root)
    assert plain.exported(out) == plain.rows(root)
    assert report.gaps.get("rows_without_signals", 0) == 60 - len(chosen)


BAD_LINES = [
    b"",
    b"not json",
    b"[1]",
    b'{"url": "u", "digest": "d"}',
    b'{"url": "u", "digest": "d", "raw_content": null}',
    b'{"url": "u", "digest": "d", "raw_content": "\xff"}',
    b'{"url": "u", "digest": "d", "raw_content": "a"} ' * 2,
    b'{"url": "u", "digest": "d", "raw_content": "a"}' * 2,
    b'{"deep": ' + b"[" * 100_000,
]


@pytest.mark.parametrize("line", BAD_LINES, ids=range(len(BAD_LINES)))
def test_a_line_that_is_no_document_is_counted_and_later_rows_keep_their_numbers(
    root, out, line, caplog
):
    documents, signals = one_shard(root)
    expected = plain.rows(root)
    documents[2], signals[4] = line, line
    write_lines(root, SHARD, "documents", documents)
    write_lines(root, SHARD, "quality_signals", signals)
    report = rp2_utils.export(out, source=root)
    expected[4]["quality_signals"] = {"is_duplicate": False}
    assert plain.exported(out) == expected[:2] + expected[3:]
    assert report.gaps == {
        "bad_document_lines": 1,
        "bad_signal_lines": 1,
        "rows_without_signals": 1,
    }
    assert f"{SHARD.path('documents')}: skipped 1 line" in caplog.text


def test_gzip_members_crlf_an_unended_last_line_and_an_empty_map_change_nothing(root, out):
    documents, signals = one_shard(root)
    signals[1]["quality_signals"] = {}
    write_lines(root, SHARD, "quality_signals", signals)
    expected = plain.rows(root)
    data = "\r\n".join(map(json.dumps, documents)).encode()
    members = (gzip.compress(part) for part in (data[:100], b"", data[100:]))
    (root / SHARD.path("documents")).write_bytes(b"".join(members))
    assert export_rows(out, source=root) == expected


def test_files_that_disagree_are_corrupt(root, tmp_path):
    def refused(message, **options):
        with pytest.raises(CorruptFileError, match=message):
            rp2_utils.export(tmp_path / message[:8].replace(".", ""), source=root, **options)
        return one_shard(root)

    documents, signals = one_shard(root)
    write_lines(root, SHARD, "documents", documents[:4])
    refused("quality_signals/.*row 5 is past the last document")
    write_lines(root, SHARD, "quality_signals", [*signals, signals[0]])
    refused("two lines for row 0")
    write_duplicates(root, SHARD, {1: documents[2]["digest"]})
    refused("duplicates/.*row 1 has another digest")
    write_lines(root, SHARD, "documents", [b"{}"] * 6)
    refused("not one line is a document")
    write_lines(root, SHARD, "documents", [one | {"length": "long"} for one in documents[:1]])
    refused("row 0 has a wrong field.*length", layout="typed")
    signals[3]["quality_signals"]["rps_doc_num_sentences"] = 3
    write_lines(root, SHARD, "quality_signals", signals)
    refused("is not a list of", filter="c4")


def test_no_altered_byte_of_a_duplicates_file_changes_the_rows(root):
    from rp2_utils.read.joins import DuplicatesFile
    from rp2_utils.read.mirror import ShardCheck
    from rp2_utils.storage.damage import Damage

    documents, _ = one_shard(root, 30, 5)
    write_duplicates(root, SHARD, {n: documents[n]["digest"] for n in (1, 3, 11, 20)})
    path, check, caught = root / SHARD.path("duplicates"), ShardCheck(SHARD), 0
    with (root / SHARD.path("documents")).open("rb") as file:
        check.check("documents", file)
    data = path.read_bytes()
    for place in range(len(data)):
        for bit in (1, 2, 8):
            path.write_bytes(data[:place] + bytes([data[place] ^ bit]) + data[place + 1 :])
            with path.open("rb") as file:
                try:
                    check.check("duplicates", file)
                except Damage:
                    caught += 1
                else:
                    assert sorted(DuplicatesFile(file, SHARD).digests) == [1, 3, 11, 20], (
                        place,
                        bit,
                    )
    assert caught > len(data) // 2


@pytest.mark.parametrize(
    ("piece", "times", "limit"),
    [
        (b"x" * (1 << 20), 65, "64 MiB for a line"),
        (b"\n" * (1 << 20), 3, "2,000,000 lines"),
        pytest.param(
            b"x" * (1 << 20) + b"\n", 4100, "4 GiB inflated", marks=pytest.mark.any_version
        ),
    ],
    ids=["line", "lines", "size"],
)
def test_a_file_past_a_limit_is_refused_and_not_fetched_again(root, out, piece, times, limit):
    from tests.support.server import Server

    one_shard(root)
    (root / SHARD.path("documents")).write_bytes(zlib.compress(piece, wbits=31) * times)
    with Server(root) as host, pytest.raises(CorruptFileError, match=f"past the limit of {limit}"):
        rp2_utils.export(out, source=host.url, **corpora.ONLY_PLAIN)
    assert len(host.requests("documents")) == 1
