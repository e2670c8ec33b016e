import gzip
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora, plain, plain_signals
from tests.support.running import export_rows, rp2
from tools import made_up

WORDS = [f"wörd{n}" for n in range(20)]
LONG, SHORT = " ".join(WORDS), "Which of these nine words is the odd one?"
TEXTS = [
    f"Before, {' '.join(WORDS[3:16]).upper()}! After.",
    f"Only twelve: {' '.join(WORDS[:12])}",
    "quiz:\nwhich of these, nine words  is the odd one - answer",
    "of these nine words is the odd one",
    "too short to be used",
]
FILES = {
    "a.jsonl": json.dumps({"Question": LONG, "n": 1})
    + "\r\n\r\n"
    + json.dumps({"question": [{"text": SHORT}], "note": TEXTS[4]}),
    "b.json": json.dumps({"data": [{"question": LONG}, {"question": SHORT}]}, indent=1),
    "c.CSV": f'\ufeffMy test set\r\nid,Question \r\n1,"{LONG}"\r\n\r\n2,{SHORT}\r\n',
    "d.csv": f"id;question\n1;{LONG.replace(' ', ', ')}\n2;{SHORT}\n",
    "e.tsv": f"question\tid\n{LONG}\t1\n{SHORT}\t2",
    "f.txt": f"\ufeff{LONG}\r\n\r\n{SHORT}",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    made_up.write_corpus(folder := tmp_path_factory.mktemp("texts"), {corpora.PLAIN: TEXTS})
    return folder


@pytest.mark.parametrize("fields", [None, "question"])
@pytest.mark.parametrize("name", [*FILES, "g.parquet", "h.jsonl.gz"])
def test_each_kind_of_file_drops_the_same_documents(root, tmp_path, name, fields):
    file = tmp_path / name
    if name == "g.parquet":
        pq.write_table(pa.table({"question": [{"parts": [LONG, SHORT]}, None]}), file)
    else:
        file.write_bytes(
            FILES[name].encode() if name in FILES else gzip.compress(FILES["a.jsonl"].encode())
        )
    fields = None if name == "f.txt" else fields
    report = rp2_utils.export(
        tmp_path / "out", source=root, decontaminate=file, decontaminate_fields=fields
    )
    assert [row["raw_content"] for row in plain.exported(tmp_path / "out")] == TEXTS[1:2] + TEXTS[
        3:
    ]
    assert (report.dropped, report.contaminated) == ({"contaminated": 2}, {name: 2})


def test_drops_equal_a_set_of_tuples_and_are_counted_by_file(corpus, tmp_path):
    rng, rows = random.Random(0), plain.rows(corpus)
    cuts = [
        row["raw_content"].split()[rng.randrange(5) :][: rng.randint(6, 16)] for row in rows[::5]
    ]
    texts = list(map(" ".join, cuts))
    (tmp_path / "one.txt").write_text("\n".join(texts[:20]))
    (tmp_path / "two.txt").write_text("\n".join(texts[10:]))
    words = ["export", tmp_path / "out", "--source", corpus, "--workers=2", "--json"]
    done = rp2(
        *words, "--decontaminate", tmp_path / "one.txt", "--decontaminate", tmp_path / "two.txt"
    )
    everything, first = plain_signals.PhraseSet(texts), plain_signals.PhraseSet(texts[:20])
    kept = [row for row in rows if not everything.is_in(row["raw_content"])]
    in_first = sum(first.is_in(row["raw_content"]) for row in rows)
    assert plain.exported(tmp_path / "out") == kept
    assert json.loads(done.stdout)["contaminated"] == {
        "one.txt": in_first,
        "two.txt": len(rows) - len(kept) - in_first,
    }
    short = sum(0 < len(plain_signals.words_of(text)) < 8 for text in texts[:20])
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["decontamination"]["one.txt"]["not_used"] == short > 0


def test_the_files_content_is_part_of_the_jobs_identity(root, tmp_path):
    (file := tmp_path / "set.txt").write_text(LONG)
    assert len(export_rows(tmp_path / "out", source=root, decontaminate=file)) == 4
    file.write_text(f"{LONG.upper()}\n\n")
    assert rp2_utils.export(tmp_path / "out", source=root, decontaminate=file).shards_reused == 1
    file.write_text(SHORT)
    with pytest.raises(UsageError, match="differs in decontaminate"):
        rp2_utils.export(tmp_path / "out", source=root, decontaminate=file)


@pytest.mark.parametrize(
    ("name", "data", "fields", "message"),
    [
        ("a.txt", b"too short", None, "no text of 8 words"),
        ("a.txt", LONG.encode("utf-16"), None, "not UTF-8"),
        ("a.jsonl", b'{"a": 1}\n{oops', None, "line 2 is not JSON"),
        ("a.jsonl", FILES["a.jsonl"].encode(), "answer", "has no field answer"),
        ("a.jsonl", FILES["a.jsonl"].encode(), "question,anser", "no file has anser"),
        ("a.jsonl", b"[" * 100_000, None, "recursion"),
        ("a.parquet", b"<html>", None, "Check the file"),
        ("a.xlsx", b"", None, "does not end in"),
    ],
    ids=range(8),
)
def test_a_file_that_would_check_nothing_is_refused(host, tmp_path, name, data, fields, message):
    (tmp_path / name).write_bytes(data)
    options = {"decontaminate": tmp_path / name, "decontaminate_fields": fields}
    with pytest.raises(UsageError, match=message):
        rp2_utils.export(tmp_path / "out", source=host.url, **options)
    assert not host.log
