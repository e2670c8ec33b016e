"""`exclude` with lists. Excluded builds are in tests/token_builds/test_training_sets.py."""

import gzip
import json
from collections import Counter

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import builds, corpora, plain
from tests.support.running import export_rows, rp2

AN_ID = f"{corpora.PLAIN}.json.gz/3"
A_URL = f"https://site4.example/{corpora.PLAIN}/4"
ENTRIES = ["site1.example", A_URL, AN_ID, "nowhere.example", "https://site2.example/"]


def hits_in(rows):
    """The plain oracle for ENTRIES."""
    return Counter(
        entry
        for row in rows
        for entry in (row["meta"]["source_domain"], row["meta"]["url"], row["doc_id"])
        if entry in ENTRIES
    )


def left_of(rows):
    return [row for row in rows if not hits_in([row])]


@pytest.fixture
def legal(tmp_path):
    (path := tmp_path / "legal.txt").write_text("\n".join(ENTRIES))
    return path


def test_a_list_is_removed_from_an_export_with_the_hits_of_each_entry(corpus, legal, tmp_path):
    pool, clean, rows = tmp_path / "pool", tmp_path / "clean", plain.rows(corpus)
    rp2_utils.export(pool, source=corpus)
    done = rp2("export", "--exclude", legal, clean, "--source", pool)
    assert "Entries with no hit in these 10 shards: 2" in done.stdout
    assert f"site1.example {hits_in(rows)['site1.example']}" in done.stdout
    assert plain.exported(clean) == left_of(rows)
    again = rp2_utils.export(clean, source=pool, exclude=legal)
    assert (again.shards_reused, again.excluded) == (again.shards, hits_in(rows))
    assert again.dropped == {"excluded": len(rows) - len(left_of(rows))}
    published = (clean / "manifest.json").read_text() + (clean / "README.md").read_text()
    assert not [word for word in (*ENTRIES, "legal.txt") if word in published]
    assert builds.manifest(clean)["entries_with_hits"] == 3
    legal.write_text("site1.example")
    with pytest.raises(UsageError, match="differs in exclude"):
        rp2_utils.export(clean, source=pool, exclude=legal)


def test_every_job_leaves_out_the_same_rows(corpus, legal, tmp_path):
    options = {"source": corpus, "snapshots": 2023, "partition": "head_middle", "exclude": legal}
    rows = [row for row in plain.rows_of(corpus, "2023") if "tail" not in row["doc_id"]]
    loaded = rp2_utils.load_dataset(split="train", cache_dir=str(tmp_path / "cache"), **options)
    stream = rp2_utils.TrainingStream(**options)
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
    assert (report["excluded"][A_URL], len(report["excluded"])) == (1, 3)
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
