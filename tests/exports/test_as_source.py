import json
import os
import shutil
from functools import partial

import pytest

import rp2_utils
from rp2_utils import CorruptFileError, UsageError
from tests.support import builds, corpora, plain
from tests.support.corpora import PLAIN
from tests.support.running import export_rows
from tests.support.stored import as_manifest_version_1

TYPED = {"layout": "typed", "columns": "default,lines"}
NO_TAIL = {"partition": "head_middle"}
SIGNALS = "doc_id,url,digest,word_count,ut1_blacklist,num_words,is_duplicate,language,meta"


@pytest.fixture
def pool(tmp_path):
    return tmp_path / "pool"


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
@pytest.mark.parametrize("layout", [{}, TYPED], ids=["upstream", "typed"])
def test_an_export_gives_what_its_mirror_gives(corpus, pool, tmp_path, kind, layout):
    rows = export_rows(pool, source=corpus, format=kind, **layout)
    assert export_rows(tmp_path / "copy", source=pool) == rows
    for number, options in enumerate(
        [
            {"layout": "typed", "columns": SIGNALS},
            {"filter": "lucie", "dedupe": True, "languages": "en,es", "columns": "doc_id"}
            | NO_TAIL,
            {"filter": "c4-lines", "columns": "raw_content"} | NO_TAIL,
            {"dedupe": "selection", "columns": "doc_id"},
        ]
    ):
        here, there = tmp_path / f"here{number}", tmp_path / f"there{number}"
        found, expected = (
            rp2_utils.export(dest, source=source, **options)
            for dest, source in ((here, pool), (there, corpus))
        )
        assert (plain.exported(here), found.dropped) == (plain.exported(there), expected.dropped)
    assert len(json.loads((here / "manifest.json").read_text())["lineage"]) == 2


def test_a_near_deduplicated_pool_reaches_every_job(corpus, pool, tmp_path):
    rp2_utils.near_dedupe(pool, source=corpus, columns="default,cluster_size")
    rows = plain.exported(pool)
    for how in ({"streaming": True}, {"cache_dir": str(tmp_path / "cache")}):
        assert plain.parsed(rp2_utils.load_dataset(source=pool, split="train", **how)) == rows
    assert plain.parsed(rp2_utils.TrainingStream(source=pool, shuffle=False)) == rows
    rp2_utils.build(tmp_path / "built", source=pool, tokenizer="bytes", validation=0.1)
    found = builds.ids(tmp_path / "built") + builds.ids(tmp_path / "built", "validation")
    assert sorted(found) == sorted(plain.ids(rows))
    assert rp2_utils.stats(source=pool).rows_read == len(rows)


def test_a_build_takes_all_that_an_export_holds(corpus, pool, tmp_path):
    rows = export_rows(pool, source=corpus)
    assert rp2_utils.build(tmp_path / "a", source=pool).rows_read == len(rows)
    assert sorted(builds.ids(tmp_path / "a")) == sorted(plain.ids(rows))
    rp2_utils.build(tmp_path / "b", source=corpus)
    assert sorted(builds.ids(tmp_path / "b")) == sorted(
        one for one in plain.ids(rows) if "tail" not in one
    )


def test_an_export_in_a_bucket_is_a_source(corpus, s3, tmp_path):
    rp2_utils.export("s3://corpus/pool", source=corpus, languages="it")
    expected = export_rows(tmp_path / "direct", source=corpus, languages="it")
    assert export_rows(tmp_path / "out", source="s3://corpus/pool") == expected


