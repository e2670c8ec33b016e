"""A set says how it was made, well enough to make it again."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rp2_utils
from rp2_utils.options import values
from rp2_utils.options.flags import words_of
from rp2_utils.stored.manifests import short_names
from tests.support import builds, plain
from tests.support.running import rp2

RULES = """
import pathlib, rp2_utils, helpers
BANNED = pathlib.Path(__file__).with_name("banned.txt")
def is_kept(row): return helpers.is_long(row) and BANNED.read_text() not in row["doc_id"]
short = rp2_utils.Keep(is_kept, name="short")
"""


def lineage(dest):
    return builds.manifest(dest)["lineage"]


def run_again(stages, source, folder):
    """Run each stage's command in `folder`, and return the last one's DEST."""
    for number, stage in enumerate(stages):
        places = {"SOURCE": str(source), "DEST": str(source := folder / f"stage-{number}")}
        words = [places.get(word, word) for word in stage["command"][1:]]
        subprocess.run(
            [sys.executable, "-m", "rp2_utils", *words, "--quiet"], cwd=folder, check=True
        )
    return source


@pytest.mark.slow
def test_the_commands_of_a_builds_lineage_give_the_same_bytes_elsewhere(corpus, tmp_path):
    home, elsewhere = tmp_path / "alice", tmp_path / "bob"
    rows = [row for row in plain.rows(corpus) if "_head" in row["doc_id"]]
    entries = [rows[3]["doc_id"], rows[20]["meta"]["url"], "site2.example"]
    files = {
        "recipes/mine.toml": 'extends = "c4"\nrules.word_count = {min = 7, max = 90000}',
        "code/rules.py": RULES,
        "code/helpers.py": "def is_long(row): return len(row['raw_content']) > 60",
        "code/banned.txt": "json.gz/11",
        "lists/takedown.txt": "\n".join(entries),
        "tests/quiz.txt": rows[9]["raw_content"].replace("\n", " "),
    }
    for name, text in files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(text)
    rp2_utils.near_dedupe(
        home / "pool", source=corpus, similarity=0.7, filter=home / "recipes/mine.toml"
    )
    done = rp2(
        *("export", home / "clean", "--source", home / "pool", "--mask", "emails"),
        *("--step", home / "code/rules.py:short", "--exclude", home / "lists/takedown.txt"),
        *("--decontaminate", home / "tests/quiz.txt", "--workers", "2"),
    )
    assert done.returncode == 0, done.stderr
    mix, built = {"en": 4, "de": 1, "it": 1}, home / "built"
    rp2_utils.build(
        built, source=home / "clean", tokenizer="bytes", rows=12, mix=mix, validation="10%", seed=5
    )

    stages = lineage(built)
    assert [(one["version"], *one["command"][:2]) for one in stages] == [
        (rp2_utils.__version__, "rp2", job) for job in ("near-dedupe", "export", "build")
    ]
    assert {one["name"]: one["sha256"] for stage in stages for one in stage["inputs"]} == {
        os.path.basename(name): hashlib.sha256(text.encode()).hexdigest()
        for name, text in files.items()
    }
    elsewhere.mkdir()
    for name in files:
        shutil.copy(home / name, elsewhere)
    again = run_again(stages, shutil.copytree(corpus, tmp_path / "other-mirror"), elsewhere)
    folders = "train", "validation", "ids"
    assert plain.files(again, *folders) == plain.files(built, *folders) != {}
    assert plain.files(elsewhere / "stage-1", "data") == plain.files(home / "clean", "data")

    secrets = [str(tmp_path), str(corpus), "alice", f"on {socket.gethostname()}", *entries]
    for dest in (home / "clean", built):
        for name, data in plain.files(dest).items():
            assert not [secret for secret in secrets if secret.encode() in data], name
    card = (built / "README.md").read_text()
    for told in (
        "Of near-duplicates at similarity 0.7, it kept one.",
        "A document needed rps_doc_word_count to be at least 7 and at most 90,000.",
        "It masked e-mail addresses in every column.",
        "with the test sets quiz.txt.",
        "It left out the sites and texts on a list of 3 entries.",
        "own step short",
        "Common Crawl's terms of use",
    ):
        assert told in card


@pytest.mark.parametrize("shards", [None, "0-200"])
def test_a_command_names_the_shards_that_a_mirror_happened_to_hold(tmp_path, out, shards):
    chosen = {"languages": "it", "snapshots": "2023-06", "shards": 0, "partition": "head"}
    rp2_utils.download(tmp_path / "small", source="demo", **chosen)
    rp2_utils.export(out, source=tmp_path / "small", shards=shards)
    assert plain.files(run_again(lineage(out), "demo", tmp_path), "data") == plain.files(
        out, "data"
    )


def test_a_step_that_was_passed_as_an_object_appears_by_its_name_and_version(out):
    step = rp2_utils.Keep(lambda row: True, name="all of `them`\n# x", version=3)
    rp2_utils.export(out, source="demo", steps=step)
    assert "all of `them`\n# x@3" in lineage(out)[0]["command"]
    assert "\n# x" not in (out / "README.md").read_text()


@given(st.dictionaries(st.sampled_from(["en", "de", "it"]), st.integers(1, 999), min_size=1))
def test_a_mix_comes_out_of_its_words_unchanged(weights):
    shares = values.language_shares(weights)
    assert values.language_shares(words_of("mix", shares)[1]) == shares


@pytest.mark.parametrize("share", [0.1, 1e-7, 1 / 3])
def test_a_validation_share_comes_out_of_its_words_unchanged(share):
    share = values.small_share(share)
    assert values.small_share(words_of("validation", share)[1]) == share


def test_shards_that_no_selectors_name_are_listed_so_that_they_make_a_listing(out):
    rp2_utils.export(out, source="demo", languages="it", columns="doc_id")
    [stage] = lineage(out)
    tags = [
        tag.format(f"{n:04d}")
        for tag, runs in stage["shards"].items()
        for a, b in runs
        for n in range(a, b + 1)
    ]
    assert sorted(f"data/{tag}.parquet" for tag in tags) == sorted(plain.files(out, "data"))
    assert "Its source had only 3 shards" in (out / "README.md").read_text()


def test_all_stages_files_fit_into_one_folder_and_no_name_shows_a_place(tmp_path):
    files = {
        "alice/legal.txt": "site1.example",
        "alice/v2/legal.txt": "site2.example",
        "alice/mine.toml": 'domains.block_file = "lists/block.txt"',
        "alice/lists/block.txt": "site3.example",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    first, second, recipe, _ = (tmp_path / name for name in files)
    rp2_utils.export(tmp_path / "a", source="demo", exclude=first)
    rp2_utils.export(tmp_path / "b", source=tmp_path / "a", exclude=second, filter=recipe)
    texts = {hashlib.sha256(text.encode()).hexdigest(): text for text in files.values()}
    inputs = [one for stage in lineage(tmp_path / "b") for one in stage["inputs"]]
    assert [one["name"] for one in inputs] == [
        "legal.txt",
        "2/legal.txt",
        "lists/block.txt",
        "mine.toml",
    ]
    for one in inputs:
        (path := tmp_path / "bob" / one["name"]).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(texts[one["sha256"]])
    again = run_again(lineage(tmp_path / "b"), "demo", tmp_path / "bob")
    assert plain.files(again, "data") == plain.files(tmp_path / "b", "data")


def test_a_short_name_is_never_a_host_or_a_folder():
    paths = ["/home/al/test.txt", "/home/al/b/test.txt", "http://10.0.0.1:80/?id=7", "s3://mine"]
    assert list(short_names(paths).values()) == ["test.txt", "2/test.txt", "unnamed", "2/unnamed"]


def test_a_card_tells_of_the_shards_that_an_earlier_stage_skipped(mirror, tmp_path, out):
    (mirror / "documents/2023-06/0000/en_middle.json.gz").write_bytes(b"")
    rp2_utils.export(tmp_path / "pool", source=mirror, on_error="skip")
    rp2_utils.export(out, source=tmp_path / "pool", on_error="skip")
    assert [stage.get("shards_skipped") for stage in lineage(out)] == [1, None]
    assert "It skipped 1 shard(s)" in (out / "README.md").read_text()
