import hashlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora, faults, plain
from tests.support.builds import manifest
from tests.support.corpora import PLAIN, SHARD
from tests.support.running import command, export_rows, rp2, started, wait_until

DATA = f"data/{PLAIN}.parquet"


def test_the_manifest_and_card_describe_the_export(corpus, out):
    report = rp2_utils.export(out, source=corpus, dedupe=True, filter="c4", workers=2)
    found = manifest(out)
    assert (found["format_version"], found["complete"], found["recipe"]["name"]) == (2, True, "c4")
    assert found["recipe"]["rules"]["it"][0]["min"] == 3
    assert (found["options"]["dedupe"], len(found["index"]["digest"])) == (True, 16)
    assert {entry["path"]: entry["sha256"] for entry in found["files"]} == {
        name: hashlib.sha256(data).hexdigest() for name, data in plain.files(out, "data").items()
    }
    assert (
        sum(entry["rows"] for entry in found["files"])
        == report.rows_written
        == len(plain.exported(out))
    )
    assert (
        f"| dropped: duplicate | {report.dropped['duplicate']} |" in (out / "README.md").read_text()
    )


def test_a_users_words_stay_text_in_the_card(corpus, tmp_path, out):
    (recipe := tmp_path / "mine.toml").write_text(
        'format_version = 1\n[rules."a|b <img> [x](y)\\n# z"]\nsignal = "ccnet_length"\nmax = 1'
    )
    rp2_utils.export(out, source=corpus, filter=recipe)
    [line] = [line for line in (out / "README.md").read_text().splitlines() if "img" in line]
    assert line.count("|") == 3
    assert not set("<[(") & set(line)


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("layout", [{}, {"layout": "typed", "columns": "default,lines"}], ids=str)
def test_datasets_polars_and_duckdb_open_an_export(corpus, out, tmp_path, kind, layout):
    import datasets
    import duckdb
    import polars

    expected = sorted(
        export_rows(out, source=corpus, format=kind, **layout), key=lambda r: r["doc_id"]
    )
    loaded = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))
    if kind == "jsonl" and layout:  # its JSON reader respells whatever looks like a date
        loaded = [
            row | {"date_download": row["date_download"].replace(" ", "T") + "Z"} for row in loaded
        ]
    assert sorted(plain.parsed(loaded), key=lambda row: row["doc_id"]) == expected
    pattern = f"{out}/data/*/*/*.{kind}"
    scan = polars.scan_parquet if kind == "parquet" else polars.scan_ndjson
    assert sorted(scan(pattern).select("doc_id").collect()["doc_id"]) == plain.ids(expected)
    found = duckdb.execute(f"select doc_id, raw_content from '{pattern}'").fetchall()
    assert sorted(found) == [(row["doc_id"], row["raw_content"]) for row in expected]


def test_a_rerun_skips_finished_shards_and_redoes_a_lost_one(host, corpus, listing, out):
    first = rp2_utils.export(out, source=host.url, listing=listing, dedupe=True)
    before = plain.files(out)
    host.reset()
    os.remove(out / DATA)
    again = rp2_utils.export(
        out, source=host.url, listing=listing, dedupe="yes", workers=2, timeout=9
    )
    assert host.requests(PLAIN) == host.log != []
    assert (again.shards_reused, again.dropped, plain.files(out)) == (10, first.dropped, before)


def test_a_rerun_is_refused_only_if_the_rows_would_change(corpus, mirror, out, tmp_path):
    rp2_utils.export(out, source=corpus, filter="c4")
    (tmp_path / "same.toml").write_text("description = 'The same'\nextends = 'C4'")
    same = rp2_utils.export(out, source=mirror, filter=tmp_path / "same.toml", on_error="skip")
    assert same.shards_reused == same.shards
    corpora.one_shard(mirror)
    assert rp2_utils.export(out, source=mirror, filter="c4").shards_reused == same.shards - 1
    changes = {
        "dedupe": True,
        "filter": "gopher",
        "languages": "it",
        "format": "jsonl",
        "layout": "typed",
    }
    for hidden_folder_lost in (False, True):
        if hidden_folder_lost:
            shutil.rmtree(out / ".rp2")
        for name, value in changes.items():
            with pytest.raises(UsageError, match="holds an export that differs"):
                rp2_utils.export(out, **{"source": corpus, "filter": "c4", name: value})


