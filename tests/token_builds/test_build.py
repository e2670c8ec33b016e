import json
import random
import resource
import shutil
import signal
from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import builds, corpora, faults, plain
from tests.support.running import command, rp2, started, wait_until
from tests.support.server import Server
from tools import made_up

SNAPSHOTS = ("2023-06", "2023-14")
GRID = {"snapshots": SNAPSHOTS, "languages": "en,it", "partition": "head", "shards": range(6)}
MIXED = {"tokenizer": "bytes", "tokens": 9000, "mix": "en=70,it=30"}
LLMC = {"tokenizer": "bytes", "format": "llmc"}
LONGEST = 101


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """24 shards of 40 rows. The first row of every shard is the same."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("pool")
    tags = [f"{s}/000{n}/{name}_head" for s in SNAPSHOTS for n in range(6) for name in ("en", "it")]
    texts = {
        tag: ["same", *(f"{tag} {n} ".ljust(rng.randint(30, 100), "x") for n in range(39))]
        for tag in tags
    }
    made_up.write_corpus(folder, texts)
    return folder


@pytest.fixture
def server(root):
    with Server(root) as found:
        yield found


def shards_in(ids):
    return {doc_id.partition(".")[0] for doc_id in ids}


def fetched(server):
    return {corpora.Shard.named(one.path).tag for one in server.log}


def test_each_language_passes_its_share_by_less_than_a_document(server, tmp_path):
    report = rp2_utils.build(tmp_path, source=server.url, **GRID, **MIXED)
    rows = builds.rows(tmp_path)
    for language, share in (("en", 6300), ("it", 2700)):
        tokens = sum(len(row["input_ids"]) for row in rows if f"/{language}_" in row["doc_id"])
        assert share <= tokens == report.tokens["train"][language] < share + LONGEST
    ids = builds.ids(tmp_path)
    assert len(set(ids)) == len(ids) == report.rows_read - report.dropped["over_budget"]
    assert shards_in(ids) <= fetched(server)
    assert len(fetched(server) - shards_in(ids)) <= 1
    assert {tag[:7] for tag in fetched(server)} == {"2023-14"}


def test_a_budget_in_rows_is_exact_and_spread_draws_from_every_snapshot(root, tmp_path):
    report = rp2_utils.build(tmp_path, source=root, rows="500", mix={"en": 7, "it": 3}, spread=True)
    assert (report.rows, report.tokens) == ({"train": {"en": 350, "it": 150}}, {})
    assert {doc_id[:7] for doc_id in builds.ids(tmp_path)} == set(SNAPSHOTS)


@pytest.mark.parametrize("mix", [None, "en=1,it=2"])
def test_a_larger_budget_holds_every_document_of_a_smaller_one(root, tmp_path, mix):
    found = []
    for seed, tokens in ((0, 500), (0, 1000), (0, 12_000), (0, 40_000), (1, 1000)):
        dest = tmp_path / f"{seed}-{tokens}"
        rp2_utils.build(dest, source=root, tokenizer="bytes", tokens=tokens, mix=mix, seed=seed)
        found.append(set(builds.ids(dest)))
    assert found[0] < found[1] < found[2] < found[3]
    assert not found[4] & found[1]


def test_a_shortfall_says_how_much_and_the_corrected_build_fetches_nothing(server, root, tmp_path):
    options = {"source": server.url, **GRID, **MIXED}
    has = sum(len(row["raw_content"]) + 1 for row in plain.rows(root) if "/en_" in row["doc_id"])
    with pytest.raises(UsageError, match=f"en has {has:,} tokens .* so {70_000 - has:,} too few"):
        rp2_utils.build(tmp_path / "out", **options | {"tokens": "100k"})
    assert not rp2_utils.verify(tmp_path / "out", workers=1).ok
    server.reset()
    rp2_utils.build(tmp_path / "out", **options)
    assert not server.log
    rp2_utils.build(tmp_path / "fresh", **options)
    assert plain.files(tmp_path / "out") == plain.files(tmp_path / "fresh")


@pytest.mark.parametrize("is_pool", [False, True])
def test_a_budget_beyond_the_estimate_warns_at_the_start(root, tmp_path, caplog, is_pool):
    """Two real shards would fill this budget, so the estimate must go by the source's own size."""
    source = rp2_utils.export(tmp_path / "pool", source=root).dest if is_pool else root
    with pytest.raises(UsageError, match="too few"):
        rp2_utils.build(tmp_path / "out", source=source, tokenizer="bytes", tokens="50M")
    assert "By the corpus's averages" in caplog.text


