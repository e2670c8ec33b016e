"""`--format llmc`. The same build for Megatron says what its files must hold."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.storage.fetch import fetch_bytes
from rp2_utils.storage.locate import locate
from rp2_utils.stored.records import Size
from rp2_utils.stored.settings import Settings
from rp2_utils.token_builds.formats import BUILD_FORMATS
from rp2_utils.token_builds.split_files import file_count
from tests.support import builds, plain
from tests.support.interrupts import kill_once
from tests.support.running import rp2
from tools.fetch_models import GPT2, XLM_R, folder_of

BYTES = {"source": "demo", "tokenizer": "bytes"}
MIXED = {**BYTES, "tokens": "9k", "mix": "en=2,it=1", "validation": 0.2, "file_size": "7kB"}
MIXED["copies"] = "length=0:1.5"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    rp2_utils.build(dest := tmp_path_factory.mktemp("llmc"), format="llmc", **MIXED)
    return dest


def with_last_token_first(rows):
    return [row | {"input_ids": row["input_ids"][-1:] + row["input_ids"][:-1]} for row in rows]


def test_it_has_the_documents_of_a_megatron_build_each_after_its_end_token(built, tmp_path):
    report = rp2_utils.build(tmp_path, **MIXED)
    for split in ("train", "validation"):
        assert builds.rows(built, split) == with_last_token_first(builds.rows(tmp_path, split))
    assert builds.manifest(built)["tokens"] == report.tokens
    assert sorted(path.name for path in built.glob("train/*"))[:2] == ["00000.bin", "00001.bin"]
    card = (built / "README.md").read_text()
    assert (
        "`llm.c` reads" in card
        and "TokenDataset" not in card
        and "Each document starts with" in card
    )


def test_gpt2_gives_what_modded_nanogpt_looks_for(tmp_path):
    words = ["--source=demo", "--tokenizer", folder_of(GPT2), "--format=llmc", "--validation=20%"]
    done = rp2("build", tmp_path, *words)
    files = sorted(tmp_path.glob("train/*.bin"))
    assert len(files) == 2  # it opens a second one before its first step
    for path in files:
        assert np.fromfile(path, "<i4", 2).tolist() == [20240520, 1]
        assert builds.llmc_tokens(path)[0] == 50256 != builds.llmc_tokens(path)[-1]
    assert "'<|endoftext|>' before it, and none after it" in done.stdout + done.stderr
    assert "val_tokens, 10,485,760" in done.stderr


def test_a_start_token_takes_the_end_tokens_place(tmp_path):
    options = {"source": "demo", "tokenizer": folder_of(GPT2), "rows": 3, "bos_token": "~"}
    report = rp2_utils.build(tmp_path / "llmc", format="llmc", **options)
    assert (report.bos_token, report.eos_token) == ("~", None)
    rp2_utils.build(tmp_path / "megatron", **options)
    expected = [row["input_ids"][:-1] for row in builds.rows(tmp_path / "megatron")]
    assert [row["input_ids"] for row in builds.rows(tmp_path / "llmc")] == expected


@pytest.mark.slow
def test_a_large_vocabulary_gets_the_header_for_32_bits(tmp_path, caplog):
    options = {"source": "demo", "tokenizer": folder_of(XLM_R), "rows": 9}
    with pytest.raises(UsageError, match="ask for a start token"):
        rp2_utils.build(tmp_path / "llmc", format="llmc", **options)
    with pytest.raises(UsageError, match="8,589,934,588 bytes"):
        rp2_utils.build(tmp_path, format="llmc", bos_token="<s>", file_size="8GiB", **options)
    rp2_utils.build(tmp_path / "llmc", format="llmc", bos_token="<s>", file_size="8GB", **options)
    assert "train_llama3.py" in caplog.text
    assert np.fromfile(tmp_path / "llmc/train/00000.bin", "<i4", 2).tolist() == [20240801, 7]
    rp2_utils.build(tmp_path / "megatron", bos_token="<s>", **options)
    expected = [row["input_ids"][:-1] for row in builds.rows(tmp_path / "megatron")]
    assert [row["input_ids"] for row in builds.rows(tmp_path / "llmc")] == expected


def test_it_goes_on_after_a_kill_and_a_damaged_file_is_found_and_restored(built, tmp_path):
    out, options = tmp_path / "out", {"format": "llmc", **MIXED}
    kill_once((out / "train/00001.bin").exists, lambda: rp2_utils.build(out, **options))
    rp2_utils.build(out, **options)
    assert plain.files(out) == plain.files(built)
    (out / "validation/00000.bin").unlink()
    with (out / "train/00001.bin").open("r+b") as file:
        file.write(b"\0")
    found = rp2_utils.verify(out, workers=1)
    assert [one.path for one in found.damaged] == ["train/00001.bin"]
    rp2_utils.build(out, **options)
    assert plain.files(out) == plain.files(built)


@pytest.mark.slow
def test_it_goes_to_a_bucket_and_is_searched_and_excluded_there(built, s3, tmp_path):
    rp2_utils.build(dest := "s3://corpus/llmc", format="llmc", **MIXED)
    assert rp2_utils.verify(dest, workers=1).ok
    stored = json.loads(fetch_bytes(locate(dest, Options().network), "manifest.json"))
    assert stored["files"] == builds.manifest(built)["files"]
    (tmp_path / "list.txt").write_text(named := builds.ids(built)[0])
    found = rp2_utils.find(tmp_path / "list.txt", source=dest).documents
    assert [one.doc_id for one in found if not one.is_copy] == [named]
    rp2_utils.build(tmp_path / "rest", exclude=dest, validation=0.2, **BYTES)
    assert set(builds.ids(tmp_path / "rest")).isdisjoint(builds.ids(built))


def test_its_files_are_never_read_as_megatrons(built, tmp_path):
    with pytest.raises(UsageError, match=r"in the llmc format.* --format megatron"):
        rp2_utils.TokenDataset(built, 8)
    loose = shutil.copytree(built / "validation", tmp_path / "loose")
    with pytest.raises(UsageError, match=r"00000\.bin is in llm\.c's format"):
        rp2_utils.TokenDataset(loose, 8)
    # An index that fits the file's size, header and all.
    ids = pa.array([np.fromfile(loose / "00000.bin", "<u2")], pa.list_(pa.uint16()))
    batch = pa.record_batch({"input_ids": ids})
    with (tmp_path / "spare").open("w+b") as spare, (loose / "00000.idx").open("w+b") as index:
        BUILD_FORMATS["megatron"].write([batch], batch.schema, [spare, index])
    with pytest.raises(UsageError, match=r"00000\.bin is in llm\.c's format"):
        rp2_utils.TokenDataset(loose / "00000", 8)


def test_the_largest_file_size_leaves_room_for_chance():
    most = 2**31 - 1
    settings, size = Settings.of(format="llmc", file_size=2 * most), Size(9, 5 * most, 10 * most)
    assert file_count(settings, "train", size) == 6


def test_no_file_gets_more_tokens_than_its_header_can_count():
    def batch_of(tokens):
        ids = pa.ListArray.from_arrays([0, tokens], np.zeros(tokens, np.uint16))
        return pa.record_batch({"input_ids": ids})

    whole, short = batch_of(2**21), batch_of(2**21 - 1)
    with open("/dev/null", "wb") as file:
        BUILD_FORMATS["llmc"].write([*[whole] * 1023, short], whole.schema, [file])
        with pytest.raises(UsageError, match="smaller file_size"):
            BUILD_FORMATS["llmc"].write([whole] * 1024, whole.schema, [file])
