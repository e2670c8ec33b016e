"""Test sets as their makers ship them, and as people edit and typeset them."""

import bz2
import gzip
import json
import lzma
from functools import partial

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora, plain
from tests.support.stored import as_manifest_version_1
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
    "mmlu/load.py": "",
}


@pytest.mark.parametrize("fields", [None, "question"])
@pytest.mark.parametrize("given", ["mmlu", "mmlu/*", "mmlu/**"])
def test_found_files_that_give_nothing_share_one_warning(tmp_path, caplog, given, fields):
    write(tmp_path, MMLU)
    assert export(tmp_path, [given], fields).contaminated == {"a.csv": 1}
    (warning,) = (text for text in caplog.messages if "load.py" in text)
    assert "urls.txt" in warning and "dataset_info.json" not in warning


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


TABLE = pa.table({"question": [QUESTION]})


def as_arrow(new_writer):
    with new_writer(sink := pa.BufferOutputStream(), TABLE.schema) as writer:
        writer.write_table(TABLE)
    return sink.getvalue().to_pybytes()


def as_parquet():
    pq.write_table(TABLE, sink := pa.BufferOutputStream())
    return sink.getvalue().to_pybytes()


LINE = json.dumps({"question": QUESTION}).encode()
SAVED = {
    "stream.arrow": as_arrow(pa.ipc.new_stream),
    "file.arrow": as_arrow(pa.ipc.new_file),
    "a.feather": as_arrow(pa.ipc.new_file),
    "a.arrow.gz": gzip.compress(as_arrow(pa.ipc.new_file)),
    "outside.parquet.gz": gzip.compress(as_parquet()),
    "inside.parquet.gz": as_parquet(),
    "a.jsonl.bz2": bz2.compress(LINE),
    "a.JSONL.XZ": lzma.compress(LINE),
    "a.jsonl.zst": pa.compress(LINE, "zstd", asbytes=True),
    "license_exam.jsonl": LINE,
    "empty line.json": b"\n" + json.dumps([{"question": QUESTION}], indent=1).encode(),
    "windows.json": b'\xef\xbb\xbf \r\n\r\n{\r\n"question": "%b"}' % QUESTION.encode(),
    "lines.json": b"\n%b\n\n%b" % (LINE, LINE),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_test_set_is_read_however_it_was_saved_and_refused_if_cut_short(tmp_path, name):
    write(tmp_path, {"sets/z.txt": "a text of nine words that no page has"})
    (tmp_path / "sets" / name).write_bytes(SAVED[name])
    assert export(tmp_path, ["sets"], "question").contaminated == {name: 1}
    (tmp_path / "sets" / name).write_bytes(SAVED[name][:-20])
    with pytest.raises(UsageError, match=name):
        export(tmp_path, ["sets"], "question", dest="again")


@pytest.mark.parametrize("how", ["dataset", "dict", "cache"])
def test_what_datasets_saves_is_read_without_its_descriptions(tmp_path, how, caplog):
    import datasets

    info, folder = datasets.DatasetInfo(description=OTHER), str(tmp_path / "sets")
    saved = datasets.Dataset(TABLE, info=info)
    if how == "cache":
        (tmp_path / "a.jsonl").write_bytes(LINE)
        saved = datasets.Dataset.from_json(str(tmp_path / "a.jsonl"), cache_dir=folder)
        saved.map(lambda row: {"prompt": OTHER})
    else:
        (saved if how == "dataset" else datasets.DatasetDict(test=saved)).save_to_disk(folder)
    write(tmp_path, {"sets/README.txt": OTHER, "sets/LICENSE": OTHER})
    export(tmp_path, ["sets"])
    assert "not used" not in caplog.text
    assert [row["raw_content"] for row in plain.exported(tmp_path / "out")] == [OTHER]


def test_a_saved_dataset_that_lacks_a_file_is_refused(tmp_path):
    import datasets

    saved = datasets.Dataset.from_dict({"question": [OTHER, QUESTION]})
    saved.save_to_disk(str(tmp_path / "sets"), num_shards=2)
    (tmp_path / "sets/data-00001-of-00002.arrow").unlink()
    with pytest.raises(UsageError, match="lacks data-00001"):
        export(tmp_path, ["sets"])


def test_a_licence_is_passed_over_and_a_test_set_about_licences_is_not(tmp_path):
    names = ["DATA_LICENSE", "MIT-LICENSE", "LICENSE.APACHE", "LICENSE-APACHE2", "README.zh.txt"]
    names += ["LICENSE-CC-BY-4.0.txt", "README.md"]
    write(tmp_path / "sets", dict.fromkeys(names, OTHER) | {"license_questions.txt": QUESTION})
    assert export(tmp_path, ["sets"]).contaminated == {"license_questions.txt": 1}


@pytest.mark.parametrize(
    "name", ["b.xlsx", "b.zip", "b.tar.gz", "b.pkl", "b.jsonl.lz4", "test", "test.yaml", "a/1.md"]
)
def test_a_file_that_may_be_a_test_set_and_cannot_be_read_is_refused(tmp_path, name):
    write(tmp_path, {"sets/a.txt": QUESTION, f"sets/{name}": OTHER})
    with pytest.raises(UsageError, match=f"{name} may be a test set"):
        export(tmp_path, ["sets"])
    assert not (tmp_path / "out").exists()


def test_a_test_set_that_has_none_of_the_fields_is_refused(tmp_path):
    write(tmp_path, {"sets/a.csv": f"question\n{QUESTION}", "sets/b.csv": f"prompt\n{OTHER}"})
    with pytest.raises(UsageError, match=r"b\.csv has texts, but no field question"):
        export(tmp_path, ["sets"], "question")
    assert export(tmp_path, ["sets"], "question,prompt").rows_written == 0


def test_work_for_which_a_folder_gave_other_files_is_never_mixed(tmp_path, caplog):
    write(tmp_path, {"sets/README.txt": "a text of nine words that no page has"})
    write(tmp_path, {"sets/a.txt": "another text of nine words that no page has", "sets/c.zip": ""})
    (tmp_path / "sets/b.arrow").write_bytes(SAVED["stream.arrow"])
    read_then = ["sets/README.txt", "sets/a.txt"]
    export(tmp_path, read_then)
    build = partial(rp2_utils.build, tmp_path / "built", source=tmp_path / "corpus")
    build(decontaminate=[tmp_path / one for one in read_then])
    with pytest.raises(UsageError, match=r"c\.zip may be"):
        build(decontaminate=tmp_path / "sets")
    as_manifest_version_1(tmp_path / "built", without=["decontamination_listing_version"])
    assert build(decontaminate=tmp_path / "sets").rows_kept == 2
    assert "decontaminated against README.txt, a.txt, and passed over" in caplog.text

    (tmp_path / "sets/c.zip").unlink()
    with pytest.raises(UsageError, match=r"differs in decontaminate.*just the files"):
        export(tmp_path, ["sets"])
    assert export(tmp_path, read_then).shards_reused == 1
