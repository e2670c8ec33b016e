"""What the third release stored must open in every later one. Never regenerate work_v2/."""

import itertools
import json
import os
import re
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import MissingFileError, UsageError
from rp2_utils.storage.locate import DEMO
from tests.support import builds, plain
from tests.support.running import export_rows, recipe_named_in
from tests.support.server import Server
from tests.support.stored import copy_of, with_version

STORED = Path(__file__).with_name("work_v2")
LINES = str(STORED / "lines.toml")
# The version that the refusal of the stored work names. See the first test.
STEP_FILE = f"{STORED}/rules.py:STEPS"
VERSIONS = json.loads((STORED / "export-with-step/manifest.json").read_text())["settings"]
STEPS = with_version(STEP_FILE, None)
for step in STEPS:
    step.version = VERSIONS[f"step {step.name}"][1]["code"].removeprefix("version ")
EXPORT = {"languages": "es,it", "filter": LINES, "steps": STEPS}
POOL = {"languages": "es,it", "columns": "raw_content,doc_id,meta,cluster_size"}
BUILD = {"languages": "es,it", "filter": "gopher", "tokenizer": "bytes", "validation": 0.4}
BUILD |= {"tokens": 4000, "file_size": 5000}
# Where the stored work was made from. It was a copy of the demo, and is not on this machine.
GONE = "/data/mirror"


def test_work_with_steps_is_refused_with_the_version_of_each(tmp_path):
    out = copy_of(STORED / "unfinished-export-with-step", tmp_path)
    with pytest.raises(UsageError) as refusal:
        rp2_utils.export(out, source="demo", **EXPORT | {"steps": STEP_FILE})
    assert re.findall('version="(.*?)"', str(refusal.value)) == [step.version for step in STEPS]


@pytest.mark.parametrize("name", ["export-with-step", "pool"])
def test_a_finished_export_verifies_and_is_a_source(tmp_path, name):
    assert rp2_utils.verify(STORED / name, workers=1).ok
    assert export_rows(tmp_path, source=STORED / name) == plain.exported(STORED / name)


def test_a_finished_build_verifies_is_read_and_is_an_exclusion(tmp_path):
    stored = STORED / "build"
    assert rp2_utils.verify(stored, workers=1).ok
    tokens = [token for row in builds.rows(stored) for token in row["input_ids"]]
    assert rp2_utils.TokenDataset(stored, len(tokens))[0]["input_ids"].tolist() == tokens
    held = {*builds.ids(stored), *builds.ids(stored, "validation")}
    rest = export_rows(tmp_path, source="demo", languages="es,it", exclude=stored)
    assert rest and not held & set(plain.ids(rest))


def test_the_same_command_finds_a_finished_build_intact_and_restores_it(tmp_path):
    out = copy_of(STORED / "build", tmp_path)
    before = plain.files(out)
    assert rp2_utils.build(out, source=GONE, **BUILD).rows == builds.manifest(out)["rows"]
    assert plain.files(out) == before
    os.remove(out / "train/00001.bin")
    rp2_utils.build(out, source="demo", **BUILD)
    assert plain.files(out) == before


@pytest.mark.parametrize(
    ("name", "job", "options"),
    [
        ("unfinished-export-with-step", rp2_utils.export, EXPORT),
        ("unfinished-pool", rp2_utils.near_dedupe, POOL),
    ],
)
def test_an_unfinished_export_ends_with_the_rows_of_a_fresh_one(tmp_path, name, job, options):
    out = copy_of(STORED / name, tmp_path)
    job(out, source="demo", **options)
    job(tmp_path / "fresh", source="demo", **options)
    assert plain.exported(out) == plain.exported(tmp_path / "fresh")
    assert rp2_utils.verify(out, workers=1).ok


def test_an_unfinished_build_ends_with_the_tokens_of_a_fresh_one(tmp_path):
    out = copy_of(STORED / "unfinished-build", tmp_path)
    rp2_utils.build(out, source="demo", **BUILD)
    rp2_utils.build(tmp_path / "fresh", source="demo", **BUILD)
    for split in ("train", "validation"):
        assert plain.files(out, split) == plain.files(tmp_path / "fresh", split)


def training_stream_after(state, recipe):
    stream = rp2_utils.TrainingStream(source="demo", filter=recipe, seed=3)
    stream.load_state_dict(state)
    return plain.ids(itertools.islice(stream, 12))


def datasets_stream_after(state, recipe):
    rows = rp2_utils.load_dataset(source="demo", filter=recipe, streaming=True, split="train")
    rows.load_state_dict(rows.state_dict() | {"examples_iterable": state})
    return plain.ids(itertools.islice(rows, 12))


STREAMS = {"training-stream": training_stream_after, "datasets-stream": datasets_stream_after}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_checkpoint_continues_at_the_same_row(kind):
    stored = json.loads((STORED / f"{kind}-lines.json").read_text())
    assert STREAMS[kind](stored["state"], LINES) == stored["next"]


@pytest.mark.parametrize("kind", STREAMS)
def test_a_checkpoint_with_gophers_earlier_bound_continues_as_its_refusal_says(kind, tmp_path):
    stored = json.loads((STORED / f"{kind}-gopher.json").read_text())
    with pytest.raises(UsageError) as refusal:
        STREAMS[kind](stored["state"], "gopher")
    assert (
        STREAMS[kind](stored["state"], recipe_named_in(refusal.value, tmp_path)) == stored["next"]
    )


@pytest.mark.parametrize(
    ("name", "job", "options"),
    [("export-with-step", rp2_utils.export, EXPORT), ("pool", rp2_utils.near_dedupe, POOL)],
)
def test_rows_that_a_correction_changes_are_made_again_once(tmp_path, caplog, name, job, options):
    out = copy_of(STORED / name, tmp_path)
    assert job(out, source="demo", **options).shards_reused == 0
    assert sum("5 shard(s) that an earlier release wrote" in one for one in caplog.messages) == 1
    job(tmp_path / "fresh", source="demo", **options)
    assert (
        plain.exported(out) == plain.exported(tmp_path / "fresh") != plain.exported(STORED / name)
    )
    assert job(out, source="demo", **options).shards_reused == 5


def test_a_rerun_that_cannot_make_the_rows_again_leaves_them_readable(tmp_path):
    out, mirror = copy_of(STORED / "pool", tmp_path), tmp_path / "mirror"
    before = plain.files(out)
    rp2_utils.download(mirror, source="demo", components="documents,minhash")
    lost = "documents/2023-14/0000/it_head.json.gz"
    os.remove(mirror / lost)
    with pytest.raises(UsageError, match=f"no longer has {lost}"):
        rp2_utils.near_dedupe(out, source=mirror, **POOL)
    (listing := tmp_path / "tags.txt").write_text("\n".join(plain.tags(DEMO)))
    with Server(mirror) as host, pytest.raises(MissingFileError):
        rp2_utils.near_dedupe(out, source=host.url, listing=listing, **POOL)
    assert plain.files(out) == before
    assert rp2_utils.verify(out, workers=1).ok