@pytest.mark.parametrize("budget", [{"rows": 10}, {"tokens": 10_000, "tokenizer": "bytes"}])
def test_a_budget_that_a_small_source_fills_gets_no_warning(tmp_path, caplog, budget):
    rp2_utils.build(tmp_path, source="demo", **budget)
    assert "averages" not in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("code", [404, 403])
def test_a_shard_beyond_the_budget_adds_no_error(root, tmp_path, code):
    source = shutil.copytree(root, tmp_path / "in")
    rp2_utils.build(tmp_path / "two", source=source, rows=45)
    used = builds.manifest(tmp_path / "two")["used_shards"]
    # After so small a shard, the build expects to need many, and starts on several at once.
    made_up.write_corpus(source, {used[0]: ["one row"]})
    with Server(source) as server:
        options = {"source": server.url, **GRID, "rows": 30, "workers": 2, "connections": 2}
        calm = rp2_utils.build(tmp_path / "calm", **options)
        server.reset()
        server.policy = lambda _, path: (
            None if any(t in path for t in used) else faults.status(code)
        )
        report = rp2_utils.build(tmp_path / "out", **options)
    assert fetched(server) > set(used)
    assert (report.ok, report.rows_read, calm.rows_read) == (True, 41, 41)
    assert plain.files(tmp_path / "out") == plain.files(tmp_path / "calm")


def test_a_skipped_shard_is_replaced_for_good(server, tmp_path):
    options, out = {"source": server.url, **GRID, "rows": 100}, tmp_path / "out"
    rp2_utils.build(tmp_path / "calm", **options)
    first, *others = builds.manifest(tmp_path / "calm")["used_shards"]
    server.inject(f"documents/{first}", faults.status(404), 2)
    with pytest.raises(rp2_utils.MissingFileError, match=first):
        rp2_utils.build(out, **options)
    report = rp2_utils.build(out, on_error="skip", **options)
    assert (report.ok, len(builds.ids(out))) == (False, 100)
    assert builds.manifest(out)["used_shards"][:-1] == others
    assert builds.manifest(out)["skipped"][0]["shard"] == first
    before = plain.files(out)
    (out / "train/00000.parquet").unlink()
    assert (rp2_utils.build(out, on_error="skip", **options), plain.files(out)) == (report, before)


def test_a_mix_stops_as_soon_as_a_shard_that_it_needs_has_failed(server, tmp_path):
    server.policy = lambda _, path: faults.status(404) if "/en_" in path else None
    with pytest.raises(rp2_utils.MissingFileError, match="/en_"):
        rp2_utils.build(tmp_path, source=server.url, **GRID, rows=800, mix="en=1,it=1")
    assert len(server.requests("documents/")) <= 3


def test_a_document_is_held_out_by_its_digest_alone_in_builds_and_streams(root, tmp_path):
    options = {"source": root, "validation": "20%"}
    rp2_utils.build(tmp_path / "all", **options)
    train, held = (builds.rows(tmp_path / "all", split) for split in ("train", "validation"))
    assert len(train) + len(held) == 960
    assert 0.15 < len({row["raw_content"] for row in held}) / 937 < 0.25
    assert not {row["raw_content"] for row in train} & {row["raw_content"] for row in held}
    rp2_utils.build(tmp_path / "part", rows=50, seed=3, languages="it", **options)
    used = builds.manifest(tmp_path / "part")["used_shards"]
    expected = {doc_id for doc_id in plain.ids(held) if shards_in([doc_id]) <= set(used)}
    assert set(builds.ids(tmp_path / "part", "validation")) == expected
    both = rp2_utils.load_dataset(cache_dir=str(tmp_path / "cache"), **options)
    for split, rows in (("train", train), ("validation", held)):
        for found in (
            both[split],
            rp2_utils.load_dataset(split=split, streaming=True, **options),
            rp2_utils.TrainingStream(split=split, **options),
        ):
            assert sorted(plain.ids(found)) == sorted(plain.ids(rows))
    with pytest.raises(UsageError, match="validation="):
        rp2_utils.TrainingStream(source=root, split="validation")


