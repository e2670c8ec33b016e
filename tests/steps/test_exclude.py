"""`exclude` with lists. Excluded builds are in tests/token_builds/test_training_sets.py."""

import gzip
import json
import os
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.corpus.shard import Shard
from tests.support import builds, corpora, plain
from tests.support.running import export_rows, rp2

AN_ID = f"{corpora.PLAIN}.json.gz/3"
A_URL = f"https://site4.example/{corpora.PLAIN}/4"
ENTRIES = ["site1.example", A_URL, AN_ID, "nowhere.example", "https://site2.example/"]


def entries_for(row, rows):
    """The plain oracle: the entries that name this row's site, or its text."""
    copies = [one for one in rows if one["raw_content"] == row["raw_content"]]
    keys = [key for one in copies for key in (one["meta"]["url"], one["doc_id"])]
    return {row["meta"]["source_domain"], *keys}.intersection(ENTRIES)


def hits_in(rows):
    return Counter(entry for row in rows for entry in entries_for(row, rows))


def left_of(rows):
    return [row for row in rows if not entries_for(row, rows)]


@pytest.fixture
def legal(tmp_path):
    (path := tmp_path / "legal.txt").write_text("\n".join(ENTRIES))
    return path


def test_a_list_is_removed_from_an_export_with_the_hits_of_each_entry(corpus, legal, tmp_path):
    pool, clean, rows = tmp_path / "pool", tmp_path / "clean", plain.rows(corpus)
    rp2_utils.export(pool, source=corpus)
    done = rp2("export", clean, "--exclude", legal, "--source", pool)
    assert "Entries with no hit in these 10 shards: 2" in done.stdout
    assert f"site1.example {hits_in(rows)['site1.example']}" in done.stdout
    assert plain.exported(clean) == left_of(rows)
    again = rp2_utils.export(clean, source=pool, exclude=legal)
    assert (again.shards_reused, again.excluded) == (again.shards, hits_in(rows))
    named = [r for r in rows if {r["doc_id"], *map(str, r["meta"].values())} & set(ENTRIES)]
    copies = len(rows) - len(left_of(rows)) - len(named)
    assert again.dropped == {"excluded": len(named), "excluded_copy": copies}
    published = (clean / "manifest.json").read_text() + (clean / "README.md").read_text()
    assert not [word for word in (*ENTRIES, str(legal)) if word in published]
    assert builds.manifest(clean)["entries_with_hits"] == 3
    legal.write_text("site1.example")
    with pytest.raises(UsageError, match="differs in exclude"):
        rp2_utils.export(clean, source=pool, exclude=legal)


def test_every_job_leaves_out_the_same_rows(corpus, legal, tmp_path):
    options = {"source": corpus, "snapshots": 2023, "partition": "head_middle", "exclude": legal}
    rows = [row for row in plain.rows_of(corpus, "2023") if "tail" not in row["doc_id"]]
    loaded = rp2_utils.load_dataset(split="train", cache_dir=str(tmp_path / "cache"), **options)
    rp2_utils.export(tmp_path / "pool", source=corpus, snapshots=2023, partition="head_middle")
    stream = rp2_utils.TrainingStream(**options | {"source": tmp_path / "pool"})
    built = rp2_utils.build(tmp_path / "built", workers=2, **options)
    for found in (loaded, stream, builds.rows(tmp_path / "built")):
        assert sorted(plain.ids(found)) == sorted(plain.ids(left_of(rows)))
    again = rp2_utils.build(tmp_path / "built", **options)
    for report in (rp2_utils.report_of(loaded), built, again, rp2_utils.stats(**options)):
        assert (report.excluded, report.entries_without_hits) == (hits_in(rows), 2)
    assert "site1" not in (tmp_path / "built/manifest.json").read_text()


@pytest.mark.parametrize(
    ("job", "options"), [("export", {"dedupe": "selection"}), ("near_dedupe", {})]
)
def test_leaving_a_document_out_does_not_bring_in_its_copy(corpus, tmp_path, job, options):
    run = getattr(rp2_utils, job)
    run(tmp_path / "all", source=corpus, **options)
    survivors = plain.exported(tmp_path / "all")
    newest = [row["meta"]["url"] for row in survivors if row["doc_id"].startswith("2023-14")]
    (tmp_path / "list").write_text("\n".join(newest))
    options |= {"source": corpus, "columns": "doc_id", "exclude": tmp_path / "list"}
    report = run(tmp_path / "out", **options)
    left = [row["doc_id"] for row in survivors if row["meta"]["url"] not in newest]
    assert plain.ids(plain.exported(tmp_path / "out")) == left
    assert (report.dropped["excluded"], report.rows_written) == (len(newest), len(left))


