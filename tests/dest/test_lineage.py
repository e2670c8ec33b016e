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
        "It left out what a list of 3 entries names.",
        "own step short",
        "Common Crawl's terms of use",
    ):
        assert told in card


def test_a_command_names_the_shards_that_a_mirror_happened_to_hold(corpus, tmp_path, out):
    chosen = {"languages": "en", "snapshots": "2023-06", "shards": 0, "partition": "head_middle"}
    rp2_utils.download(tmp_path / "small", source=corpus, **chosen)
    rp2_utils.export(out, source=tmp_path / "small")
    assert plain.files(run_again(lineage(out), corpus, tmp_path), "data") == plain.files(
        out, "data"
    )


def test_shards_that_no_selectors_name_are_listed(corpus, out):
    report = rp2_utils.export(out, source=corpus, columns="doc_id")
    assert sum(length for _, length in lineage(out)[0]["runs"]) == report.shards


def test_a_step_that_was_passed_as_an_object_appears_by_its_name_and_version(out):
    step = rp2_utils.Keep(lambda row: True, name="all of `them`\n# x", version=3)
    rp2_utils.export(out, source="demo", steps=step)
    assert "all of `them`\n# x@3" in lineage(out)[0]["command"]
    assert "\n# x" not in (out / "README.md").read_text()


def test_files_with_one_base_name_get_as_much_of_their_folders_as_tells_them_apart():
    paths = ["/home/al/a/test.txt", "/home/al/b/test.txt", "/home/al/c.txt"]
    assert list(short_names(paths).values()) == ["a/test.txt", "b/test.txt", "c.txt"]


@given(st.dictionaries(st.sampled_from(["en", "de", "it"]), st.integers(1, 999), min_size=1))
def test_a_mix_comes_out_of_its_words_unchanged(weights):
    shares = values.language_shares(weights)
    assert values.language_shares(words_of("mix", shares)[1]) == shares


@pytest.mark.parametrize("share", [0.1, 1e-7, 0.000123456789])
def test_a_validation_share_comes_out_of_its_words_unchanged(share):
    assert values.small_share(words_of("validation", share)[1]) == share
