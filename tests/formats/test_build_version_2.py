"""A build of format 2 must open in every later release. Never regenerate the files in build_v2/."""

import shutil
from pathlib import Path

import rp2_utils
from tests.support import builds, plain

STORED = Path(__file__).with_name("build_v2") / "llmc"


def test_a_stored_llmc_build_verifies_and_is_restored(tmp_path):
    assert rp2_utils.verify(STORED, workers=1).ok
    copy = shutil.copytree(STORED, tmp_path / "copy", ignore=shutil.ignore_patterns("*.bin"))
    options = {"source": "demo", "languages": "it", "tokenizer": "bytes", "validation": 0.2}
    report = rp2_utils.build(copy, format="llmc", tokens=2000, **options)
    for split in ("train", "validation"):
        assert plain.files(copy, split) == plain.files(STORED, split)
        tokens = sum(len(row["input_ids"]) for row in builds.rows(copy, split))
        assert tokens == report.tokens[split]["it"]