def test_a_list_as_people_save_it_is_the_same_list(corpus, legal, tmp_path, out):
    report = rp2_utils.export(out, source=corpus, exclude=legal)
    lines = ["# takedowns", "", " SITE1.Example ", *reversed(ENTRIES), f"{A_URL}\t# twice"]
    saved = tmp_path / "saved.txt.gz"
    saved.write_bytes(gzip.compress("\r\n".join(lines).encode("utf-8-sig")))
    again = rp2_utils.export(out, source=corpus, exclude=[saved, legal])
    assert (again.shards_reused, again.excluded) == (report.shards, report.excluded)


def test_entries_that_name_one_document_each_get_the_hit(corpus, tmp_path, out):
    (tmp_path / "a").write_text(f"site4.example\n{A_URL}")
    (tmp_path / "b").write_text(f"{A_URL}\n{corpora.PLAIN}.json.gz/4")
    done = rp2(
        "export", out, "--source", corpus, *(f"--exclude={tmp_path}/{n}" for n in "ab"), "--json"
    )
    report = json.loads(done.stdout)
    assert (report["excluded"][A_URL], len(report["excluded"])) == (2, 3)
    assert report["dropped"]["excluded"] == report["excluded"]["site4.example"]


def test_a_kind_of_entry_that_the_source_cannot_match_is_refused(corpus, tmp_path, out):
    pool, path = tmp_path / "pool", tmp_path / "list"
    rp2_utils.export(pool, source=corpus, layout="typed", columns="raw_content,source_domain")
    for entry, kind in ((A_URL, "URL"), (AN_ID, "id")):
        path.write_text(f"site1.example\n{entry}")
        with pytest.raises(UsageError, match=f"names documents by {kind}"):
            rp2_utils.export(out, source=pool, exclude=path)
    path.write_text("site1.example")
    found = {row["source_domain"] for row in export_rows(out, source=pool, exclude=path)}
    assert found == {f"site{n}.example" for n in (0, 2, 3, 4)}


def test_a_build_that_failed_before_its_first_row_gets_a_cure_that_works(tmp_path):
    first, options = tmp_path / "first", {"source": "demo", "languages": "it"}
    with pytest.raises(UsageError, match="cannot supply"):
        rp2_utils.build(first, rows=1000, **options)
    for _ in ("with its manifest", "as if it were killed before that"):
        with pytest.raises(UsageError, match=r"row\. Leave it out, or .* other options"):
            rp2_utils.export(tmp_path / "out", exclude=first, **options)
        (first / "manifest.json").unlink(missing_ok=True)
    rp2_utils.build(first, rows=2, **options)
    assert rp2_utils.export(tmp_path / "out", exclude=first, **options).dropped == {"excluded": 2}


def a_copy_and_its_original(corpus):
    """A row that every dedupe drops, and the one with its text that stays."""
    rows = plain.rows(corpus)
    copy = next(row for row in rows if row["quality_signals"]["is_duplicate"])
    texts = [row for row in plain.best_first(rows) if row["raw_content"] == copy["raw_content"]]
    return copy, texts[0]


def listed(folder, *entries):
    (path := folder / "entries.txt").write_text("\n".join(entries))
    return path


def test_a_job_that_reads_part_of_the_host_refuses_urls_and_takes_what_find_gives(
    corpus, host, listing, tmp_path, out
):
    copy, original = a_copy_and_its_original(corpus)
    options = {"source": host.url, "listing": listing, "dedupe": True}
    urls = {"exclude": listed(tmp_path, copy["meta"]["url"])}
    for job in (
        lambda: rp2_utils.TrainingStream(**options, **urls),
        lambda: rp2_utils.load_dataset(streaming=True, **options, **urls),
        lambda: rp2_utils.build(out, rows=5, **options, **urls),
        lambda: rp2_utils.export(out, rank=0, world_size=2, **options, **urls),
    ):
        with pytest.raises(UsageError, match=r"rp2 find.*block_file"):
            job()
    assert not host.log and not out.exists()

    done = rp2("find", urls["exclude"], "--source", corpus)
    assert f"{copy['meta']['digest']} # {copy['doc_id']} {copy['meta']['url']}\n" in done.stdout
    assert f"{original['doc_id']} {original['meta']['url']} (a copy)\n" in done.stdout
    (tmp_path / "digests").write_text(done.stdout)
    rows = rp2_utils.load_dataset(
        streaming=True, split="train", exclude=tmp_path / "digests", **options
    )
    assert not host.log
    assert set(plain.ids(plain.rows(corpus, True))) - set(plain.ids(rows)) == {original["doc_id"]}


def test_the_look_says_what_it_reads_and_is_done_again_only_if_its_result_is_damaged(
    corpus, host, listing, tmp_path, caplog
):
    copy, _ = a_copy_and_its_original(corpus)
    options = {"source": host.url, "listing": listing, "partition": "head_middle"}
    options["exclude"] = listed(tmp_path, copy["meta"]["url"])

    def fetches_of_one_shard():
        host.reset()
        report = rp2_utils.stats(**options)
        assert report.dropped["excluded_copy"]
        return sum(one.path.endswith(f"documents/{corpora.PLAIN}.json.gz") for one in host.log)

    assert fetches_of_one_shard() == 2
    assert re.search(r"the documents of \d+ shard.s. are read first: about [\d.]+ GB", caplog.text)
    assert fetches_of_one_shard() == 1
    kept = list(Path(os.environ["RP2_CACHE"]).glob("looked-2/**/*.json"))
    for damage in (lambda text: re.sub(r'"hits":\[', '"hits":[[1, 2], ', text), lambda _: "{"):
        for path in kept:
            assert copy["meta"]["url"] not in path.read_text()
            path.write_text(damage(path.read_text()).replace(", ]", "]"))
        assert fetches_of_one_shard() == 2


