import json
import os
import resource
import signal
import subprocess

import pytest

import rp2_utils
from rp2_utils import MissingFileError, StorageError
from tests.support import corpora, faults, plain
from tests.support.corpora import ONLY_PLAIN, SHARD
from tests.support.running import command, export_rows, rp2, started, wait_until
from tools.made_up import write_duplicates

THREE = ("documents", "quality_signals", "duplicates")
DOCUMENTS, SIGNALS, DUPLICATES = map(SHARD.path, THREE)
ONE = ["--snapshots=2023-06", "--languages=en", "--partition=head", "--shards=0"]


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "dest"


@pytest.mark.parametrize("connections", [1, 4])
def test_a_download_is_byte_identical_loads_and_is_not_repeated(
    host, corpus, listing, dest, tmp_path, connections
):
    first = rp2_utils.download(dest, source=host.url, listing=listing, connections=connections)
    assert plain.files(dest) == plain.files(corpus, *THREE)
    assert (first.files_fetched, first.files_listed, len(host.log)) == (26, 3, 26)
    assert first.bytes_fetched == sum(map(len, plain.files(dest).values()))
    assert export_rows(tmp_path / "out", source=dest) == plain.rows(corpus)
    again = rp2_utils.download(dest, source=host.url, listing=listing)
    assert (again.files_fetched, again.files_present, len(host.log)) == (0, 26, 26)


def test_it_goes_on_past_a_failed_file_and_the_unfinished_mirror_is_an_error(
    host, corpus, listing, dest, tmp_path
):
    host.inject(corpora.TAIL, faults.status(404))
    host.inject(SIGNALS, faults.serving(faults.DAMAGE["truncated"]), 3)
    words = ["download", dest, "--source", host.url, "--listing", listing]
    done = rp2(*words)
    assert done.returncode == 1
    assert f"{SIGNALS}: a truncated gzip file" in done.stdout
    assert f"{corpora.TAIL}.json.gz: not found" in done.stdout
    failed = (SIGNALS, f"documents/{corpora.TAIL}.json.gz")
    whole = plain.files(corpus, *THREE)
    assert plain.files(dest) == {name: data for name, data in whole.items() if name not in failed}
    with pytest.raises(MissingFileError, match="en_tail"):  # of which the mirror holds no file
        rp2_utils.export(tmp_path / "out", source=dest, partition="tail")
    assert rp2(*words).returncode == 0
    assert plain.files(dest) == plain.files(corpus, *THREE)


def test_a_damaged_file_already_there_is_found_and_fetched_afresh(host, corpus, mirror, listing):
    os.truncate(mirror / SIGNALS, 100)  # as an interrupted wget leaves it
    assert rp2_utils.download(mirror, source=host.url, listing=listing).files_fetched == 1
    (mirror / DOCUMENTS).write_bytes(faults.altered((corpus / DOCUMENTS).read_bytes()))
    assert rp2_utils.download(mirror, source=host.url, listing=listing).files_fetched == 1
    assert plain.files(mirror) == plain.files(corpus)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_download_continues_its_partial_file(host, corpus, dest, how):
    half = (corpus / SIGNALS).stat().st_size // 2
    host.inject(SIGNALS, faults.halfway("stall"))
    words = ["download", dest, "--source", host.url, *ONE]
    with started(command(*words), stderr=subprocess.PIPE) as process:
        wait_until(
            lambda: any(p.stat().st_size == half for p in dest.glob(".rp2/*/*/*/quality*.part"))
        )
        with pytest.raises(StorageError, match=f"being written by process {process.pid}"):
            rp2_utils.download(dest, source=host.url, **ONLY_PLAIN)
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=20)[1]
        assert process.returncode == (130 if how == signal.SIGINT else -9)
    assert list(plain.files(dest)) == [DOCUMENTS]
    host.reset()
    assert rp2(*words).returncode == 0
    assert [(one.path[1:], one.headers.get("range")) for one in host.log] == [
        (SIGNALS, f"bytes={half}-"),
        (DUPLICATES, None),
    ]
    assert (dest / SIGNALS).read_bytes() == (corpus / SIGNALS).read_bytes()


