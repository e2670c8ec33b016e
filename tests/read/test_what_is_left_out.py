"""Whatever is left out of a selection is named, and each cure works when it is followed."""

import gzip
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora, plain
from tests.support.corpora import NO_SIGNALS, ONLY_PLAIN, PLAIN, SHARD
from tests.support.running import export_rows, rp2
from tests.support.server import Server

pytestmark = pytest.mark.any_version

DOCUMENTS = SHARD.path("documents")


@pytest.fixture
def documents_alone(corpus, tmp_path):
    shutil.copytree(corpus / "documents", tmp_path / "alone/documents")
    return tmp_path / "alone"


@pytest.mark.parametrize(
    "name",
    [f"{PLAIN}.json", f"{PLAIN}.json.gz.1", "2023-06/0/en_head.json.gz", "2023-06/EN_HEAD.json.gz"],
)
def test_a_file_that_looks_like_a_shard_and_is_not_read_is_named(
    documents_alone, tmp_path, name, caplog
):
    stray = documents_alone / "documents" / name
    stray.parent.mkdir(exist_ok=True)
    stray.write_bytes(gzip.decompress((documents_alone / DOCUMENTS).read_bytes()))
    os.remove(documents_alone / DOCUMENTS)
    rp2_utils.export(tmp_path / "out", source=documents_alone, columns="doc_id")
    assert f"documents/{name}" in caplog.text
    report = rp2_utils.verify(documents_alone, workers=1)
    assert (report.ok, [one.path for one in report.damaged]) == (False, [f"documents/{name}"])


def test_a_repair_fetches_the_file_that_a_stray_one_stands_in_for(documents_alone, corpus):
    (documents_alone / DOCUMENTS).rename(documents_alone / f"documents/{PLAIN}.json")
    report = rp2_utils.verify(documents_alone, repair=True, source=corpus, workers=1)
    assert (report.ok, report.repaired, len(report.unread)) == (True, [DOCUMENTS], 1)


def test_a_folder_called_demo_is_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    corpora.numbered(tmp_path / "demo", [3])
    for source in (Path("./demo"), "./demo"):
        assert rp2_utils.plan(source=source).shards == 1
    assert rp2_utils.plan(source="demo").shards == 9
    (tmp_path / "demo" / DOCUMENTS).write_bytes(b"")
    assert rp2("verify", "demo").returncode == 1
    Path("c4").write_text("description = 'Mine'\nrules.word_count.min = 1")
    assert rp2_utils.recipes(Path("c4")).recipes == {"c4": "Mine"}


def test_a_folder_without_signals_says_so_and_the_columns_that_it_names_work(
    documents_alone, corpus, tmp_path
):
    with pytest.raises(UsageError, match="no quality_signals or duplicates files at all") as raised:
        rp2_utils.export(tmp_path / "out", source=documents_alone, on_error="skip")
    columns = re.search(r'columns="(.*?)"', str(raised.value))[1]
    found = export_rows(tmp_path / "out", source=documents_alone, columns=columns)
    assert plain.ids(found) == plain.ids(plain.rows(corpus))


def test_shard_numbers_on_a_small_folder_name_the_selectors_to_add(tmp_path):
    words = ["export", tmp_path / "out", "--source", corpora.numbered(tmp_path / "in", [1, 2, 4])]
    done = rp2(*words, "--shards", "0-1")
    assert done.returncode == 2
    more = re.search(r"Add (--.*)\.", done.stderr)[1].split()
    assert rp2(*words, "--shards", "0-1", *more).returncode == 0
    assert plain.exported(tmp_path / "out") == plain.rows(tmp_path / "in")[:3]


def test_a_request_for_a_shard_that_the_source_lacks_can_be_withdrawn(host, corpus, tmp_path):
    mirror = tmp_path / "my mirror"
    assert not rp2_utils.download(mirror, source=host.url, **ONLY_PLAIN | {"shards": [0, 9]}).ok
    done = rp2("export", tmp_path / "out", "--source", mirror)
    cure = re.search(r"`rp2 (withdraw .*?)`", done.stderr)[1]
    assert rp2(*shlex.split(cure)).returncode == 0
    assert export_rows(tmp_path / "out", source=mirror) == plain.rows_of(corpus, PLAIN)
    assert rp2_utils.verify(mirror, workers=1).ok
    os.remove(mirror / SHARD.path("duplicates"))
    assert not rp2_utils.verify(mirror, workers=1).ok  # the other requests still hold


def test_minhash_that_was_lost_with_the_signals_is_not_requested_by_any_job(mirror, tmp_path):
    os.remove(mirror / corpora.Shard.named(NO_SIGNALS).path("minhash"))
    one = {"snapshots": "2018-05", "languages": "es", "partition": "head", "shards": 561}
    with Server(mirror) as host:
        for number, source in enumerate((mirror, host.url)):
            report = rp2_utils.near_dedupe(tmp_path / str(number), source=source, **one)
            assert (report.rows_written, report.gaps["rows_without_minhash"]) == (20, 20)
        assert rp2_utils.download(
            tmp_path / "copy", source=host.url, components="minhash", **one
        ).ok
    assert not host.requests("minhash")


def test_a_listing_may_be_a_url(corpus, tmp_path):
    from tests.support import faults

    (tmp_path / "tags.txt").write_text(f"{PLAIN}\n")
    with Server(tmp_path) as host:
        host.inject("tags", faults.status(503))
        listing = f"{host.url}/tags.txt?key=hunter2"
        assert export_rows(tmp_path / "out", source=corpus, listing=listing) == plain.rows_of(
            corpus, PLAIN
        )
        assert b"hunter2" not in b"".join(plain.files(tmp_path / "out").values())
        with pytest.raises(UsageError, match="404"):
            rp2_utils.plan(listing=f"{host.url}/absent.txt")