def test_an_id_is_looked_up_in_its_own_shard_alone_and_is_unknown_if_that_is_absent(
    corpus, host, tmp_path, out
):
    copy, original = a_copy_and_its_original(corpus)
    shard, own = (Shard.named(row["doc_id"].rpartition("/")[0]) for row in (original, copy))
    (tmp_path / "tags").write_text(shard.tag)
    entries = listed(tmp_path, copy["doc_id"], "2020-05/0007/fr_head.json.gz/1", AN_ID + "000")
    report = rp2_utils.export(out, source=host.url, listing=tmp_path / "tags", exclude=entries)
    assert report.dropped == {"excluded_copy": 1}
    assert (report.entries_without_hits, report.entries_unknown) == (1, 1)
    assert builds.manifest(out)["entries_unknown"] == 1
    fetched = {Shard.named(one.path).tag for one in host.log}
    assert fetched == {shard.tag, own.tag, corpora.PLAIN, "2020-05/0007/fr_head"}


def test_an_export_that_grows_drops_the_copies_of_what_it_then_finds(corpus, tmp_path, out):
    copy, original = a_copy_and_its_original(corpus)
    options = {"source": corpus, "exclude": listed(tmp_path, copy["meta"]["url"])}
    assert original["doc_id"] in plain.ids(export_rows(out, snapshots="2023-14", **options))
    assert original["doc_id"] not in plain.ids(export_rows(out, **options))


def test_a_pool_that_has_lost_what_it_remembers_says_so(corpus, tmp_path):
    copy, original = a_copy_and_its_original(corpus)
    pool, entries = tmp_path / "pool", listed(tmp_path, copy["meta"]["url"], "nowhere.example")
    rp2_utils.export(pool, source=corpus, dedupe=True)
    assert not [path for path in plain.files(pool) if "remembered" in path]
    remembered = pool / f".rp2/remembered/{copy['doc_id'].partition('.json')[0]}.rows"
    for path in (remembered, pool / ".rp2/remembered.json"):
        path.write_bytes(path.read_bytes().replace(b"1", b"2", 1).replace(b": 2", b": 1"))
        with pytest.raises(rp2_utils.Rp2Error, match=rf"{path.name} .* damaged\. Delete it"):
            rp2_utils.find(entries, source=pool)
        rp2_utils.export(pool, source=corpus, dedupe=True)
        found = rp2_utils.find(entries, source=pool)
        assert original["doc_id"] in [one.doc_id for one in found.documents]
    shutil.rmtree(pool / ".rp2")
    rp2_utils.export(tmp_path / "child", source=pool)
    for source in (pool, tmp_path / "child"):
        report = rp2_utils.build(tmp_path / f"of-{source.name}", source=source, exclude=entries)
        assert (report.excluded, report.entries_without_hits, report.entries_unknown) == ({}, 1, 1)


def test_find_in_a_build_gives_what_it_holds_and_does_not_vouch_for_a_url(corpus, tmp_path, out):
    copy, original = a_copy_and_its_original(corpus)
    rp2_utils.build(out, source=corpus, dedupe=True, tokenizer="bytes")
    report = rp2_utils.find(listed(tmp_path, copy["meta"]["url"]), source=out)
    assert (report.documents, report.entries_without_hits, report.entries_unknown) == ([], 0, 1)
    entries = listed(tmp_path, copy["meta"]["digest"])
    [found] = rp2_utils.find(entries, source=out).documents
    assert (found.doc_id, found.url) == (original["doc_id"], original["meta"]["url"])
    report = rp2_utils.find(entries, source=out, snapshots="2023-06")
    assert (report.documents, report.entries_without_hits, report.entries_unknown) == ([], 1, 0)


def test_digests_are_refused_in_a_pool_that_never_knew_them(corpus, tmp_path, out):
    pool, child, entries = (
        tmp_path / "pool",
        tmp_path / "child",
        listed(tmp_path, "sha1:" + "A" * 32),
    )
    rp2_utils.export(pool, source=corpus, languages="de", columns="doc_id,raw_content")
    assert rp2_utils.find(entries, source=pool).entries_without_hits == 1
    shutil.rmtree(pool / ".rp2")
    rp2_utils.export(child, source=pool)
    for source in (pool, child):
        with pytest.raises(UsageError, match="neither holds nor remembers digests"):
            rp2_utils.find(entries, source=source)
