"""Whatever is left out of a selection is named, and each cure works when it is followed."""

import gzip
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import MissingFileError, UsageError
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
def test_a_file_that_looks_like_a_shard_and_is_not_read_is_refused(
    documents_alone, tmp_path, name, caplog
):
    stray = documents_alone / "documents" / name
    stray.parent.mkdir(exist_ok=True)
    stray.write_bytes(gzip.decompress((documents_alone / DOCUMENTS).read_bytes()))
    os.remove(documents_alone / DOCUMENTS)
    options = {"source": documents_alone, "columns": "doc_id"}
    with pytest.raises(UsageError, match=f"documents/{name} looks like"):
        rp2_utils.export(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
    assert rp2_utils.export(tmp_path / "other-language", languages="it", **options).ok
    skipping = rp2_utils.export(tmp_path / "out", on_error="skip", **options)
    assert f"documents/{name}" in caplog.text
    assert [one.path for one in skipping.failed] == [DOCUMENTS] * ("EN_HEAD" not in name)
    report = rp2_utils.verify(documents_alone, workers=1)
    assert (report.ok, [one.path for one in report.damaged]) == (False, [f"documents/{name}"])


def test_a_gunzipped_file_is_named_when_its_number_is_given_too(mirror, out):
    tail = mirror / f"documents/{corpora.TAIL}.json.gz"
    tail.rename(tail.with_suffix(""))
    options = {"snapshots": "2023-06", "languages": "en", "shards": 0, "partition": "all"}
    with pytest.raises(UsageError, match=r"en_tail\.json looks like"):
        rp2_utils.export(out, source=mirror, **options)
    assert len(rp2_utils.verify(mirror, workers=1, **options).unread) == 1


def test_a_stray_copy_beside_the_rightly_named_file_stops_nothing(mirror, corpus, tmp_path):
    shutil.copy(mirror / DOCUMENTS, mirror / f"{DOCUMENTS}.1")
    assert export_rows(tmp_path / "out", source=mirror) == plain.rows(corpus)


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
    done = rp2(*words, "--shards", "0,1")
    assert done.returncode == 2
    more = re.search(r"Add (--.*)\.", done.stderr)[1].split()
    assert rp2(*words, "--shards", "0,1", *more).returncode == 0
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


@pytest.mark.parametrize(
    ("selectors", "prefixes", "note"),
    [
        ({"snapshots": "2022-05..2023-06"}, ["2023-06"], "has 1 of the 7 snapshots in the range"),
        ({"snapshots": "2018,2023-14"}, ["2018", "2023-14"], "has 2 of the 13 snapshots"),
        ({"shards": "100-600"}, ["2018", "2023-06/0171"], "lacks 1500 of the 1503 shards"),
        ({"shards": range(9), "snapshots": "2023-14"}, ["2023-14"], "lacks 24 of the 27 shards"),
        (ONLY_PLAIN | {"snapshots": "2022-49..2023-06"}, [PLAIN], "has 1 of the 2 snapshots"),
    ],
)
def test_a_range_takes_what_a_mirror_has_of_it(corpus, tmp_path, caplog, selectors, prefixes, note):
    assert export_rows(tmp_path, source=corpus, **selectors) == plain.rows_of(corpus, *prefixes)
    assert note in caplog.text


def test_a_summary_says_what_a_range_lacks_and_a_name_or_an_empty_range_is_refused(corpus, out):
    for words in (["plan"], ["export", out, "--quiet"]):
        assert (
            "has 2 of the 8 snapshots"
            in rp2(*words, "--source", corpus, "--snapshots", "2022..2023").stdout
        )
    for selectors, cause in (
        ({"snapshots": "2022..2023,2022-49"}, "no shard of snapshot 2022-49"),
        ({"shards": "0-9,5"}, "no shard of number 5"),
        ({"snapshots": "2022", "languages": "it"}, "no shard that the selectors allow"),
    ):
        with pytest.raises(UsageError, match=cause):
            rp2_utils.plan(source=corpus, **selectors)


def test_a_range_still_expects_what_a_download_was_asked_for_and_verify_all_of_it(host, tmp_path):
    mirror, selectors = tmp_path / "mirror", ONLY_PLAIN | {"shards": "0-3"}
    assert not rp2_utils.download(mirror, source=host.url, **ONLY_PLAIN | {"shards": "0-1"}).ok
    with pytest.raises(MissingFileError, match="2023-06/0001/en_head"):
        rp2_utils.export(tmp_path / "out", source=mirror, **selectors)
    report = rp2_utils.verify(mirror, components="documents", workers=1, **selectors)
    assert len(report.absent) == 3


@pytest.mark.parametrize(
    ("selectors", "has_tail"),
    [
        ({}, True),
        ({"languages": "it"}, False),
        ({"languages": "en", "snapshots": "2023-06", "shards": 0}, True),
        ({"languages": "en", "snapshots": "2023-14", "shards": 0}, False),
        ({"source": "http://127.0.0.1:9"}, True),
        ({"source": "http://127.0.0.1:9", "name": "sample-10B"}, False),
    ],
)
def test_tail_is_mentioned_only_if_some_is_left_out(corpus, caplog, selectors, has_tail):
    rp2_utils.plan(filter="c4", **{"source": corpus} | selectors)
    assert ("Tail shards" in caplog.text) == has_tail


@pytest.mark.parametrize(
    ("selectors", "lacking"),
    [
        ({"snapshots": "2023-06"}, "10,000 of the 10,000"),
        ({"snapshots": "2022-49,2023-14"}, "10,000 of the 20,000"),
        ({"snapshots": "2023", "shards": "0-999"}, "8,000 of the 10,000"),
        ({"snapshots": "2022..2023"}, None),
        ({"snapshots": "2023-14", "shards": 0}, None),
        ({"snapshots": "2023-06", "partition": "tail"}, None),
        ({"snapshots": "2023-06", "dedupe": False}, None),
    ],
)
def test_plan_says_when_the_published_lists_drop_the_only_selected_copy(caplog, selectors, lacking):
    rp2_utils.plan(**{"languages": "it", "dedupe": True} | selectors)
    assert [f"lacks {lacking} newer shards" in one for one in caplog.messages] == [True] * bool(
        lacking
    )


def test_a_run_on_older_snapshots_applies_the_lists_and_names_the_other_way(corpus, out, tmp_path):
    older = ["--dedupe", "--snapshots", "2023-06", "--partition", "middle", "--quiet"]
    rp2_utils.export(tmp_path / "all", source=corpus)
    for source in (corpus, tmp_path / "all"):
        done = rp2("export", out / source.name, "--source", source, *older)
        assert 'dedupe="selection"' in done.stderr and 'dedupe="selection"' in done.stdout
        assert "Dropped: duplicate 10" in done.stdout


def test_a_mirror_may_make_room_for_the_export_of_a_range(tmp_path, out):
    root = corpora.numbered(tmp_path / "in", [1, 2, 4])
    rp2_utils.export(out, source=root, shards="0-1")
    for path in root.glob("*/2023-06/0001/*"):
        path.unlink()
    assert rp2_utils.export(out, source=root, shards="0-1").shards_reused == 2
