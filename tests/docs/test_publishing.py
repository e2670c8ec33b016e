"""What leaves the machine when an export or a build is uploaded as the manual says."""

import re
import shlex
import socket
from pathlib import Path

import pytest
from huggingface_hub.utils import filter_repo_objects
from tokenizers import Tokenizer, models

import rp2_utils
from tests.support import plain
from tests.support.isolation import ROOT


def uploaded(folder):
    page = (ROOT / "docs/formats.md").read_text()
    words = shlex.split(re.search(r"^hf upload \S+ out .*", page, re.M)[0])
    paths = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    assert any(path.startswith(".rp2/") for path in paths)
    return set(filter_repo_objects(paths, ignore_patterns=[words[words.index("--exclude") + 1]]))


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_the_manuals_command_sends_all_but_the_jobs_own_records(job, tmp_path):
    job(tmp_path, source="demo", filter="C4")
    assert uploaded(tmp_path) == plain.files(tmp_path).keys()
    holder = f"on {socket.gethostname()}".encode()
    assert any(holder in path.read_bytes() for path in tmp_path.rglob("holder"))
    card = (tmp_path / "README.md").read_text()
    assert "| source | demo |" in card and "| filter | C4 |" in card


@pytest.mark.parametrize("job", ["export", "build"])
@pytest.mark.parametrize("is_absolute", [True, False])
def test_a_card_holds_no_local_path(job, is_absolute, mirror, listing, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (home := (tmp_path if is_absolute else Path()) / "alice").mkdir()
    (home / "recipe.toml").write_text('format_version = 1\nextends = "c4"')
    (home / "tags.txt").write_text(listing.read_text())
    (home / "test.txt").write_text("one two three four five six seven eight nine ten")
    (home / "steps.py").write_text("import rp2_utils\nnone = rp2_utils.Keep(lambda row: True)")
    Tokenizer(models.WordLevel({"</s>": 0, "?": 1}, "?")).save(str(home / "tokenizer.json"))
    (mirror / "documents/2023-06/0000/en_middle.json.gz").write_bytes(b"")
    options = {
        "source": mirror.rename(home / "mirror"),
        "filter": home / "recipe.toml",
        "listing": home / "tags.txt",
        "decontaminate": home / "test.txt",
        "steps": f"{home}/steps.py:none",
    }
    if job == "build":
        options |= {"tokenizer": str(home / "tokenizer.json"), "eos_token": "</s>"}
    assert getattr(rp2_utils, job)("out", on_error="skip", **options).failed
    card = Path("out/README.md").read_text()
    assert "alice" not in card and " with rp2_utils. " in card
    assert "alice" in Path("out/manifest.json").read_text()
