"""What 0.1 stored must open in every later release. Never regenerate manifest_v1/."""

import itertools
import json
import re
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import rp2_utils
from tests.support import builds, plain
from tests.support.stored import with_step

STORED = Path(__file__).with_name("manifest_v1")
STEP, NAMED = f"{STORED}/rules.py:short", (STORED / "ids.txt").read_text().strip()
POOL = {"source": "demo", "languages": "it", "columns": "raw_content,doc_id,meta"}
BUILD = {"tokenizer": "bytes", "format": "nanotron", "rows": 4}
EXAMPLES = sorted(STORED.parent.glob("*/*/manifest.json"))


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(STORED, tmp_path / "copy")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: "/".join(path.parts[-3:-1]))
def test_every_stored_set_verifies_and_a_finished_one_is_a_source_or_an_exclusion(path, out):
    manifest, stored = json.loads(path.read_text()), path.parent
    report = rp2_utils.verify(stored, workers=1)
    assert not report.absent and bool(report.shards_unfinished) != manifest["complete"]
    if not manifest["complete"]:
        return
    assert report.ok
    if manifest.get("kind") != "build":
        assert rp2_utils.export(out, source=stored).rows_written == manifest["rows_written"]
        *earlier, own = builds.manifest(out)["lineage"]
        assert {stage["version"] for stage in earlier} == {None} != {own["version"]}
        assert "/data/" not in (out / "manifest.json").read_text() + (out / "README.md").read_text()
        return
    assert rp2_utils.export(out, source="demo", exclude=stored).dropped["excluded"]
    if manifest["options"]["format"] in ("megatron", "nanotron"):
        tokens = sum(manifest["tokens"]["train"].values())
        assert len(rp2_utils.TokenDataset(stored, 1)) == tokens


def test_a_pool_whose_clusters_name_an_excluded_document_is_made_again_for_publishing(copy):
    def named():
        return NAMED in str(
            [pq.read_table(one).to_pylist() for one in copy.glob("pool/clusters/*/*/*")]
        )

    before = plain.exported(copy / "pool")
    assert rp2_utils.near_dedupe(copy / "pool", exclude=STORED / "ids.txt", **POOL).shards_reused
    assert named()
    (copy / "pool/README.md").unlink()
    rp2_utils.near_dedupe(copy / "pool", exclude=STORED / "ids.txt", **POOL)
    assert not named() and plain.exported(copy / "pool") == before


@with_step
def test_the_same_commands_find_an_export_with_a_step_and_its_build_intact(copy):
    before = plain.files(copy / "export"), plain.files(copy / "build")
    options = {"source": copy / "pool", "steps": STEP, "mask": "emails"}
    assert rp2_utils.export(copy / "export", **options).shards_reused == 3
    (copy / "build/train/00000.ds").unlink()
    rp2_utils.build(copy / "build", source=copy / "export", **BUILD)
    assert (plain.files(copy / "export"), plain.files(copy / "build")) == before


@with_step
def test_deleting_the_card_and_running_again_makes_a_set_safe_to_publish(copy):
    for name, job, options in (
        ("export", rp2_utils.export, {"source": copy / "pool", "steps": STEP, "mask": "emails"}),
        ("build", rp2_utils.build, {"source": copy / "export", **BUILD}),
    ):
        assert b"/data/gen" in plain.files(copy / name)["manifest.json"]
        (copy / name / "README.md").unlink()
        job(copy / name, **options)
        files = plain.files(copy / name)
        assert files[".gitignore"] == b".rp2/\n"
        assert not [path for path in files if re.search(b"/data/gen|/copy/", files[path])]
        assert rp2_utils.verify(copy / name, workers=1).ok and job(copy / name, **options).ok


@with_step
def test_a_checkpoint_with_a_step_and_a_list_continues_at_the_same_row():
    stored = json.loads((STORED / "training-stream.json").read_text())
    options = {"steps": STEP, "exclude": STORED / "ids.txt", "columns": "doc_id", "seed": 3}
    stream = rp2_utils.TrainingStream(source="demo", **options)
    stream.load_state_dict(stored["state"])
    assert plain.ids(itertools.islice(stream, 12)) == stored["next"]


@with_step
def test_a_partial_function_has_the_version_that_it_had(tmp_path):
    code = "import functools, rp2_utils\ndef f(row, n): return True\n"
    (tmp_path / "rules.py").write_text(f"{code}S = rp2_utils.Keep(functools.partial(f, n=5))")
    state = rp2_utils.TrainingStream(source="demo", steps=f"{tmp_path}/rules.py:S").state_dict()
    assert state["identity"]["step keep"][1]["code"] == "version auto-6e0904599e780620"
