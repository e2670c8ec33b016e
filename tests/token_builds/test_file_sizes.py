"""How a build is cut into files, and what large files need."""

import tracemalloc
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.stored.records import Size
from rp2_utils.stored.settings import Settings
from rp2_utils.token_builds.file_sizes import default_file_size
from rp2_utils.token_builds.formats import BUILD_FORMATS
from rp2_utils.token_builds.split_files import bytes_on_disk, file_count
from tests.support import builds, plain
from tests.support.interrupts import kill_once
from tests.support.running import rp2

BYTES = {"source": "demo", "tokenizer": "bytes"}


@pytest.mark.parametrize(
    ("kind", "gigabytes", "each", "files"),
    [
        ("megatron", 0.001, 1, 1),
        ("megatron", 32, 1, 32),
        ("megatron", 210, 7, 30),  # 100B tokens of 16 bits, with their documents' ids
        ("nanotron", 2100, 66, 32),
        ("megatron", 16_000, 100, 160),
        ("llmc", 210, 0.2, 1050),
        ("llmc", 40_000, 2, 20_000),
        ("parquet", 500, 1, 200),
        ("jsonl", 50_000, 3, 6667),
    ],
)
def test_the_default_size_grows_with_the_build(kind, gigabytes, each, files):
    size = Size(10**9, 0, int(gigabytes * 10**9))
    file_size = default_file_size(kind, bytes_on_disk(kind, size))
    count = file_count(Settings.of(format=kind, file_size=file_size), "train", size)
    assert (file_size, count) == (each * 10**9, files)


@pytest.mark.parametrize("kind", BUILD_FORMATS)
def test_the_default_size_is_stored_and_is_not_in_the_command(tmp_path, kind):
    rp2_utils.build(tmp_path, rows=2, format=kind, **BYTES)
    manifest = builds.manifest(tmp_path)
    assert manifest["settings"]["file_size"] == (2 * 10**8 if kind == "llmc" else 10**9)
    assert "--file-size" not in manifest["lineage"][-1]["command"]


def test_a_rerun_takes_the_stored_size_and_its_command_gives_the_same_bytes(tmp_path):
    out, again = tmp_path / "out", tmp_path / "again"
    second = out / "train/00001.bin"
    kill_once(second.exists, lambda: rp2_utils.build(out, file_size=9000, **BYTES))
    report = rp2_utils.build(out, **BYTES)
    words = builds.manifest(out)["lineage"][-1]["command"][1:]
    assert rp2(*({"DEST": again, "SOURCE": "demo"}.get(one, one) for one in words)).returncode == 0
    second.unlink()
    assert rp2_utils.build(out, **BYTES) == report
    assert second.exists() and plain.files(out, "train") == plain.files(again, "train")
    with pytest.raises(UsageError, match="differs in file_size"):
        rp2_utils.build(out, file_size="1GB", **BYTES)


def test_an_unfinished_build_with_another_budget_does_not_keep_its_size(tmp_path):
    second = tmp_path / "train/00001.bin"
    kill_once(second.exists, lambda: rp2_utils.build(tmp_path, file_size=9000, **BYTES))
    rp2_utils.build(tmp_path, tokens="9k", **BYTES)
    assert builds.manifest(tmp_path)["settings"]["file_size"] == 10**9
    assert not second.exists()


@pytest.mark.parametrize("kind", ["megatron", "nanotron"])
def test_the_index_of_a_large_file_is_right_and_is_not_held_in_memory(tmp_path, kind):
    lengths = np.arange(9999) % 3 + 1
    ids = pa.array([[7] * n for n in lengths], pa.list_(pa.uint16()))
    schema = pa.schema([("input_ids", ids.type)], {"tokenizer_name": "bytes"})
    writer, batch = BUILD_FORMATS[kind], pa.record_batch([ids], schema=schema)
    with ExitStack() as stack:
        files = [stack.enter_context((tmp_path / end).open("w+b")) for end in writer.suffixes]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        writer.write([batch] * 150, schema, files)
        peak = tracemalloc.get_traced_memory()[1]
    lengths = np.tile(lengths, 150)
    assert peak < 4 * len(lengths)
    ends, index = lengths.cumsum(), (tmp_path / writer.suffixes[1]).read_bytes()
    tables = [lengths.astype("<i4"), 2 * (ends - lengths), np.arange(len(ends) + 1)]
    expected = b"".join(map(np.ndarray.tobytes, tables if kind == "megatron" else [ends]))
    is_right = index[34 if kind == "megatron" else 0 :] == expected
    assert is_right
