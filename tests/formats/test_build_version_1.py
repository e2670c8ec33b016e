"""A build of format 1 must open in every later release. Never regenerate the files in build_v1/."""

import shutil
from pathlib import Path

import pytest

import rp2_utils
from tests.support import builds, plain

STORED = Path(__file__).with_name("build_v1")


@pytest.mark.parametrize("kind", ["megatron", "nanotron"])
def test_a_stored_build_verifies_reads_and_is_made_again_the_same(tmp_path, kind):
    assert rp2_utils.verify(STORED / kind, workers=1).ok
    options = {"source": "demo", "languages": "it", "tokenizer": "bytes", "tokens": 2000}
    rp2_utils.build(tmp_path, format=kind, **options)
    documents = builds.rows(tmp_path)
    stored = builds.rows(STORED / kind)
    assert [new | row for row, new in zip(stored, documents, strict=True)] == documents
    assert plain.files(STORED / kind, "train") == plain.files(tmp_path, "train")
    tokens = [token for document in documents for token in document["input_ids"]]
    assert rp2_utils.TokenDataset(STORED / kind, len(tokens))[0]["input_ids"].tolist() == tokens
    [[first, *_]] = rp2_utils.inspect(STORED / kind, seq_len=20, items=0).items.values()
    assert (first["doc_id"], first["url"]) == (stored[0]["doc_id"], None)
    assert first["text"] == bytes(tokens[:20]).decode()


def test_a_stored_build_with_urls_and_an_exclusion_is_restored_and_excluded(tmp_path):
    stored, copy = STORED / "megatron-excluding", tmp_path / "copy"
    assert rp2_utils.verify(stored, workers=1).ok
    [[first, *_]] = rp2_utils.inspect(stored, seq_len=20, items=0).items.values()
    assert first["url"] == builds.rows(stored)[0]["url"] is not None

    listed = [f"{snapshot}/0000/it_head.json.gz/0" for snapshot in ("2023-06", "2023-14")]
    (tmp_path / "list.txt").write_text("\n".join(listed))
    options = {"source": "demo", "languages": "it", "tokenizer": "bytes", "validation": 0.2}
    shutil.copytree(stored, copy, ignore=shutil.ignore_patterns("*.bin"))
    rp2_utils.build(copy, tokens=2000, exclude=tmp_path / "list.txt", **options)
    for split in ("train", "validation"):
        assert plain.files(copy, split) == plain.files(stored, split)

    rp2_utils.build(tmp_path / "whole", **options)
    rp2_utils.build(tmp_path / "rest", exclude=stored, **options)
    expected = set(builds.ids(tmp_path / "whole")) - set(builds.ids(stored))
    assert set(builds.ids(tmp_path / "rest")) == expected