def test_a_documents_place_shows_no_relation_to_its_shard_language_or_row(root, tmp_path):
    rp2_utils.build(tmp_path, source=root, file_size="100kB")
    assert len(list(tmp_path.glob("train/*"))) > 5
    shards = [corpora.Shard.named(one.rpartition("/")[0]) for one in builds.ids(tmp_path)]
    rows = [int(one.rpartition("/")[2]) for one in builds.ids(tmp_path)]
    limit = 4 / len(rows) ** 0.5  # four standard deviations
    for values in ([s.number for s in shards], [s.language == "en" for s in shards], rows):
        assert abs(np.corrcoef(range(len(values)), values)[0, 1]) < limit
        assert abs(np.corrcoef(values[1:], values[:-1])[0, 1]) < limit
    neighbours = Counter(a == b for a, b in pairwise(shards))
    assert 15 < neighbours[True] < 65  # 39 are expected


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["megatron", "llmc", "parquet", "jsonl"])
def test_the_bytes_are_the_same_for_any_workers_or_memory(tmp_path, scheduler, kind):
    rng = random.Random(1)
    for number in range(3):  # 27 MB as tokens: several buckets in the least memory, one by default
        shard = corpora.Shard("en", "2023-06", "head", number)
        texts = (rng.randbytes(15_000).hex() for _ in range(150))
        documents = (made_up.document(shard, *pair) | {"title": ""} for pair in enumerate(texts))
        made_up.write_lines(tmp_path / "in", shard, "documents", documents)
    options = {"source": tmp_path / "in", "format": kind, "validation": 0.1}
    is_text = kind in ("parquet", "jsonl")
    options |= {"columns": "doc_id,raw_content"} if is_text else {"tokenizer": "bytes"}
    found = []
    for how in ({}, {"workers": 2, "memory": "600MB"}, {"scheduler": scheduler}):
        rp2_utils.build(dest := tmp_path / str(len(found)), **options, **how)
        found.append(plain.files(dest))
    assert found[0] == found[1] == found[2]


def test_many_rounds_of_scattering_give_the_order_of_one(root, tmp_path):
    rp2_utils.build(tmp_path / "one", source=root, columns="doc_id")
    rp2_utils.build(tmp_path / "two", source=root, columns="doc_id", file_size=100)
    assert len(list(tmp_path.glob("two/train/*"))) > 128  # the most that one round can fill
    assert builds.ids(tmp_path / "two") == builds.ids(tmp_path / "one")


def test_a_build_that_is_killed_or_finds_the_disk_full_loses_no_work(server, tmp_path):
    words = ["build", "--source", server.url, "--snapshots=2023-14", "--languages=en,it"]
    words += ["--partition=head", "--shards=0-5", "--tokenizer=bytes", "--tokens=25k"]
    assert rp2(*words, tmp_path / "calm").returncode == 0
    used, out = builds.manifest(tmp_path / "calm")["used_shards"], tmp_path / "out"
    server.reset()
    server.inject(used[5], faults.halfway("stall"))
    with started(command(*words, out)) as process:
        wait_until(partial(server.requests, used[5]))
    assert process.returncode == -signal.SIGKILL
    server.reset()
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (30_000, 30_000))
    done = rp2(*words, out, preexec_fn=limit)
    assert (done.returncode, "free space" in done.stderr) == (1, True)
    assert not fetched(server) & set(used[:3])
    server.reset()
    assert "token" in rp2(*words, out).stderr
    assert (plain.files(out), server.log) == (plain.files(tmp_path / "calm"), [])
    assert not list(out.glob(".rp2/work*"))


def test_a_finished_build_is_reused_and_other_options_are_refused(root, tmp_path):
    source, out = shutil.copytree(root, tmp_path / "in"), tmp_path / "out"
    report = rp2_utils.build(out, source=source)
    stamp = (out / "train/00000.parquet").stat().st_mtime_ns
    assert rp2_utils.build(out, source=source) == report
    assert (out / "train/00000.parquet").stat().st_mtime_ns == stamp
    with pytest.raises(UsageError, match="finished build that differs in seed"):
        rp2_utils.build(out, source=source, seed=1)
    with pytest.raises(UsageError, match="but no export"):
        rp2_utils.export(out, source=source)


def test_the_seed_decides_the_order(root, tmp_path):
    for seed in (0, 1):
        rp2_utils.build(tmp_path / str(seed), source=root, columns="doc_id", seed=seed)
    one, other = builds.ids(tmp_path / "0"), builds.ids(tmp_path / "1")
    assert sorted(one) == sorted(other)
    assert sum(a == b for a, b in zip(one, other, strict=True)) < 10  # one is expected