def test_a_folder_with_someones_readme_is_left_alone(corpus, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(UsageError, match="Give an empty folder"):
        rp2_utils.export(tmp_path, source=corpus)
    assert plain.files(tmp_path) == {"README.md": b"mine"}


def test_after_an_index_refresh_only_the_affected_shards_are_redone(host, listing, out, tmp_path):
    rp2_utils.export(out, source=host.url, listing=listing)
    lists = {
        "documents": [corpora.NO_DOCUMENTS, "2023-14/0000/es_head"],
        "signals": [corpora.NO_SIGNALS],
        "duplicates": [corpora.NO_DUPLICATES, PLAIN],
    }
    for word, tags in lists.items():
        (tmp_path / f"missing-{word}.txt").write_text("\n".join(tags))
    rp2_utils.index_refresh(tmp_path)
    host.reset()
    assert rp2_utils.export(out, source=host.url, listing=listing).shards_reused == 9
    assert len(host.requests(PLAIN)) == len(host.log) == 2
    assert rp2_utils.verify(out, workers=1).files_intact == len(plain.files(out, "data")) == 9


def test_a_skipped_shard_is_left_out_whole_reported_and_tried_again(mirror, corpus, out):
    os.truncate(mirror / SHARD.path("quality_signals"), 3000)
    done = rp2("export", out, "--source", mirror, "--on-error", "skip", "--json")
    assert done.returncode == 1
    assert [one["path"] for one in json.loads(done.stdout)["failed"]] == [
        SHARD.path("quality_signals")
    ]
    assert plain.exported(out) == [row for row in plain.rows(corpus) if PLAIN not in row["doc_id"]]
    assert (manifest(out)["complete"], manifest(out)["skipped"][0]["shard"]) == (False, PLAIN)
    assert "Incomplete" in (out / "README.md").read_text()
    assert not rp2_utils.verify(out, workers=1).ok
    assert export_rows(out, source=corpus) == plain.rows(corpus)


def test_an_error_crosses_the_process_pool_with_its_class_and_text(mirror, out):
    (mirror / SHARD.path("documents")).write_bytes(b"")
    with pytest.raises(rp2_utils.CorruptFileError, match="an empty file") as raised:
        rp2_utils.export(out, source=mirror, workers=2)
    assert raised.value.path == SHARD.path("documents")


@pytest.mark.slow
@pytest.mark.parametrize(
    "job",
    [["export"], ["export", "--workers=2"], ["export", "--dedupe=selection"], ["near-dedupe"]],
    ids=" ".join,
)
def test_a_job_killed_at_random_moments_ends_with_the_same_files(
    host, corpus, listing, tmp_path, job
):
    words, rng = [*job, "--source", host.url, "--listing", listing], random.Random(5)
    assert rp2(*words, tmp_path / "calm").returncode == 0
    out = tmp_path / "killed"
    calm = plain.files(tmp_path / "calm")
    tags = [tag for tag in plain.tags(corpus) if tag != corpora.TAIL]
    for place in range(1, len(tags), 2):
        # The job cannot get past these shards, so the kill lands in its middle.
        host.reset()
        for tag in reversed(tags[place:]):
            host.inject(f"documents/{tag}", faults.halfway("stall"))
        with started(command(*words, out)) as process:
            wait_until(partial(host.requests, f"documents/{tag}"))
            time.sleep(rng.choice([0, 0.003, 0.01, 0.05]))
        assert (process.returncode, manifest(out)["complete"]) == (-signal.SIGKILL, False)
        assert all(calm[name] == data for name, data in plain.files(out, "data").items())
    host.reset()
    assert rp2(*words, out).returncode == 0
    assert plain.files(out) == calm
    assert not list(out.rglob("*.tmp"))


@pytest.mark.parametrize("workers", [1, 2])
def test_ctrl_c_stops_a_stalled_export_cleanly(host, listing, out, workers):
    host.inject(SHARD.path("documents"), faults.halfway("stall"))
    words = command("export", out, "--source", host.url, "--listing", listing, "--workers", workers)
    with started(words, stderr=subprocess.PIPE, start_new_session=True) as process:
        wait_until(lambda: host.requests(PLAIN) and len(host.log) >= 1 + 6 * (workers - 1))
        os.killpg(process.pid, signal.SIGINT)
        errors = process.communicate(timeout=20)[1].decode()
    assert (process.returncode, "Traceback" in errors, "interrupted" in errors) == (
        130,
        False,
        True,
    )
    assert not manifest(out)["complete"]


def test_verify_checks_an_export_against_its_manifest(corpus, out):
    rp2_utils.export(out, source=corpus)
    assert rp2("verify", out).returncode == 0
    (out / DATA).write_bytes((out / DATA).read_bytes().replace(b"PAR1", b"PAR2"))
    (out / f"data/{corpora.TAIL}.parquet").rename(out / "data/2023-06/0000/de_tail.parquet")
    report = rp2_utils.verify(out, workers=1)
    assert report.absent == [f"data/{corpora.TAIL}.parquet"]
    assert [one.path for one in report.damaged] == ["data/2023-06/0000/de_tail.parquet", DATA]
    (out / "manifest.json").write_text(json.dumps(manifest(out) | {"format_version": 3}))
    with pytest.raises(UsageError, match="Upgrade"):
        rp2_utils.verify(out)


def test_an_export_of_the_whole_corpus_asks_for_a_file_before_it_has_walked_the_shards(host, out):
    made = 0

    def count(frame, event, _):
        nonlocal made
        made += event == "call"

    sys.setprofile(count)
    try:
        with pytest.raises(rp2_utils.MissingFileError, match="2014-15/0000/en_head"):
            rp2_utils.export(out, source=host.url)
    finally:
        sys.setprofile(None)
    assert manifest(out)["shards"]["outstanding"] == 6_300_000 > made


def test_a_search_for_parquet_files_finds_the_data_alone(corpus, out):
    assert rp2_utils.export(out, source=corpus, dedupe=True).dropped
    assert set(out.rglob("*.parquet")) == set(out.glob("data/*/*/*"))
