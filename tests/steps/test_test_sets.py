"""Test sets as their makers ship them, and as people edit and typeset them."""

import json

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora
from tools import made_up

QUESTION = "which of the nine words here is the odd one"
OTHER = "this page has nine words and must be kept"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def export(tmp_path, given, fields=None, pages=(QUESTION, OTHER), dest="out"):
    if not (tmp_path / "corpus").exists():
        made_up.write_corpus(tmp_path / "corpus", {corpora.PLAIN: list(pages)})
    options = {"decontaminate": [tmp_path / one for one in given], "decontaminate_fields": fields}
    return rp2_utils.export(tmp_path / dest, source=tmp_path / "corpus", **options)


MMLU = {
    "mmlu/test/a.csv": f"question\n{QUESTION}",
    "mmlu/possibly_contaminated_urls.txt": "https://example.org/quiz",
    "mmlu/dataset_info.json": json.dumps({"name": "mmlu"}),
    "mmlu/LICENSE": "",
}


@pytest.mark.parametrize("fields", [None, "question"])
@pytest.mark.parametrize("given", ["mmlu", "mmlu/*", "mmlu/**"])
def test_found_files_that_give_nothing_share_one_warning(tmp_path, caplog, given, fields):
    write(tmp_path, MMLU)
    assert export(tmp_path, [given], fields).contaminated == {"a.csv": 1}
    (warning,) = (text for text in caplog.messages if "LICENSE" in text)
    assert "urls.txt" in warning and "dataset_info.json" in warning


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["mmlu", "mmlu/dataset_info.json"], "dataset_info.json has no text of 8 words"),
        (["mmlu", "notes"], "notes gives no text"),
        (["mmlu", "mmlu/*.txt"], r"\*.txt gives no text"),
        (["mmlu", "cut"], "b.jsonl: line 1 is not JSON"),
    ],
)
def test_what_was_named_must_give_a_text_and_damage_is_never_passed_over(tmp_path, given, message):
    write(tmp_path, MMLU | {"notes/a.txt": "short", "cut/a.txt": OTHER, "cut/b.jsonl": "{"})
    with pytest.raises(UsageError, match=message):
        export(tmp_path, given)


@pytest.mark.parametrize("given", ["mmlu", "mmlu/**/*"])
def test_an_export_or_build_inside_the_folder_is_no_test_set(tmp_path, given):
    write(tmp_path, {"mmlu/a.txt": QUESTION})
    export(tmp_path, [given], dest="mmlu/out")
    rp2_utils.build(tmp_path / "mmlu/set", source=tmp_path / "corpus", format="parquet")
    again = export(tmp_path, [given], dest="mmlu/out")
    assert (again.shards_reused, again.rows_written) == (1, 1)


@pytest.mark.parametrize("title", ["Exam set, question, answer", "Question", "Question\n\n\nBy us"])
def test_a_title_that_looks_like_the_header_is_refused(tmp_path, title):
    write(tmp_path, {"a.csv": f"{title}\nid,source,question\n1,{OTHER},{QUESTION}"})
    with pytest.raises(UsageError, match=r"lines 1 and \d both look like the header"):
        export(tmp_path, ["a.csv"], "question")


@pytest.mark.parametrize("row", ["kind,question", f"question,{QUESTION}"])
def test_a_repeated_header_or_a_cell_with_a_fields_name_is_no_title(tmp_path, row):
    write(tmp_path, {"a.csv": f"kind,question\n{row}\nquiz,{QUESTION}"})
    assert export(tmp_path, ["a.csv"], "question").contaminated == {"a.csv": 1}


BREAKS = [" - ", " -- ", "--", "---", "\u2014", " \u2013 ", "... ", "...", "\u2026", " . . . "]


@pytest.mark.parametrize("mark", [" - ", "\u2014", "..."])
def test_dashes_and_ellipses_part_words_however_they_are_typeset(tmp_path, mark):
    write(tmp_path, {"a.txt": QUESTION.replace("words ", f"words{mark}")})
    pages = [QUESTION.replace("words ", f"words{one}") for one in [*BREAKS, "-", "."]]
    report = export(tmp_path, ["a.txt"], pages=pages)
    assert (report.dropped["contaminated"], report.rows_written) == (len(BREAKS), 2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('q,n\n"line one\nline two" ,1', "line 2 has a space after a closing quote"),
        ('n,q\n1,"line one\nline two" \n', "line 2 has a space after a closing quote"),
        ('n,q\n1, "a, b"', "line 2 has a space before an opening quote"),
        ('n,q\n1,"open\n2,"closed" \n', "line 2 opens a quote"),
    ],
)
def test_a_space_beside_a_quote_is_named_as_the_cause(tmp_path, text, cause):
    write(tmp_path, {"a.csv": text})
    with pytest.raises(UsageError, match=cause):
        export(tmp_path, ["a.csv"], "q")