@pytest.mark.parametrize("job", ["download", "export"])
def test_a_full_disk_leaves_no_partial_file_and_the_same_command_finishes(tmp_path, job):
    def no_large_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (16_000, 16_000))

    corpus = corpora.numbered(tmp_path / "in", [1, 1, 400])
    done = rp2(job, tmp_path / "a", "--source", corpus, preexec_fn=no_large_files)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "free space" in done.stderr
    assert rp2(job, tmp_path / "b", "--source", corpus).returncode == 0
    whole = plain.files(tmp_path / "b")
    finished = plain.files(tmp_path / "a", "data", *THREE)
    assert len(finished) >= 2
    assert finished.items() < whole.items()
    assert rp2(job, tmp_path / "a", "--source", corpus).returncode == 0
    assert plain.files(tmp_path / "a") == whole


@pytest.mark.any_version
def test_free_space_is_checked_before_each_file(host, dest):
    with pytest.raises(StorageError, match="MB free, too little for documents/"):
        rp2_utils.download(dest, source=host.url, connections=10**13, **ONLY_PLAIN)
    assert not plain.files(dest)


@pytest.mark.any_version
def test_ranks_split_a_download(host, corpus, listing, dest):
    words = [
        "download",
        dest,
        "--source",
        host.url,
        "--listing",
        listing,
        "--world-size",
        3,
        "--rank",
    ]
    with started(command(*words, 0)) as a, started(command(*words, 1)) as b:
        assert (rp2(*words, 2).returncode, a.wait(), b.wait()) == (0, 0, 0)
    assert (plain.files(dest), len(host.log)) == (plain.files(corpus, *THREE), 26)


def test_verify_tells_absent_damaged_and_listed_apart_and_repairs_only_those(host, corpus, mirror):
    (mirror / "manifest.json").write_text("the user's own")
    assert rp2("verify", mirror).returncode == 0
    os.remove(mirror / "manifest.json")
    other = corpora.Shard.named("2023-14/0000/es_head")
    os.remove(mirror / other.path("documents"))
    (mirror / SIGNALS).write_bytes(faults.altered((corpus / SIGNALS).read_bytes()))
    (mirror / other.path("minhash")).write_bytes(b"")
    write_duplicates(mirror, SHARD, {0: "ANOTHER"})  # sound by itself
    damaged = [DUPLICATES, other.path("minhash"), SIGNALS]

    done = rp2("verify", mirror, "--json", "--workers", 2)
    report = json.loads(done.stdout)
    assert (done.returncode, report["absent"]) == (1, [other.path("documents")])
    assert [one["path"] for one in report["damaged"]] == damaged
    assert [path.split("/", 1)[1].split(".")[0] for path in report["listed"]] == [
        corpora.NO_DUPLICATES,
        corpora.NO_SIGNALS,
    ]

    host.inject(SIGNALS, faults.status(404))
    partly = rp2_utils.verify(mirror, repair=True, source=host.url, workers=1)
    assert (partly.ok, len(partly.repaired), partly.damaged[0].path) == (False, 3, SIGNALS)
    assert sorted(one.path[1:] for one in host.log) == sorted([*damaged, other.path("documents")])
    assert rp2("verify", mirror, "--repair", "--source", host.url).returncode == 0
    assert plain.files(mirror) == plain.files(corpus)


def test_verify_expects_the_components_that_were_asked_for(corpus, dest):
    rp2_utils.download(dest, source=corpus, components="documents")
    assert rp2_utils.verify(dest, workers=1).ok
    assert len(rp2_utils.verify(dest, workers=1, components="documents,duplicates").absent) == 8


@pytest.mark.parametrize("field", ["runs", "components"])
def test_a_record_that_lacks_a_field_is_named(host, dest, tmp_path, field):
    rp2_utils.download(dest, source=host.url, **ONLY_PLAIN)
    (path,) = dest.glob(".rp2/asked/*.json")
    record = json.loads(path.read_text())
    del record[field]
    path.write_text(json.dumps(record))
    with pytest.raises(rp2_utils.UsageError, match=rf"{path.name} is damaged \(.*{field}"):
        rp2_utils.export(tmp_path / "out", source=dest)


def test_a_repair_replaces_another_shards_documents(mirror, corpus):
    path = "documents/2023-06/0000/en_head.json.gz"
    (mirror / path).write_bytes((corpus / path.replace("2023-06", "2023-14")).read_bytes())
    report = rp2_utils.verify(mirror, repair=True, source=corpus, workers=1)
    assert report.ok and path in report.repaired
    assert plain.files(mirror) == plain.files(corpus)
