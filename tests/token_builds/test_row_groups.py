"""The row groups of a parquet build, which nanochat deals out to its ranks."""

import random

import pyarrow.parquet as pq
import pytest

import rp2_utils
from rp2_utils import CorruptFileError
from tests.support import builds, corpora, plain
from tests.support.isolation import ROOT
from tests.support.stored import copy_of
from tools import made_up

STORED = ROOT / "tests/formats/row_groups_v2"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    corpora.numbered(folder := tmp_path_factory.mktemp("short"), [2500] * 3)
    return folder


def group_rows(path):
    metadata = pq.read_metadata(path)
    return [metadata.row_group(n).num_rows for n in range(metadata.num_row_groups)]


def read_as_nanochat(folder, split, rank, ranks):
    """One rank's epoch. The last file by name is for validation, and ranks take groups in turn."""
    *training, last = sorted(folder.glob("*.parquet"))
    texts = []
    for file in map(pq.ParquetFile, training if split == "train" else [last]):
        groups = range(file.num_row_groups)[rank::ranks]
        texts += file.read_row_groups(groups)["text"].to_pylist()
    return texts


def test_nanochats_ranks_share_each_split_out(root, tmp_path, out):
    rp2_utils.build(out, source=root, columns="text", validation=0.3)
    (folder := tmp_path / "base_data_climbmix").mkdir()
    for path in out.glob("train/*"):
        (folder / path.name).symlink_to(path)
    (folder / "validation.parquet").symlink_to(out / "validation/00000.parquet")
    for split in ("train", "validation"):
        wanted = [row["text"] for row in builds.rows(out, split)]
        *full, last = group_rows(out / split / "00000.parquet")
        assert set(full) == {1000} and 0 < last <= 1000
        shares = [read_as_nanochat(folder, split, rank, 3) for rank in range(3)]
        assert all(shares)
        assert sorted(text for share in shares for text in share) == sorted(wanted)


@pytest.mark.slow
@pytest.mark.parametrize("columns", ["text,title", "input_ids"])
def test_huge_documents_end_a_group_whatever_the_workers_and_memory(columns, tmp_path):
    rng = random.Random(0)
    texts = {
        f"2023-06/000{n}/en_tail": [
            *(corpora.text(rng, 20) for _ in range(700)),
            *(f"{n} {m} " + "long " * 400_000 for m in range(8)),
        ]
        for n in range(3)
    }
    made_up.write_corpus(tmp_path / "mirror", texts)
    options = {"source": tmp_path / "mirror", "partition": "tail", "layout": "typed"}
    options |= {"columns": columns}
    if columns == "input_ids":
        options |= {"columns": "doc_id", "tokenizer": "bytes", "format": "parquet"}
    rp2_utils.build(tmp_path / "one", workers=1, memory="4GB", **options)
    rp2_utils.build(tmp_path / "two", workers=2, memory="600MB", **options)
    assert plain.files(tmp_path / "one", "train") == plain.files(tmp_path / "two", "train")
    file = pq.ParquetFile(tmp_path / "one/train/00000.parquet")
    sizes = [file.read_row_group(n).nbytes for n in range(file.num_row_groups)]
    longest = 8_000_000 if columns == "input_ids" else 2_000_000
    assert 16_000_000 < max(sizes) < 17_000_000 + longest
    assert file.metadata.num_rows == 3 * 708


def test_a_lost_file_comes_back_with_its_row_groups(root, out):
    options = {"source": root, "columns": "text", "file_size": "60KB"}
    rp2_utils.build(out, **options)
    before = plain.files(out)
    assert len(group_rows(out / "train/00001.parquet")) > 1
    (out / "train/00001.parquet").unlink()
    rp2_utils.build(out, **options)
    assert plain.files(out) == before


def test_a_build_with_earlier_row_groups_is_intact_and_never_gets_other_bytes(tmp_path):
    """Its training file is one row group of over 1,000 documents. Its other file is smaller."""
    corpora.numbered(tmp_path / "mirror", [1500])
    out = copy_of(STORED / "build", tmp_path)
    options = {"source": tmp_path / "mirror", "columns": "doc_id", "validation": 0.2}
    before = plain.files(out)
    assert rp2_utils.build(out, **options).rows == builds.manifest(out)["rows"]
    (out / "validation/00000.parquet").unlink()
    rp2_utils.build(out, **options)
    assert plain.files(out) == before
    (out / "train/00000.parquet").unlink()
    with pytest.raises(
        CorruptFileError, match=r"train/00000.* other bytes.* by rp2_utils 0.2.0, so run"
    ):
        rp2_utils.build(out, **options)
    del before["train/00000.parquet"]
    assert plain.files(out) == before