def test_a_build_goes_to_a_bucket(root, s3, tmp_path):
    report = rp2_utils.build("s3://corpus/built", source=root, **MIXED)
    assert rp2_utils.verify("s3://corpus/built", workers=1).files_intact == report.files == 3


def test_the_files_for_a_bucket_need_no_room_in_tmpdir(root, s3, tmp_path):
    dest, work, seen = "s3://corpus/large-files", tmp_path / "work", []

    def look_in_the_work_folder(_):
        seen.extend(path.stat().st_size for path in work.rglob("*.tmp"))

    s3.server.inject("large-files/train/00000.bin", look_in_the_work_folder, method="PUT")
    report = rp2_utils.build(dest, source=root, tokenizer="bytes", work_dir=work)
    size = 2 * sum(report.tokens["train"].values())
    assert size in seen

    for fault in (faults.halfway("reset"), faults.status(503)):
        s3.server.inject("large-files/train/00000.bin", fault)
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (size // 2, size // 2))
    assert "3 files are intact" in rp2("verify", dest, "--workers=1", preexec_fn=limit).stdout
    s3.put("large-files/train/00000.bin", bytes(size))
    assert [one.path for one in rp2_utils.verify(dest, workers=1).damaged] == ["train/00000.bin"]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_plain_datasets_opens_a_text_build_and_its_card_is_ready_for_the_hub(root, tmp_path, kind):
    import datasets
    from huggingface_hub import DatasetCard

    out = tmp_path / "out"
    rp2_utils.build(out, source=root, rows=99, validation=0.1, format=kind, tokenizer="bytes")
    loaded = datasets.load_dataset(str(out), cache_dir=str(tmp_path / "cache"))
    assert {split: list(rows) for split, rows in loaded.items()} == {
        split: builds.rows(out, split) for split in ("train", "validation")
    }
    card = DatasetCard.load(out / "README.md").data
    assert (card.language, card.license) == (list(builds.manifest(out)["rows"]["train"]), "other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokens": "1B"}, "needs a tokenizer"),
        ({"format": "megatron"}, "needs a tokenizer"),
        ({"format": "llmc"}, "format llmc needs a tokenizer"),
        ({**LLMC, "file_size": "4GiB"}, "header .* 4,294,967,294 bytes"),
        ({**LLMC, "eos_token": "a", "bos_token": "b"}, "one token before each document"),
        ({**LLMC, "bos_token": "<s>"}, "bos_token.*not in the vocabulary"),
        ({**LLMC, "file_size": 0}, "file_size is 0"),
        ({"rows": 5, "mix": "en=1,de=1"}, "mix names de"),
        ({"mix": "en=1"}, "Add tokens"),
        ({"rows": 5, "tokens": 5}, "Keep one"),
        ({"rows": "1.5"}, "whole number"),
        ({"rows": 5, "mix": "en=0"}, "above 0"),
        ({"validation": 5}, "0.1%"),
        ({"dedupe": "selection"}, "rp2 export"),
        ({"tokenizer": "bytes", "eos_token": "</s>"}, "not in the vocabulary"),
        ({"tokenizer": "bytes", "columns": "meta"}, "tokens alone"),
    ],
)
def test_what_cannot_work_is_refused_before_any_transfer(server, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        rp2_utils.build(tmp_path, source=server.url, **GRID, **options)
    assert not server.log


def test_a_plan_estimates_the_shards_that_the_build_draws(root, tmp_path):
    done = rp2("plan", "--tokens=100B", "--mix=en=50,it=50", "--dedupe", "--json")
    report = json.loads(done.stdout)
    # The published totals: 20.5 and 1.5 trillion tokens, in 840,000 shards each.
    assert report["shards"] == pytest.approx(50e9 * 840_000 * (1 / 20.5e12 + 1 / 1.5e12), abs=2)
    assert (
        report["estimated_disk_bytes"]
        > report["estimated_build_bytes"]
        == pytest.approx(200e9, 0.01)
    )
    assert rp2_utils.plan(tokens="3T", mix="it=1").estimated_shortfall["it"] > 1e12
    [url] = rp2_utils.plan(source=root, rows=1, seed=4, urls=True).urls
    rp2_utils.build(tmp_path, source=root, rows=1, seed=4)
    assert builds.manifest(tmp_path)["used_shards"] == [corpora.Shard.named(url).tag]