@pytest.mark.parametrize(
    ("held", "asked"),
    [
        ("doc_id,raw_content", {"columns": "title"}),
        ("doc_id,raw_content", {"filter": "c4"}),
        ("doc_id,raw_content", {"dedupe": True}),
        ("doc_id,ut1_blacklist", {"filter": "clean.toml"}),  # null may mean no signals
    ],
)
def test_a_column_that_is_not_held_is_named_and_the_cure_works(
    corpus, pool, tmp_path, monkeypatch, held, asked
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.toml").write_text("rules.ut1_blacklist.null = 'require'")
    rp2_utils.export(pool, source=corpus, layout="typed", columns=held, **NO_TAIL)
    with pytest.raises(UsageError, match="does not hold") as raised:
        rp2_utils.export("out", source=pool, **asked)
    columns = str(raised.value).partition("--columns ")[2].split()[0]
    rp2_utils.export("wider", source=corpus, layout="typed", columns=columns, **NO_TAIL)
    expected = rp2_utils.export("direct", source=corpus, **{"layout": "typed"} | NO_TAIL | asked)
    assert rp2_utils.export("out", source="wider", **asked).dropped == expected.dropped


def test_an_unfinished_or_altered_export_is_an_error(corpus, pool, tmp_path):
    rp2_utils.export(pool, source=corpus, rank=0, world_size=2)
    with pytest.raises(UsageError, match="not finished: it lacks 5 of its 10"):
        rp2_utils.TrainingStream(source=pool)
    rp2_utils.export(pool, source=corpus)
    file = pool / f"data/{PLAIN}.parquet"
    file.write_bytes(file.read_bytes().replace(b"parquet-cpp", b"parquet-xpp"))
    with pytest.raises(CorruptFileError, match=f"{PLAIN}.parquet: its SHA-256"):
        list(rp2_utils.TrainingStream(source=pool))
    os.remove(file)
    with pytest.raises(rp2_utils.MissingFileError, match="made the export again"):
        rp2_utils.export(tmp_path / "out", source=pool)


def test_an_export_that_skipped_shards_needs_skip_again(mirror, pool, caplog):
    os.remove(mirror / corpora.SHARD.path("duplicates"))
    written = export_rows(pool, source=mirror, on_error="skip")
    with pytest.raises(UsageError, match='on_error="skip"'):
        rp2_utils.TrainingStream(source=pool)
    assert (
        plain.parsed(rp2_utils.TrainingStream(source=pool, on_error="skip", shuffle=False))
        == written
    )
    assert "skipped 1 shard" in caplog.text


def test_line_rules_are_refused_on_text_that_any_ancestor_edited(corpus, pool, tmp_path):
    rp2_utils.export(pool, source=corpus, filter="c4-lines")
    rp2_utils.export(tmp_path / "child", source=pool)
    with pytest.raises(UsageError, match="line signals no longer fit"):
        rp2_utils.export(tmp_path / "out", source=tmp_path / "child", filter="c4-lines")


@pytest.mark.parametrize("layout", [{}, TYPED], ids=["upstream", "typed"])
def test_no_job_leaves_out_an_exports_tail_unasked(corpus, pool, tmp_path, layout):
    rows = export_rows(pool, source=corpus, **layout)
    (recipe := tmp_path / "r.toml").write_text("domains.block = ['site0.example']")
    kept = [one["doc_id"] for one in plain.records(corpus) if "site0" not in one["url"]]
    assert plain.ids(export_rows(tmp_path / "out", source=pool, filter=recipe)) == kept
    assert rp2_utils.build(tmp_path / "built", source=pool, filter=recipe).rows_kept == len(kept)
    assert sorted(builds.ids(tmp_path / "built")) == sorted(kept)
    total = rp2_utils.stats(source=pool).total
    assert (total.rows, total.characters) == (len(rows), sum(len(r["raw_content"]) for r in rows))
    for job in (
        rp2_utils.stats,
        rp2_utils.TrainingStream,
        partial(rp2_utils.export, tmp_path / "no"),
    ):
        with pytest.raises(UsageError, match=r"holds tail shards.*--compute.*--partition"):
            job(source=pool, filter="c4")
    assert rp2_utils.stats(source=pool, filter="c4", languages="it").rows_read == 47


@pytest.mark.parametrize("job", [rp2_utils.export, rp2_utils.build])
def test_work_that_left_out_an_exports_tail_does_not_change_the_default(
    corpus, pool, tmp_path, job
):
    rp2_utils.export(pool, source=corpus)
    first = job(tmp_path / "out", source=pool, filter="c4", **NO_TAIL)
    with pytest.raises(UsageError, match=r"holds tail shards.*--partition head_middle"):
        job(tmp_path / "out", source=pool, filter="c4")
    assert job(tmp_path / "out", source=pool, filter="c4", **NO_TAIL).rows_read == first.rows_read


def test_a_finished_build_whose_release_left_the_tail_out_is_found_intact(
    corpus, pool, out, caplog
):
    rp2_utils.export(pool, source=corpus)
    first = rp2_utils.build(out, source=pool, filter="c4", **NO_TAIL)
    as_manifest_version_1(out)
    assert rp2_utils.build(out, source=pool, filter="c4") == first
    assert "left out any tail shards" in caplog.text


def test_dedupe_is_refused_on_every_descendant_of_a_mirror_with_no_duplicates(
    mirror, pool, tmp_path
):
    shutil.rmtree(mirror / "duplicates")
    rp2_utils.export(pool, source=mirror, compute="all", **corpora.ONLY_PLAIN)
    rp2_utils.export(tmp_path / "child", source=pool)
    for source in (pool, tmp_path / "child"):
        with pytest.raises(UsageError, match="no duplicates files"):
            rp2_utils.build(tmp_path / "built", source=source, dedupe=True)


def test_near_dedupe_needs_the_ids_of_an_export_that_dropped_rows(corpus, pool, tmp_path):
    options = {"source": corpus, "columns": "raw_content", "languages": "en"}
    rp2_utils.export(pool, filter="c4", **options)
    with pytest.raises(UsageError, match="does not hold doc_id"):
        rp2_utils.near_dedupe(tmp_path / "out", source=pool, compute="all")
    rp2_utils.export(tmp_path / "whole", **options)
    rp2_utils.near_dedupe(tmp_path / "out", source=tmp_path / "whole", compute="all")
    rp2_utils.near_dedupe(tmp_path / "direct", compute="all", partition="all", **options)
    assert plain.files(tmp_path / "out", "clusters") == plain.files(tmp_path / "direct", "clusters")


def test_a_checkpoint_that_left_out_an_exports_tail_is_refused_with_the_partition(
    corpus, pool, tmp_path
):
    rp2_utils.export(pool, source=corpus)
    (recipe := tmp_path / "r.toml").write_text("domains.block = ['site0.example']")
    first = rp2_utils.TrainingStream(source=pool, filter=recipe, **NO_TAIL)
    next(rows := iter(first))
    second = rp2_utils.TrainingStream(source=pool, filter=recipe)
    with pytest.raises(UsageError, match='pass partition="head_middle"'):
        second.load_state_dict(first.state_dict())
    third = rp2_utils.TrainingStream(source=pool, filter=recipe, **NO_TAIL)
    third.load_state_dict(first.state_dict())
    assert list(third) == list(rows)


def test_near_dedupe_needs_no_ids_of_a_chain_of_exports_that_dropped_nothing(pool, tmp_path):
    rp2_utils.export(pool, source="demo", languages="it")
    rp2_utils.export(tmp_path / "child", source=pool, columns="raw_content")
    assert rp2_utils.near_dedupe(tmp_path / "out", source=tmp_path / "child", compute="all").ok
