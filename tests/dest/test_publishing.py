"""What leaves the machine when DEST is uploaded as it is, and what `datasets` makes of it."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import datasets
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models

import rp2_utils
from tests.support import builds, corpora, faults, plain
from tests.support.interrupts import Killed, killed_at_write


def not_ignored(folder):
    """The Hub applies a .gitignore as git does."""
    subprocess.run(["git", "init", "-q", folder], check=True)
    command = ["git", "-C", folder, "ls-files", "--others", "--exclude-standard"]
    return set(subprocess.check_output(command, text=True).split())


def opened(dest, tmp_path):
    return datasets.load_dataset(str(dest), split="train", cache_dir=str(tmp_path / "hf"))


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_an_upload_takes_all_but_the_jobs_own_records(job, tmp_path):
    job(tmp_path, source="demo", filter="C4")
    holder = f"on {socket.gethostname()}".encode()
    assert any(holder in path.read_bytes() for path in tmp_path.rglob("holder"))
    assert plain.files(tmp_path).keys() == not_ignored(tmp_path)


def test_a_gitignore_of_the_users_keeps_its_lines(out):
    out.mkdir()
    (out / ".gitignore").write_bytes(b"notes/\r\n*.log")
    for _ in range(2):
        rp2_utils.export(out, source="demo", languages="it")
        assert (out / ".gitignore").read_bytes() == b"notes/\r\n*.log\n.rp2/\n"


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_the_address_of_the_users_server_is_withheld_and_the_report_has_it(job, host, listing, out):
    lost = f"documents/{corpora.PLAIN}.json.gz"
    host.policy = lambda _, path: faults.status(404) if path.endswith(lost) else None
    options = {"source": host.url, "listing": listing, "on_error": "skip"}
    for _ in range(2):
        [failure] = job(out, **options).failed
        assert "127.0.0.1" in failure.error
    assert not [name for name, data in plain.files(out).items() if b"127.0.0.1" in data]
    assert builds.manifest(out)["skipped"] == [
        {"shard": corpora.PLAIN, "path": lost, "error": f"{lost}: absent."}
    ]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["id", "url", "site"])
@pytest.mark.parametrize("role", ["doc_id", "survivor_id"])
def test_clusters_names_no_document_that_a_list_excluded(corpus, tmp_path, out, role, kind):
    def pairs(dest):
        tables = map(pq.read_table, sorted(dest.glob("clusters/*/*/*")))
        return [pair for table in tables for pair in table.to_pylist()]

    rp2_utils.near_dedupe(tmp_path / "all", source=corpus)
    every, rows = pairs(tmp_path / "all"), {row["doc_id"]: row for row in plain.rows(corpus)}
    named = every[0][role]
    entry = {"id": named, "url": rows[named]["meta"]["url"]}.get(kind)
    (tmp_path / "list").write_text(entry or rows[named]["meta"]["source_domain"])
    rp2_utils.near_dedupe(out, source=corpus, exclude=tmp_path / "list")
    found = {one.doc_id for one in rp2_utils.find(tmp_path / "list", source=corpus).documents}
    kept = set(plain.ids(plain.exported(out)))
    expected = [one for one in every if one["doc_id"] not in found and one["survivor_id"] in kept]
    assert named in found and pairs(out) == expected != []


@pytest.mark.slow
@pytest.mark.parametrize("job", ["export", "grown export", "build"])
def test_datasets_gives_every_row_or_an_error_wherever_the_job_is_killed(job, tmp_path):
    options = {"source": "demo", "languages": "es,it", "columns": "doc_id"}
    run = rp2_utils.build if job == "build" else rp2_utils.export
    seen, is_done, write = set(), False, 0
    while not is_done:
        dest, write = tmp_path / str(write), write + 1
        if job == "grown export":
            run(dest, **options | {"languages": "es"})
        with contextlib.suppress(Killed), killed_at_write(write):
            is_done = run(dest, **options, **{"file_size": 300} if job == "build" else {}).ok
        files = plain.files(dest)
        state = tuple(sorted(name for name in files if "/" in name)), files.get("README.md")
        if state[0] and state not in seen:
            seen.add(state)
            try:
                count = len(opened(dest, tmp_path))
            except FileNotFoundError as error:
                assert "this-set-is-unfinished" in str(error)
            else:
                assert count in ((11, 25) if job == "grown export" else (25,))
    assert len(seen) > 2 and len(opened(dest, tmp_path)) == 25


def test_datasets_refuses_a_token_build_with_a_pointer(tmp_path, out):
    rp2_utils.build(out, source="demo", tokenizer="bytes")
    with pytest.raises(FileNotFoundError, match=r"rp2_utils\.TokenDataset"):
        opened(out, tmp_path)


@pytest.mark.parametrize("job", ["export", "build"])
@pytest.mark.parametrize("is_absolute", [True, False])
def test_nothing_outside_the_records_holds_a_local_path(
    job, is_absolute, mirror, listing, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (home := (tmp_path if is_absolute else Path()) / "alice").mkdir()
    (home / "recipe.toml").write_text('format_version = 1\nextends = "c4"')
    (home / "tags.txt").write_text(listing.read_text())
    (home / "test.txt").write_text("one two three four five six seven eight nine ten")
    (home / "steps.py").write_text("import rp2_utils\nnone = rp2_utils.Keep(lambda row: True)")
    Tokenizer(models.WordLevel({"</s>": 0, "?": 1}, "?")).save(str(home / "tokenizer.json"))
    (home / "tokenizer_config.json").write_text(
        json.dumps({"inner": {"name_or_path": "/alice"}, "vocab_file": "alice/x"})
    )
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
    assert not [name for name, data in plain.files("out").items() if b"alice" in data]
    assert "alice" in Path("out/.rp2/withheld.json").read_text()


def test_a_work_folder_inside_dest_is_not_uploaded(mirror, out):
    (mirror / "documents/2023-06/0000/en_middle.json.gz").write_bytes(b"")
    rp2_utils.near_dedupe(out, source=mirror, on_error="skip", work_dir=out / "scratch")
    assert plain.files(out, "scratch")
    assert not [path for path in not_ignored(out) if path.startswith("scratch")]


def test_a_card_whose_checksum_was_replaced_by_notes_is_not_overwritten(out):
    rp2_utils.export(out, source="demo", languages="it")
    card = (out / "README.md").read_text().partition("<!--")[0] + "My notes."
    (out / "README.md").write_text(card)
    with pytest.raises(rp2_utils.UsageError, match="has been edited"):
        rp2_utils.export(out, source="demo")
    assert (out / "README.md").read_text() == card
