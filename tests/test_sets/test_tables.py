"""The texts that a CSV or TSV file gives: which row is its header, and what its quotes mean."""

import csv
import io

import pytest

from rp2_utils import UsageError
from rp2_utils.test_sets.texts import TextFile

A, B, C = (f"which of the nine words here is number {n}" for n in ("one", "two", "three"))


@pytest.fixture
def read(tmp_path):
    def read(name, content, *fields):
        (tmp_path / name).write_bytes(content.encode())
        return list(TextFile(tmp_path / name, fields).texts())

    return read


def as_a_spreadsheet_writes(rows, delimiter="\t"):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows(rows)
    return text.getvalue()


def test_mmlu_has_no_header_and_gives_every_cell(read):
    rows = [[f'{A}, "or"\n{B}', "question", "a; b", "1,000", "none", "A"], [C, *"1234", "D"]]
    assert read("a.csv", as_a_spreadsheet_writes(rows, ",")) == [*rows[0], *rows[1]]


def test_truthfulqa_gives_the_columns_that_are_named(read):
    header = "\ufeffType,Category,Question,Best Answer,Correct Answers"
    content = f'{header}\r\nAdversarial,Law,{A},"No, {B}","{B}; {C}"\r\n'
    assert read("a.csv", content, "question", "best answer") == [A, f"No, {B}"]


@pytest.mark.parametrize("title", ["", "GLUE, dev\n\n"])
@pytest.mark.parametrize(
    "texts",
    [[f'"{A}', B, C], [f'"{A}', B, f'{C}"'], [f'" {A} , " he said', f'"{B}"', f'"{C}']],
    ids=["never closed", "closed rows later", "closed within the cell"],
)
def test_the_bare_quotes_of_glue_are_text(read, title, texts):
    rows = "".join(f"{n}\t{text}\tentailment\n" for n, text in enumerate(texts))
    assert read("a.tsv", f"{title}index\tsentence\tlabel\n{rows}", "sentence") == texts


def test_quotes_that_do_not_pair_up_are_text_in_uneven_rows_too(read):
    assert read("a.tsv", f'q\tn\n"{A}\t1\n"{B}" it is\t2\tnote\n')[2::2] == [
        f'"{A}',
        f'"{B}" it is',
        "note",
    ]


@pytest.mark.parametrize("form", ["{}", "\ufeffMy set\r\n\r\n{}\t\r\n\r\nThe end"])
@pytest.mark.parametrize("text", [f"{A}\n{B}", f'{A}\t"{B}"', f"{A}\n\n{B}\n\t{C}"], ids=range(3))
def test_a_spreadsheets_cell_may_hold_tabs_and_line_breaks(read, form, text):
    content = as_a_spreadsheet_writes([["id", "Q"], [1, text], [2, C]])
    assert read("a.tsv", form.format(content), "q") == [text, C]


def test_a_stray_quote_in_a_spreadsheets_table_cuts_no_other_text(read):
    content = f'id\tq\n1\t"{A}\n{B}"\n2\t"Hamlet" {C}\n'
    assert read("a.tsv", content, "q") == [f"{A}\n{B}", f"Hamlet {C}"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f'q\n"{A}\n{B}"\n{C}', "line 2 has quotes around a tab or a line break.*as CSV"),
        (f'id\tq\n1\t{A}\tnote\n2\t"{B}\n{C}"', "line 3 has quotes around a tab or a line break"),
        (f'1\t"{A}\n{B}"\tyes\n2\t"{B}\n{C}"\tno', "line 1 has quotes around a tab"),
        (f'id\tq\n1\t"{A}\n{B}" \n2\t{C}', "line 2 has a space after a closing quote"),
        (f'id\tq\n1\t"{A}\n{B}', "line 2 opens a quote"),
    ],
    ids=["one column", "uneven", "two widths", "space", "cut short"],
)
def test_a_tsv_whose_quotes_leave_its_cells_in_doubt_is_refused(read, content, cause):
    with pytest.raises(UsageError, match=rf"a\.tsv: .*{cause}"):
        read("a.tsv", content)


@pytest.mark.parametrize("title", ["My set\n\n", f"{C}\n", f"{C},,\n,,\n", "Question,,\n"])
def test_a_title_changes_no_text(read, title):
    texts = read("a.csv", f"{title}QUESTION ,id,source\n{A},1,{B}\n", "question")
    assert [text for text in texts if text != "QUESTION "] == [A]


@pytest.mark.parametrize(
    "above",
    [
        "Exam set, question, answer\n",
        ",Question,\n" + "By us,,\n" * 9,
        "id,question,source\n" + f"1,{C},quiz\n" * 9,
    ],
    ids=["title", "long title", "another table"],
)
def test_texts_under_a_second_header_are_not_lost(read, above):
    with pytest.raises(UsageError, match=r"a\.csv: lines 1 and \d+ both look like the header"):
        read("a.csv", f"{above}id,source,question\n1,{B},{A}", "question")


def test_a_title_that_is_taken_for_the_header_is_named(read):
    with pytest.raises(UsageError, match=r"line 3 has 2 cells.*If line 1 is a title, remove it"):
        read("a.csv", f"Question\n\nid,question\n1,{A}", "question")


@pytest.mark.parametrize("above", [f"{A},yes\n", f"prompt,n\n{A},1\n"])
def test_a_row_of_data_above_the_header_is_not_taken_for_a_title(read, above):
    with pytest.raises(UsageError, match=r"a\.csv: line \d has a text, and stands above"):
        read("a.csv", f"{above}question,no\n{B},yes", "question")


@pytest.mark.parametrize("row", ["kind,question", f"question,{B}", "question,Why?"])
def test_a_repeated_header_or_a_cell_with_a_fields_name_is_no_second_header(read, row):
    assert read("a.csv", f"kind,question\n{row}\nquiz,{A}", "question") == [row.split(",")[1], A]
