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
    short = sum(0 < len(plain_signals.folded_words_of(text)) < 8 for text in texts[:20])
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
        ("a.txt.gz", gzip.compress(b"")[:10] + b"\xff" * 9, None, "Check the file"),
        ("a.csv", f'q\n{LONG}\n"{LONG}\n{LONG}\n'.encode(), None, "line 3 opens a quote"),
        ("a.csv", f'n,q\n1,"a\nb"\n2,"{LONG}\n3,"{LONG}"\n'.encode(), "q", "line 4 opens a quote"),
        ("a.csv", f'n,q\n"1,{LONG}'.encode(), None, "line 2 opens a quote"),
        ("a.csv", f"n,q\n1,{LONG}\n2,So, {LONG}".encode(), "q", "line 3 has 3 cells"),
        ("a.csv", f"n,best answer\n1,{LONG}".encode(), "Best Anser", "no field best anser"),
        ("a.xlsx", b"", None, "does not end in"),
    ],
    ids=range(14),
)
def test_a_file_that_would_check_nothing_is_refused(host, tmp_path, name, data, fields, message):
    (tmp_path / name).write_bytes(data)
    options = {"decontaminate": tmp_path / name, "decontaminate_fields": fields}
    with pytest.raises(UsageError, match=message):
        rp2_utils.export(tmp_path / "out", source=host.url, **options)
    assert not host.log


def dropped(tmp_path, pages, name, content, fields=None):
    made_up.write_corpus(tmp_path / "corpus", {corpora.PLAIN: [*pages, "This page stays."]})
    (tmp_path / name).write_text(content)
    options = {"decontaminate": tmp_path / name, "decontaminate_fields": fields}
    report = rp2_utils.export(tmp_path / "out", source=tmp_path / "corpus", **options)
    return report.dropped.get("contaminated", 0)


TYPESETTINGS = [
    'Why doesn\'t the "old" Straße-bus run at -5 degrees...?',
    "Why doesn\u2019t the \u201cold\u201d Straße\u2011bus run at \u22125 degrees\u2026?",
    "\xbfWhy doesn\xb4t the \xab old \xbb Stra\xadße\u2013bus run at \u20145 de\u200bgrees?",
    "WHY DOESN\u02bcT THE \u201eOLD\u201c STRASSE-BUS RUN AT -5 DEGREES",
]


@pytest.mark.parametrize("text", TYPESETTINGS, ids=range(4))
def test_a_text_matches_however_either_side_is_typeset(tmp_path, text):
    assert dropped(tmp_path, TYPESETTINGS, "a.txt", text) == 4


QUESTIONS = [f"which of the nine words here is number {n}" for n in range(10)]


def table(row, changes):
    """A header and the questions, some of them written in another way."""
    cells = (changes.get(n, "{}").format(text) for n, text in enumerate(QUESTIONS))
    return "\n".join(row.format(n, cell) for n, cell in [("id", "q"), *enumerate(cells)])


@pytest.mark.parametrize("fields", [None, "q"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("open.tsv", table("{}\t{}", {2: '"{}'})),
        ("open-alone.tsv", table("{1}", {2: '"{}'})),
        ("closed-rows-later.tsv", table("{}\t{}", {2: '"{}', 7: '{}"'})),
        ("all-quoted.tsv", table('"{}"\t"{}"', {})),
        ("line-break.tsv", table('{}\t"{}"', {}).replace("words here", "words\nhere", 3)),
        ("tab.tsv", table('{}\t"{}"', {}).replace("words here", "words\there", 3)),
        ("stray.csv", table("{},{}", {2: '"" {}', 7: '{}"'})),
        ("semicolon-alone.csv", table("{1}", {}).replace("words here", "words; here", 2)),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_quotes_and_separators_in_a_table_lose_no_row(tmp_path, name, content, fields):
    assert dropped(tmp_path, QUESTIONS, name, content, fields) == 10


@pytest.mark.parametrize(
    ("fields", "count"),
    [("Best Answer", 1), (["best answer", "Q: A - B"], 2), ("answer best", 2), ("best;answer", 2)],
)
def test_a_name_with_spaces_is_one_field_if_a_file_has_it(tmp_path, fields, count):
    content = f"Best Answer,Q: A - B,best,answer\n{','.join(QUESTIONS[:4])}"
    assert dropped(tmp_path, QUESTIONS, "a.csv", content, fields) == count


@pytest.fixture
def folder(tmp_path):
    for name, text in {"a.csv": LONG, "more/b.csv": SHORT, ".git/c.csv": "", "LICENSE": ""}.items():
        (file := tmp_path / "mmlu" / name).parent.mkdir(exist_ok=True)
        file.write_text(f"{text},yes,no")
    (tmp_path / "mmlu/more/loop").symlink_to(tmp_path / "mmlu")
    return tmp_path / "mmlu"


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [
        "out --decontaminate mmlu/",
        "out --decontaminate mmlu/a.csv mmlu/more/b.csv",
        "out --decontaminate mmlu/*.csv --decontaminate mmlu/more/*.csv",
    ],
)
def test_folders_and_patterns_give_their_files_and_one_warning(root, folder, words):
    done = rp2(
        "export", "--source", root, *words.split(), "--json", "--workers=1", cwd=folder.parent
    )
    assert json.loads(done.stdout)["contaminated"] == {"a.csv": 1, "b.csv": 1}
    assert [line for line in done.stderr.splitlines() if "under 8 words" in line] == [
        "rp2: 2 decontamination files: 4 text(s) under 8 words are not used."
    ]
    assert "LICENSE" not in done.stderr


@pytest.mark.parametrize(("name", "message"), [("", "has no file"), ("*.csv", "no such file")])
def test_a_folder_or_pattern_without_files_is_refused(root, tmp_path, name, message):
    with pytest.raises(UsageError, match=message):
        rp2_utils.export(tmp_path / "out", source=root, decontaminate=tmp_path / name)
