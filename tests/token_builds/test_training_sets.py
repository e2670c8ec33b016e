"""Builds that belong together: an ablation's arms, and sets that exclude each other."""

import json
import os
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.cache_folder import cache_folder
from rp2_utils.steps.key_sets import KeySet
from tests.support import builds, corpora, plain
from tests.support.isolation import ROOT
from tests.support.running import export_rows
from tests.support.server import Server
from tests.support.stored import as_manifest_version_1
from tools import made_up
from tools.fetch_models import GPT2, folder_of

GRID = {"snapshots": "2023-06", "languages": "en,it", "partition": "head", "shards": range(8)}
TOKENS = {"tokenizer": "bytes", "validation": "10%"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """16 shards of 30 rows. Each shard's first five are in every other shard too."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("pool")
    shared = [corpora.text(rng, 12) for _ in range(5)]
    tags = [f"2023-06/000{n}/{language}_head" for n in range(8) for language in ("en", "it")]
    texts = {
        tag: shared + [corpora.text(rng, rng.randint(5, 40)) for _ in range(25)] for tag in tags
    }
    made_up.write_corpus(folder, texts)
    return folder


@pytest.fixture
def server(root):
    with Server(root) as found:
        yield found


def all_ids(*dests):
    return [
        one
        for dest in dests
        for split in ("train", "validation")
        for one in builds.ids(dest, split)
    ]


def left_by(dest, rows):
    """The ids of the rows that are neither in the build, nor copies of one that is."""
    held = set(all_ids(dest))
    texts = {row["raw_content"] for row in rows if row["doc_id"] in held}
    return {row["doc_id"] for row in rows if row["raw_content"] not in texts}


def fetched(server):
    tags = {corpora.Shard.named(one.path).tag for one in server.log}
    server.reset()
    return tags


def test_three_arms_at_one_budget_never_train_on_their_one_validation_set(root, tmp_path):
    seen = []
    count = rp2_utils.Annotate(lambda row: seen.append(row["doc_id"]) or 0, name="n", type="int64")
    options = {"source": root, "split": "validation", "steps": count, **TOKENS}
    report = rp2_utils.build(tmp_path / "val", tokens=2000, mix="en=3,it=1", **options)
    held_out = builds.rows(tmp_path / "val", "validation")
    assert not (tmp_path / "val/train").exists() and list(report.tokens) == ["validation"]
    assert 1500 <= report.tokens["validation"]["en"] < 1800
    assert sum(len(row["input_ids"]) for row in held_out) == sum(
        report.tokens["validation"].values()
    )
    assert len(seen) == report.rows_read - report.dropped["not_held_out"] < report.rows_read / 4
    texts = {bytes(row["input_ids"][:-1]) for row in held_out}
    for arm, own in enumerate([{}, {"dedupe": True}, {"doc_tokens": "100:"}]):
        rp2_utils.build(tmp_path / str(arm), source=root, tokens="30k", **TOKENS, **own)
        train = [row["input_ids"] for row in builds.rows(tmp_path / str(arm))]
        assert 30_000 <= sum(map(len, train)) < 30_300
        assert not texts & {bytes(ids[:-1]) for ids in train}
        blend = {tmp_path / str(arm): 1, tmp_path / "val": None}
        items = rp2_utils.TokenDataset(blend, 1, "validation")
        assert [one["input_ids"][0] for one in items] == [
            t for r in held_out for t in r["input_ids"]
        ]


@pytest.mark.parametrize("mix", [None, "en=1,it=1"])
def test_a_main_set_an_annealing_set_and_more_are_disjoint(server, tmp_path, mix):
    main, anneal, more = (tmp_path / name for name in ("main", "anneal", "more"))
    options = {"source": server.url, **GRID, **TOKENS, "mix": mix, "dedupe": True}
    first = rp2_utils.build(main, tokens="20k", **options)
    used = builds.manifest(main)["used_shards"]
    cut = set({tag[-7:] if mix else "": tag for tag in used}.values())
    server.reset()
    rp2_utils.build(anneal, tokens="2k", doc_tokens="150:", exclude=main, **options)
    assert fetched(server) >= set(used)  # it has other row settings
    report = rp2_utils.build(more, tokens="6k", exclude=[main, anneal], **options)
    assert fetched(server) & set(used) == cut
    assert report.shards_used_up == len(used) - len(cut) > 0
    assert len(set(all_ids(main, anneal, more))) == len(all_ids(main, anneal, more))
    before = plain.files(more)
    (more / "train/00000.bin").unlink()
    assert rp2_utils.build(more, tokens="6k", exclude=[anneal, main], **options) == report
    assert plain.files(more) == before

    rp2_utils.build(tmp_path / "next", tokens="6k", exclude=main, **options)
    sizes = {name: n + 3000 for name, n in first.tokens["train"].items()}
    whole = {"tokens": sum(first.tokens["train"].values()) + 6000, "mix": mix and sizes}
    rp2_utils.build(tmp_path / "whole", **options | whole)
    assert sorted(all_ids(main, tmp_path / "next")) == sorted(all_ids(tmp_path / "whole"))


def test_a_shard_is_fetched_unless_that_is_sure_to_change_nothing(root, tmp_path):
    source, main = shutil.copytree(root, tmp_path / "in"), tmp_path / "main"
    (tmp_path / "list").write_text("site1.example")
    options = {"source": source, "languages": "en"}
    rp2_utils.build(main, rows=100, exclude=tmp_path / "list", **options)
    grown = builds.manifest(main)["used_shards"][0]
    made_up.write_corpus(source, {grown: [f"new {n}" for n in range(40)]})
    everything = [row for row in plain.rows(source) if "/en_" in row["doc_id"]]
    held = {row["raw_content"] for row in builds.rows(main)}
    left = {row["doc_id"] for row in everything if row["raw_content"] not in held}
    listed = {row["doc_id"] for row in everything if "site1" in row["meta"]["url"]}
    report = rp2_utils.build(tmp_path / "a", exclude=main, **options)
    assert (set(builds.ids(tmp_path / "a")), report.shards_used_up) == (left, 0)
    report = rp2_utils.build(tmp_path / "b", exclude=[main, tmp_path / "list"], **options)
    assert (set(builds.ids(tmp_path / "b")), report.shards_used_up) == (left - listed, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["nanotron", "parquet", "jsonl"])
def test_a_build_of_any_format_is_excluded_from_a_bucket(root, s3, tmp_path, kind):
    options = {"source": root, "rows": 70, "format": kind, "file_size": "9kB", **TOKENS}
    for dest in (f"s3://corpus/excluded-{kind}", tmp_path / "copy"):
        rp2_utils.build(dest, **options)
    rows = export_rows(tmp_path / "out", source=root, exclude=f"s3://corpus/excluded-{kind}")
    assert set(plain.ids(rows)) == left_by(tmp_path / "copy", plain.rows(root))
    assert len(rows) + len(all_ids(tmp_path / "copy")) < len(plain.rows(root))


def test_a_build_of_format_version_1_is_excluded_and_a_cut_index_is_made_again(tmp_path):
    stored = ROOT / "tests/formats/build_v1/megatron"
    everything = plain.ids(export_rows(tmp_path / "all", source="demo"))
    for dest in ("a", "b"):
        left = plain.ids(export_rows(tmp_path / dest, source="demo", exclude=stored))
        assert sorted(left + builds.ids(stored)) == sorted(everything)
        [index] = cache_folder().glob("excluded-2/*.keys")
        os.truncate(index, index.stat().st_size - 1)


def test_what_cannot_be_excluded_is_refused_before_any_transfer(root, server, tmp_path, out):
    rp2_utils.build(tmp_path / "no-ids", source=root, rows=5, columns="raw_content")
    rp2_utils.build(tmp_path / "held", source=root, rows=5, validation="20%")
    rp2_utils.export(tmp_path / "export", source="demo")
    with pytest.raises(UsageError, match="too few"):
        rp2_utils.build(tmp_path / "unfinished", source="demo", rows=999)
    rp2_utils.build(tmp_path / "damaged", source=root, rows=6, tokenizer="bytes")
    os.truncate(tmp_path / "damaged/ids/train/00000.parquet", 99)
    for name, message in [
        ("no-ids", "no doc_id column"),
        ("held", r"train on copies.*--validation 20%"),
        ("export", "neither a build"),
        ("unfinished", "not finished"),
        ("damaged", r"00000\.parquet: its SHA-256"),
    ]:
        options = {"source": server.url, "exclude": tmp_path / name, "on_error": "skip"}
        with pytest.raises(rp2_utils.Rp2Error, match=message):
            rp2_utils.build(out, **options, **GRID, **TOKENS)
    assert not server.log and not out.exists()


def test_doc_tokens_bounds_both_splits_inclusively(root, out):
    lengths = {row["doc_id"]: len(row["raw_content"]) + 2 for row in plain.rows(root)}
    low, high = sorted(lengths.values())[100], sorted(lengths.values())[300]
    options = {"source": root, "bos_token": "<|end|>", **TOKENS}
    report = rp2_utils.build(out, doc_tokens=f"{low}:{high}", **options)
    assert set(all_ids(out)) == {key for key, n in lengths.items() if low <= n <= high}
    assert report.dropped == {
        "too_few_tokens": sum(n < low for n in lengths.values()),
        "too_many_tokens": sum(n > high for n in lengths.values()),
    }
    assert rp2_utils.build(out, doc_tokens=(low, high), **options) == report
    for wrong, message in ((":99", "differs in doc_tokens"), ("9:1", "lower bound"), (5, "range")):
        with pytest.raises(UsageError, match=message):
            rp2_utils.build(out, doc_tokens=wrong, **options)


def test_ids_have_urls_that_move_no_cut_and_are_null_without_a_source(root, tmp_path):
    rp2_utils.export(tmp_path / "bare", source=root, columns="doc_id,raw_content")
    for name, source in (("with", root), ("without", tmp_path / "bare")):
        rp2_utils.build(tmp_path / name, source=source, tokenizer="bytes", file_size="20kB")
    urls = {row["doc_id"]: row["meta"]["url"] for row in plain.rows(root)}
    assert {row["doc_id"]: row["url"] for row in builds.rows(tmp_path / "with")} == urls
    assert {row["url"] for row in builds.rows(tmp_path / "without")} == {None}
    assert plain.files(tmp_path / "with", "train") == plain.files(tmp_path / "without", "train")


def test_a_build_keeps_its_tokenizer_and_restores_it_with_no_source(server, tmp_path, out):
    options = {"source": server.url, **GRID, "tokenizer": folder_of(GPT2), "rows": 5}
    rp2_utils.build(out, **options)
    kept = plain.files(out / "tokenizer")
    assert kept == plain.files(folder_of(GPT2))
    (out / "tokenizer/config.json").unlink()
    assert rp2_utils.verify(out, workers=1).absent == ["tokenizer/config.json"]
    server.reset()
    rp2_utils.build(out, **options)
    assert (plain.files(out / "tokenizer"), server.log) == (kept, [])
    # A tokenizer that the user keeps at that place stays the user's.
    own = shutil.copytree(folder_of(GPT2), tmp_path / "other/tokenizer")
    (own / "config.json").write_text(json.dumps({"eos_token_id": 50256}))
    before = plain.files(own)
    assert rp2_utils.build(own.parent, **options | {"tokenizer": own}).files == 3
    assert plain.files(own) == before


def test_a_finished_build_does_not_read_the_ids_that_it_excluded(root, tmp_path, out):
    rp2_utils.build(tmp_path / "main", source=root, rows=40, tokenizer="bytes")
    report = rp2_utils.build(out, source=root, rows=9, exclude=tmp_path / "main")
    shutil.rmtree(tmp_path / "main/ids"), shutil.rmtree(os.environ["RP2_CACHE"])
    assert rp2_utils.build(out, source=root, rows=9, exclude=tmp_path / "main") == report


def test_a_shortfall_says_what_was_left_out(root, tmp_path, out):
    options = {"source": root, "languages": "it", "tokenizer": "bytes"}
    rp2_utils.build(tmp_path / "main", rows=220, **options)
    with pytest.raises(
        UsageError, match=r"Dropped: excluded 10, excluded_copy 2\. .* used up 7 shard"
    ):
        rp2_utils.build(out, rows=50, exclude=tmp_path / "main", **options)
    with pytest.raises(UsageError, match=r"no row is left.* Dropped: too_few_tokens 240\."):
        rp2_utils.build(out, doc_tokens="1M:", **options)


@pytest.mark.parametrize("columns", [None, "doc_id,raw_content"])
def test_a_second_build_has_no_text_of_the_first(root, tmp_path, out, columns):
    rp2_utils.export(pool := tmp_path / "pool", source=root, columns=columns)
    rp2_utils.build(tmp_path / "main", source=pool, rows=40, tokenizer="bytes")
    report = rp2_utils.build(out, source=pool, exclude=tmp_path / "main")
    assert set(builds.ids(out)) == left_by(tmp_path / "main", plain.rows(root))
    assert (report.dropped["excluded"], report.shards_used_up) == (10, 1)
    assert report.dropped["excluded_copy"] >= 5 * 14


def test_an_index_with_changed_bits_is_made_again(root, tmp_path):
    rp2_utils.build(tmp_path / "main", source=root, rows=200, tokenizer="bytes")
    options = {"source": root, "exclude": tmp_path / "main", "columns": "doc_id"}
    expected = export_rows(tmp_path / "first", **options)
    [index] = Path(os.environ["RP2_CACHE"]).glob("excluded-2/*.keys")
    sound = index.read_bytes()
    flipped = sound[:-2000] + bytes([sound[-2000] ^ 1]) + sound[-1999:]
    for number, damaged in enumerate([bytes(len(sound)), flipped, sound[:-2048], sound[::-1]]):
        index.write_bytes(damaged)
        assert export_rows(tmp_path / str(number), **options) == expected
        assert index.read_bytes() == sound


def test_builds_that_differ_only_in_their_used_shards_do_not_mislead_each_other(root, tmp_path):
    rp2_utils.build(tmp_path / "a", source=root, rows=70, tokenizer="bytes")
    as_manifest_version_1(shutil.copytree(tmp_path / "a", tmp_path / "b"))  # it has no checksum
    manifest = builds.manifest(tmp_path / "b")
    manifest["used_shards"].insert(0, "2022-05/0000/en_head")
    (tmp_path / "b/manifest.json").write_text(json.dumps(manifest))
    for name in "ab":
        rows = export_rows(tmp_path / f"without-{name}", source=root, exclude=tmp_path / name)
        assert set(plain.ids(rows)) == left_by(tmp_path / name, plain.rows(root))


def test_an_index_that_is_made_in_parts_holds_its_keys_and_no_others():
    keys = pa.array([f"key {n}" for n in range(400_000)])
    index = KeySet("parts", lambda: [keys[:200_000], keys[:9].take([3] * 1000)], "some keys")
    assert index.holds(keys[::20]).tolist() == [True] * 10_000 + [False] * 10_000
