"""Never regenerate these folders.

exclude_v2/ is work of the third release, whose `exclude` left copies in. takedown_v1/ has the first
version of what a pool remembers, of a look's result, and of a build's digests with their index.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.storage.locate import DEMO
from tests.support import builds, plain
from tests.support.running import export_rows

OLD, NEW, WORK = map(Path(__file__).with_name, ("exclude_v2", "takedown_v1", "work_v2"))
OPTIONS = {"source": "demo", "languages": "it"}
# The document that the stored lists name, and the copy that dedupe keeps.
NAMED, COPY = "2023-06/0000/it_head.json.gz/3", "2023-14/0000/it_head.json.gz/0"
ROWS = {row["doc_id"]: row for row in plain.rows(DEMO) if "/it_" in row["doc_id"]}


def test_an_export_that_left_copies_in_does_its_shards_again_once(tmp_path):
    out = shutil.copytree(OLD / "export", tmp_path / "out")
    options = {**OPTIONS, "columns": "doc_id", "exclude": OLD / "urls.txt"}
    assert COPY in plain.ids(plain.exported(out))
    assert rp2_utils.export(out, **options).shards_reused == 0
    assert set(plain.ids(plain.exported(out))) == ROWS.keys() - {NAMED, COPY}
    assert rp2_utils.export(out, **options).shards_reused == 3


def test_a_finished_build_with_urls_and_a_budget_is_intact_and_says_what_it_lacks(tmp_path, caplog):
    out = shutil.copytree(OLD / "build", tmp_path / "out")
    options = {**OPTIONS, "tokenizer": "bytes", "rows": 9, "exclude": OLD / "urls.txt"}
    before = plain.files(out)
    assert rp2_utils.build(out, **options).rows == {"train": {"it": 9}}
    assert plain.files(out) == before
    assert "left the copies of a text in" in caplog.text


def test_a_checkpoint_whose_list_now_takes_copies_is_refused_with_the_cause():
    stream = rp2_utils.TrainingStream(exclude=OLD / "ids.txt", **OPTIONS)
    with pytest.raises(UsageError, match=r"differs in exclude.*left their copies in"):
        stream.load_state_dict(json.loads((OLD / "training-stream.json").read_text()))


def test_a_build_without_digests_is_excluded_by_id(tmp_path, out, caplog):
    stored = shutil.copytree(WORK / "build", tmp_path / "build")
    held = {*builds.ids(stored), *builds.ids(stored, "validation")}
    left = export_rows(out, source="demo", exclude=stored)
    assert set(plain.ids(left)) == set(plain.ids(plain.rows(DEMO))) - held
    assert "excluded by id, and their copies stay" in caplog.text
    first = builds.rows(stored)[0]
    (tmp_path / "list").write_text(first["url"])
    [found] = rp2_utils.find(tmp_path / "list", source=stored).documents
    assert (found.digest, found.doc_id) == (None, first["doc_id"])


def test_a_pool_that_remembers_nothing_drops_what_it_holds_and_knows_no_more(tmp_path, out):
    (tmp_path / "held").write_text(ROWS[COPY]["meta"]["url"])
    report = rp2_utils.export(out, source=WORK / "pool", exclude=tmp_path / "held")
    assert (report.dropped, report.entries_unknown) == ({"excluded": 1}, 0)
    report = rp2_utils.find(OLD / "urls.txt", source=WORK / "pool")
    assert (report.documents, report.entries_without_hits, report.entries_unknown) == ([], 0, 1)


@pytest.mark.parametrize("entry", [NAMED, *map(ROWS[NAMED]["meta"].get, ("url", "digest"))])
def test_a_stored_pool_of_a_pool_knows_what_stands_for_a_dropped_row(tmp_path, entry):
    (tmp_path / "list").write_text(entry)
    [found] = rp2_utils.find(tmp_path / "list", source=NEW / "pool").documents
    assert (found.doc_id, found.is_copy) == (COPY, True)


def test_a_stored_index_serves_in_place_of_the_builds_ids(tmp_path, out):
    stored = shutil.copytree(NEW / "build", tmp_path / "build")
    shutil.rmtree(stored / "ids")
    shutil.copytree(NEW / "index", Path(os.environ["RP2_CACHE"], "excluded-2"))
    assert plain.ids(export_rows(out, exclude=stored, **OPTIONS)) == [NAMED, COPY]


def test_a_stored_look_is_not_done_again(tmp_path, out, caplog):
    shutil.copytree(NEW / "build/.rp2/looked", out / ".rp2/looked")
    report = rp2_utils.export(out, exclude=NEW / "urls.txt", **OPTIONS)
    assert report.dropped == {"excluded": 1, "excluded_copy": 1}
    assert "are read first" not in caplog.text


@pytest.mark.parametrize("name", ["export", "build"])
@pytest.mark.parametrize("entry", ["site1.example", "https://site1.example/other"])
def test_another_list_of_the_same_length_is_refused(tmp_path, name, entry):
    out = shutil.copytree(OLD / name, tmp_path / "out")
    (tmp_path / "urls.txt").write_text(entry)
    options = {"columns": "doc_id"} if name == "export" else {"tokenizer": "bytes", "rows": 9}
    with pytest.raises(UsageError, match="differs in exclude"):
        getattr(rp2_utils, name)(out, exclude=tmp_path / "urls.txt", **OPTIONS, **options)


def test_work_from_an_export_goes_on_after_a_correction_of_that_export(tmp_path, out):
    pool = shutil.copytree(OLD / "export", tmp_path / "pool")
    rp2_utils.export(out, source=pool)
    rp2_utils.export(pool, columns="doc_id", exclude=OLD / "urls.txt", **OPTIONS)
    assert export_rows(out, source=pool) == plain.exported(pool)
