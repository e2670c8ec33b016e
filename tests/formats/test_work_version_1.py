"""What the second release stored must continue in every later one. Never regenerate work_v1/."""

import itertools
import json
import os
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.storage.locate import DEMO
from tests.support import plain
from tests.support.server import Server
from tests.support.stored import copy_of, version_named_in, with_version

STORED = Path(__file__).with_name("work_v1")
STEPS = f"{STORED}/rules.py:STEPS"
EXPORT = {"languages": "es,it", "columns": "doc_id"}
BUILD = {"languages": "es,it", "tokenizer": "bytes", "tokens": 2500, "file_size": 2000}


def shards_fetched(host):
    return {one.path.partition(".")[0][-20:] for one in host.log}


@pytest.fixture
def web(tmp_path):
    """The demo corpus, with a listing of the shards that the stored work covers."""
    listing = tmp_path / "tags.txt"
    listing.write_text("\n".join(plain.tags(DEMO)))
    with Server(DEMO) as server:
        server.options = {"source": server.url, "listing": listing}
        yield server


def test_an_unfinished_export_keeps_its_shards_and_owns_the_file_that_has_no_receipt(tmp_path):
    out = copy_of(STORED / "unfinished-export", tmp_path)
    assert rp2_utils.export(out, source="demo", **EXPORT).shards_reused == 3
    rp2_utils.export(tmp_path / "fresh", source="demo", **EXPORT)
    assert plain.exported(out) == plain.exported(tmp_path / "fresh")
    assert rp2_utils.verify(out, workers=1).ok


def test_an_unfinished_two_pass_export_reads_only_what_it_lacks(tmp_path, web):
    out, options = (
        copy_of(STORED / "unfinished-two-pass-export", tmp_path),
        EXPORT | {"dedupe": "selection"},
    )
    rp2_utils.export(out, **web.options, **options)
    # One more is fetched to show that this source is a copy of the one that was recorded.
    assert shards_fetched(web) == {"2023-06/0000/es_head", "2023-14/0000/it_head"}
    rp2_utils.export(tmp_path / "fresh", source="demo", **options)
    assert plain.exported(out) == plain.exported(tmp_path / "fresh")


def test_an_unfinished_build_gives_the_tokens_that_it_would_have(tmp_path):
    out = copy_of(STORED / "unfinished-build", tmp_path)
    rp2_utils.build(out, steps=STEPS, source="demo", **BUILD)
    assert plain.files(out, "train") == plain.files(STORED / "finished-build", "train")


def test_an_unfinished_build_owns_its_numbered_files_and_no_others(tmp_path):
    out = copy_of(STORED / "unfinished-build", tmp_path)
    (out / "train/00000.txt").write_text("mine")
    rp2_utils.build(out, source="demo", rows=3)
    assert sorted(plain.files(out, "train", "ids")) == ["train/00000.parquet", "train/00000.txt"]


def test_a_finished_build_stays_and_gets_a_lost_file_back(tmp_path):
    out = copy_of(STORED / "finished-build", tmp_path)
    before = plain.files(out)
    # Its source, /data/mirror, is not on this machine, and need not be.
    assert rp2_utils.build(out, source="/data/mirror", steps=STEPS, **BUILD).files == 9
    os.remove(out / "train/00001.bin")
    rp2_utils.build(out, source="demo", steps=STEPS, **BUILD)
    assert plain.files(out) == before


def test_an_export_with_a_step_is_reused_and_grows_with_the_version_that_its_refusal_names(
    tmp_path,
):
    out, options = (
        copy_of(STORED / "export-with-step", tmp_path),
        {"source": "demo", "steps": STEPS},
    )
    before = plain.files(out)
    with pytest.raises(UsageError) as refusal:
        rp2_utils.export(out, **options, **EXPORT)
    options["steps"] = with_version(STEPS, version_named_in(refusal))
    assert rp2_utils.export(out, **options, **EXPORT).shards_reused == 5
    assert plain.files(out) == before
    assert rp2_utils.export(out, **options, columns="doc_id").shards_reused == 5
    rp2_utils.export(tmp_path / "fresh", **options, columns="doc_id")
    assert plain.exported(out) == plain.exported(tmp_path / "fresh")


def test_a_checkpoint_with_a_step_continues_with_the_version_that_its_refusal_names():
    options = {"source": "demo", "columns": "doc_id", "seed": 3}
    stored = json.loads((STORED / "training-stream.json").read_text())
    with pytest.raises(UsageError) as refusal:
        rp2_utils.TrainingStream(steps=STEPS, **options).load_state_dict(stored["state"])
    options["steps"] = with_version(STEPS, version_named_in(refusal))
    stream = rp2_utils.TrainingStream(**options)
    stream.load_state_dict(stored["state"])
    assert plain.ids(itertools.islice(stream, 12)) == stored["next"]
    later = rp2_utils.TrainingStream(**options)
    later.load_state_dict(stream.state_dict())
    assert not set(plain.ids(later)) & set(stored["next"])


def test_a_datasets_stream_with_a_step_continues_with_the_version_that_its_refusal_names():
    stored = json.loads((STORED / "datasets-stream.json").read_text())

    def next_rows(steps, **more):
        options = {"source": "demo", "steps": steps, "columns": "doc_id", **more}
        rows = rp2_utils.load_dataset(streaming=True, split="train", **options)
        rows.load_state_dict(rows.state_dict() | {"examples_iterable": stored["state"]})
        return plain.ids(itertools.islice(rows, 12))

    with pytest.raises(UsageError) as refusal:
        next_rows(STEPS)
    steps = with_version(STEPS, version_named_in(refusal))
    assert next_rows(steps) == stored["next"]
    with pytest.raises(UsageError, match="other options"):
        next_rows(steps, filter="c4")
    with pytest.raises(UsageError, match=r"`gopher` has since corrected") as refusal:
        next_rows(STEPS, filter="gopher")
    assert "version=" not in str(refusal.value)


def test_lost_ids_that_todays_code_writes_otherwise_get_a_message_to_build_again(tmp_path):
    out = copy_of(STORED / "finished-build", tmp_path)
    os.remove(out / "ids/train/00000.parquet")
    before = plain.files(out)
    with pytest.raises(rp2_utils.CorruptFileError, match=r"00000\.parquet.*build to another DEST"):
        rp2_utils.build(out, source="demo", steps=STEPS, **BUILD)
    assert plain.files(out) == before
