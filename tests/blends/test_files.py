"""A blend's files: many of them, and some that change while they are read."""

import os
import shutil
import threading
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import CorruptFileError, TokenDataset
from tests.support import builds
from tests.support.running import python
from tools import made_up


@pytest.fixture(scope="module")
def built(corpus, tmp_path_factory):
    dest = tmp_path_factory.mktemp("built")
    rp2_utils.build(dest, source=corpus, tokenizer="bytes", tokens="20k")
    return dest


def another_tools(built, folder, files=1, mark=None):
    """Copies of the build's tokens, with no manifest. With a `mark`, each begins differently."""
    folder.mkdir()
    for number in range(files):
        for suffix in (".bin", ".idx"):
            shutil.copy(built / f"train/00000{suffix}", folder / f"{number:05d}{suffix}")
        if mark is not None:
            with open(folder / f"{number:05d}.bin", "r+b") as file:
                file.write(bytes([mark, 0, 150 + number, 0]))
    return folder


@pytest.fixture(params=["a build", "another tool's"])
def part(request, built, tmp_path):
    """A part, and the folder that has its tokens."""
    if request.param == "a build":
        return shutil.copytree(built, tmp_path / "part"), tmp_path / "part/train"
    return another_tools(built, tmp_path / "part"), tmp_path / "part"


def test_a_blend_of_a_thousand_files_is_read_with_few_descriptors(built, tmp_path):
    parts = [
        built,
        *(another_tools(built, tmp_path / str(n), 33 + 2 * n, mark=n) for n in range(20)),
    ]
    tokens = [token for row in builds.rows(built) for token in row["input_ids"]]
    code = """import resource, sys, rp2_utils
resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
items = rp2_utils.TokenDataset(sys.argv[2:], int(sys.argv[1]), reset_positions=True)
sums = {int(item["input_ids"][2:].sum()) for item in items}
with_ids = sum(bool(items.documents(n)[0]["doc_id"]) for n in range(len(items)))
print(len(items), *sums, with_ids)"""
    assert python(code, len(tokens), *parts).split() == ["1041", str(sum(tokens[2:])), "1"]


def overwrite(path):
    with path.open("r+b") as file:
        file.write(path.read_bytes()[::-1])


def overwrite_and_set_the_time_back(path):
    before = path.stat()
    overwrite(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_keeping_the_time(path):
    other = Path(shutil.copy2(path, f"{path}.new"))
    overwrite_and_set_the_time_back(other)
    other.chmod(0o400)
    other.replace(path)


def cut(path):
    os.truncate(path, 40)


CHANGES = [cut, overwrite, replace_keeping_the_time, os.unlink]


def let_the_clock_tick(path):
    """A file system's clock is coarse, and a test is quick enough to stay within one tick."""
    (probe := path.with_name("probe")).touch()
    while probe.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        probe.touch()


@pytest.mark.parametrize("name", ["00000.bin", "00000.idx"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_between_items_is_an_error_that_names_it(part, change, name):
    dest, folder = part
    items = TokenDataset(dest, 64, reset_positions=True)
    items[0]
    let_the_clock_tick(folder / name)
    change(folder / name)
    with pytest.raises(CorruptFileError, match=f"{folder / name}: "):
        items[1]


def test_a_file_of_ids_that_is_cut_is_an_error_that_names_it(built, tmp_path):
    items = TokenDataset(shutil.copytree(built, tmp_path / "part"), 64)
    items.documents(0)
    cut(tmp_path / "part/ids/train/00000.parquet")
    with pytest.raises(CorruptFileError, match=r"ids/train/00000\.parquet: "):
        items.documents(1)


def test_a_new_mode_or_link_does_not_stop_a_run(part, tmp_path):
    dest, folder = part
    items, path = TokenDataset(dest, 64), folder / "00000.bin"
    first = items[0]["input_ids"].tolist()
    for change in (
        lambda: path.chmod(0o400),
        lambda: path.chmod(0o400),
        lambda: os.chown(path, os.getuid(), -1),
        lambda: os.link(path, tmp_path / "backup"),
    ):
        let_the_clock_tick(path)
        change()
        assert items[0]["input_ids"].tolist() == first


def test_a_copy_in_the_middle_of_reads_gives_the_right_item_or_an_error(tmp_path):
    """The reader has a process of its own, which a signal could kill."""
    made_up.write_corpus(tmp_path / "in", {"2023-06/0000/en_tail": ["abc" * 300_000]})
    rp2_utils.build(tmp_path / "part", source=tmp_path / "in", tokenizer="bytes", partition="all")
    path = tmp_path / "part/train/00000.bin"
    code = """import sys, rp2_utils
items = rp2_utils.TokenDataset(sys.argv[1], 900_000)
right, changes, was_right = items[0]["input_ids"], 0, True
open(sys.argv[2], "w").close()
while changes < 20:
    try:
        assert (items[0]["input_ids"] == right).all()
        was_right = True
    except rp2_utils.CorruptFileError as error:
        assert "00000.bin" in str(error)
        changes, was_right = changes + was_right, False"""
    data, is_done = path.read_bytes(), threading.Event()
    os.mkfifo(opened := tmp_path / "opened")

    def copy_again_and_again():
        opened.read_bytes()
        while not is_done.is_set():
            path.write_bytes(data[::-1])
            is_done.wait(0.005)
            path.write_bytes(data)
            is_done.wait(0.04)

    threading.Thread(target=copy_again_and_again, daemon=True).start()
    try:
        python(code, tmp_path / "part", opened)
    finally:
        is_done.set()


@pytest.mark.slow
def test_a_dataloaders_workers_name_a_file_that_changes(built, tmp_path):
    from torch.utils.data import DataLoader

    for change in CHANGES:
        path = shutil.copytree(built, tmp_path / change.__name__) / "train/00000.bin"
        items = iter(DataLoader(TokenDataset(path.parents[1], 64), num_workers=2))
        next(items), next(items)
        change(path)
        with pytest.raises(CorruptFileError, match=f"{path}: "):
            list(items)
