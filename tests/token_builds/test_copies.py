import math
import random
import shutil
import signal
import tracemalloc
from collections import Counter
from fractions import Fraction
from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import rp2_utils
from rp2_utils import Annotate, Keep, UsageError
from rp2_utils.token_builds.ranking import exact_quantiles
from tests.support import builds, corpora, faults, plain
from tests.support.running import command, rp2, started, wait_until
from tests.support.server import Server
from tools import made_up

GRID = {"snapshots": "2023-14", "languages": "en,it", "partition": "head", "shards": range(4)}
BY_QUALITY, BY_LENGTH = "quality=40%:1,80%:3,95%:7", "length=50:1,70:0,80:4"
LONGEST = 101


def quality(row):
    """Null for some, with ties and negative values, and higher in Italian."""
    rng = random.Random(row["doc_id"])
    value = rng.choice([None, 0.0, -0.0, *(rng.uniform(-1, 1) / 3 for _ in range(12))])
    return value and value + ("/it_" in row["doc_id"])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """8 shards of 50 rows."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("mirror")
    tags = [f"2023-14/000{n}/{name}_head" for n in range(4) for name in ("en", "it")]
    texts = {
        tag: [f"{tag} {n} ".ljust(rng.randint(30, 100), "x") for n in range(50)] for tag in tags
    }
    made_up.write_corpus(folder, texts)
    return folder


@pytest.fixture(scope="module")
def pool(root, tmp_path_factory):
    folder, step = (
        tmp_path_factory.mktemp("pool"),
        Annotate(quality, name="quality", type="float64", version="1"),
    )
    columns = "doc_id,raw_content,url,digest,length,ccnet_length,quality"
    rp2_utils.export(folder, source=root, layout="typed", columns=columns, steps=[step])
    return folder


def language_of(row):
    return row["doc_id"].split("/")[2][:2]


def bound_among(rows, column, start):
    if not start.endswith("%"):
        return float(start)
    values = sorted(row[column] for row in rows if row[column] is not None)
    return values[min(len(values) - 1, int(Fraction(start[:-1]) * len(values) / 100))]


def expected(rows, *rules):
    """Each document's count, before any chance. Those with none are left out."""
    counts = dict.fromkeys(plain.ids(rows), 1)
    for rule in rules:
        column, steps = rule.split("=")
        for language in ("en", "it"):
            ours = [row for row in rows if language_of(row) == language]
            pairs = [step.split(":") for step in steps.split(",")]
            bounds = [(bound_among(ours, column, start), float(count)) for start, count in pairs]
            for row in ours:
                value = -math.inf if row[column] is None else row[column]
                counts[row["doc_id"]] *= [0, *(n for low, n in bounds if value >= low)][-1]
    return {doc_id: count for doc_id, count in counts.items() if count}


def counted(dest, split="train"):
    return dict(Counter(builds.ids(dest, split)))


@pytest.mark.parametrize("form", ["megatron", "nanotron", "parquet", "jsonl"])
def test_each_document_is_there_as_often_as_its_quantile_says(pool, out, form):
    report = rp2_utils.build(
        out, source=pool, tokenizer="bytes", copies=BY_QUALITY, format=form, file_size=20_000
    )
    source, rows = plain.exported(pool), builds.rows(out)
    counts, texts = expected(source, BY_QUALITY), {r["doc_id"]: r["raw_content"] for r in source}
    assert counted(out) == counts
    assert all(row["input_ids"] == [*texts[row["doc_id"]].encode(), 256] for row in rows)
    assert not [name for name in rows[0] if name.startswith("_")]
    assert sum(a == b for a, b in pairwise(plain.ids(rows))) < 10
    assert (report.dropped, report.rows_kept) == ({"no_copies": 400 - len(counts)}, len(counts))
    ours = {doc_id: count for doc_id, count in counts.items() if "/it_" in doc_id}
    assert report.rows["train"]["it"] == sum(ours.values())
    assert report.distinct_rows["train"]["it"] == len(ours)
    assert report.tokens["train"]["it"] == sum((len(texts[i]) + 1) * n for i, n in ours.items())
    assert report.distinct_tokens["train"]["it"] == sum(len(texts[i]) + 1 for i in ours)
    valued = [row for row in source if language_of(row) == "it" and row["quality"] is not None]
    assert [(one.bound, one.row_share) for one in report.copy_bounds[3:]] == [
        (bound_among(valued, "quality", start), [*ours.values()].count(count) / len(valued))
        for start, count in (("40%", 1), ("80%", 3), ("95%", 7))
    ]
    assert rp2_utils.verify(out, workers=1).ok


@pytest.mark.parametrize(
    "rules",
    [
        ["quality=0:2"],
        ["length=0%:1,50%:2,100%:100"],
        ["quality=-5:1,90%:2"],
        [BY_QUALITY, BY_LENGTH, "length=29%:2"],
        ["length=60:2", "length=60:2"],
    ],
)
def test_values_ties_and_several_rules(pool, out, rules):
    rp2_utils.build(out, source=pool, copies=rules)
    assert counted(out) == expected(plain.exported(pool), *rules)


def test_a_mirror_gives_signals_fields_and_the_columns_of_steps(root, out):
    steps = [Annotate(quality, name="quality", type="float64", version="1")]
    rules = ["ccnet_length=60:2", "Word_Count=1:3", BY_LENGTH, "quality=0.1:1"]
    rp2_utils.build(out, source=root, steps=steps, copies=rules)
    rows = [row | {"quality": quality(row)} for row in plain.records(root)]
    assert counted(out) == expected(rows, "length=60:6", BY_LENGTH, "quality=0.1:1")


def test_a_field_that_an_export_holds_only_as_a_signal_serves_too(root, tmp_path, out):
    rp2_utils.export(tmp_path / "pool", source=root)
    rp2_utils.build(out, source=tmp_path / "pool", copies="length=75%:2")
    assert counted(out) == expected([*plain.records(root)], "length=75%:2")


def test_a_signal_that_a_language_lacks_is_warned_of(root, out, caplog):
    rp2_utils.build(out, source=root, copies="ml_palm_score=-1:1")
    assert "rps_doc_ml_palm_score is null in it" in caplog.text


def test_one_copy_of_everything_gives_the_files_of_a_plain_build(pool, tmp_path):
    options = {"source": pool, "tokenizer": "bytes", "tokens": 9000, "file_size": 3000}
    rp2_utils.build(tmp_path / "plain", **options)
    rp2_utils.build(tmp_path / "one", **options, copies="length=0%:1")
    files = partial(plain.files, tmp_path / "one"), partial(plain.files, tmp_path / "plain")
    assert files[0]("train", "ids") == files[1]("train", "ids")
    for path in (tmp_path / "plain").rglob("*.json"):
        assert not [key for key in ("copies", "copy_", "distinct") if f'"{key}' in path.read_text()]


def test_a_fraction_is_a_chance_that_the_seed_alone_decides(pool, tmp_path):
    rules = ["length=0:0.5,65:1.5", "length=0:0.5,65:1.5"]
    build = partial(rp2_utils.build, source=pool, copies=rules)
    with pytest.raises(UsageError, match=r"too few.* beyond what copies asks for"):
        build(tmp_path / "reseeded", rows=5000, seed=1)
    for name, seed in (("first", 0), ("other", 1), ("reseeded", 0)):
        build(tmp_path / name, seed=seed)
    counts, wanted = counted(tmp_path / "first"), expected(plain.exported(pool), *rules)
    assert counted(tmp_path / "reseeded") == counts != counted(tmp_path / "other")
    for product in (0.25, 2.25):
        found = [counts.get(doc_id, 0) for doc_id in wanted if wanted[doc_id] == product]
        assert set(found) == {int(product), int(product) + 1}
        assert abs(np.mean(found) - product) < 0.1


def test_quantiles_follow_the_filter_and_exclusion_and_no_later_drop(pool, tmp_path):
    rows = plain.exported(pool)
    named = plain.ids([row for row in rows if (row["quality"] or 0) > 0.2][::2])
    (tmp_path / "list.txt").write_text("\n".join(named))
    (tmp_path / "long.toml").write_text("[rules.long]\nsignal = 'length'\nmin = 45")
    options = {"filter": tmp_path / "long.toml", "exclude": tmp_path / "list.txt"}
    options |= {"steps": Keep(lambda row: len(row["raw_content"]) % 2, version="1")}
    options |= {"tokenizer": "bytes", "doc_tokens": ":90", "validation": "30%"}
    build = partial(rp2_utils.build, source=pool, copies=BY_QUALITY, **options)
    report = build(tmp_path / "both")
    counts = expected(
        [r for r in rows if r["length"] >= 45 and r["doc_id"] not in named], BY_QUALITY
    )
    left = plain.ids([row for row in rows if row["length"] % 2 and row["length"] < 90])
    held_out = counted(tmp_path / "both", "validation")
    wanted = {doc_id: counts[doc_id] for doc_id in left if doc_id in counts}
    assert held_out == dict.fromkeys(held_out.keys() & wanted, 1)
    assert max(map(wanted.get, held_out)) > 1
    assert counted(tmp_path / "both") == {i: n for i, n in wanted.items() if i not in held_out}
    alone = build(tmp_path / "alone", split="validation")
    assert counted(tmp_path / "alone", "validation") == held_out
    assert alone.copy_bounds == report.copy_bounds


def test_the_budget_and_mix_count_copies_and_no_spare_shard_is_read(root, tmp_path):
    counts, earlier = expected([*plain.records(root)], BY_LENGTH), Counter()
    with Server(root) as server:
        for size in (10, 11, 12, 13, 300):
            server.reset()
            out = tmp_path / str(size)
            options = {"rows": size, "mix": "en=1,it=1", "copies": BY_LENGTH}
            report = rp2_utils.build(out, source=server.url, **GRID, **options)
            found = Counter(builds.ids(out))
            assert found.total() == 2 * math.ceil(size / 2)
            assert earlier <= found <= Counter(counts)
            assert sum(count < counts[doc_id] for doc_id, count in found.items()) <= 2
            assert report.rows_kept == len(found) == sum(report.distinct_rows["train"].values())
            earlier = found
            if size < 100:
                assert len({corpora.Shard.named(one.path).tag for one in server.log}) == 2


@pytest.mark.parametrize("tokens", [1, 4000, 30_000])
def test_a_budget_in_tokens_is_passed_by_less_than_one_copy(pool, out, tokens):
    report = rp2_utils.build(
        out, source=pool, tokenizer="bytes", tokens=tokens, copies="quality=50%:20"
    )
    found = sum(len(row["input_ids"]) for row in builds.rows(out))
    assert tokens <= found == sum(report.tokens["train"].values()) < tokens + LONGEST


def test_long_documents_are_copied_in_pieces(tmp_path, out):
    texts = ["a" * 300_000, "b", "c" * 70_000]
    made_up.write_corpus(tmp_path / "in", {"2023-14/0000/en_tail": texts})
    options = {"partition": "tail", "columns": "raw_content", "copies": "length=0:50"}
    rp2_utils.build(out, source=tmp_path / "in", **options)
    found = [row["raw_content"][0] for row in builds.rows(out)]
    assert Counter(found) == dict.fromkeys("abc", 50)
    assert sum(a != b for a, b in pairwise(found)) > 80


def test_a_finished_build_needs_no_source_and_restores_from_its_own_shards(pool, tmp_path, out):
    source = shutil.copytree(pool, tmp_path / "in")
    options = {"source": source, "tokenizer": "bytes", "tokens": 7000, "copies": BY_QUALITY}
    report, files = rp2_utils.build(out, **options), plain.files(out)
    source.rename(tmp_path / "away")
    assert rp2_utils.build(out, **options | {"copies": "Quality = 40.0%:1, 80%:3, 95%:7"}) == report
    for other in ("quality=41%:1", None):
        with pytest.raises(UsageError, match="differs in copies"):
            rp2_utils.build(out, **options | {"copies": other})
    (tmp_path / "away").rename(source)
    for tag in {one["path"][5:-8] for one in builds.manifest(source)["files"]}:
        if tag not in builds.manifest(out)["used_shards"]:
            (source / f"data/{tag}.parquet").unlink()
    (out / "train/00000.bin").unlink()
    rp2_utils.build(out, **options)
    assert plain.files(out) == files


def test_a_shard_that_cannot_be_read_is_never_left_out_of_a_quantile(pool, tmp_path, out):
    source = shutil.copytree(pool, tmp_path / "in")
    (source / "data/2023-14/0003/it_head.parquet").write_bytes(b"damaged")
    with pytest.raises(rp2_utils.CorruptFileError, match="would move the quantiles"):
        rp2_utils.build(out, source=source, copies=BY_QUALITY, rows=1, on_error="skip")


def test_a_failed_build_keeps_the_values_but_no_rows_of_other_bounds(pool, tmp_path, out):
    build = partial(rp2_utils.build, out, source=pool, copies=BY_QUALITY)
    with pytest.raises(UsageError, match="too few"):
        build(rows=5000, shards="0-1")
    stamps = {path: path.stat().st_mtime_ns for path in out.glob(".rp2/*/values/**/*.arrow")}
    with pytest.raises(UsageError, match="too few"):
        build(rows=5000, shards="0-2")
    assert len(stamps) == 4
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    build()
    assert counted(out) == expected(plain.exported(pool), BY_QUALITY)


@pytest.mark.parametrize(
    ("first", "second", "seed", "is_used_up"),
    [
        (None, BY_QUALITY, 0, True),
        (BY_LENGTH, BY_LENGTH, 1, True),
        (BY_LENGTH, None, 0, False),
        ("quality=80%:100", "quality=80%:100", 0, False),
        ("length=0:0.5", "length=0:0.5", 1, False),
    ],
)
def test_excluding_a_build_leaves_all_that_it_did_not_take(
    pool, tmp_path, out, first, second, seed, is_used_up
):
    rp2_utils.build(tmp_path / "first", source=pool, shards="0-1", copies=first)
    taken = counted(tmp_path / "first")
    report = rp2_utils.build(out, source=pool, exclude=tmp_path / "first", copies=second, seed=seed)
    rows = [row for row in plain.exported(pool) if row["doc_id"] not in taken]
    wanted = expected(rows, *filter(None, [second]))
    assert counted(out) == wanted or ("0.5" in second and counted(out).keys() < wanted.keys())
    assert report.shards_used_up == 4 * is_used_up
    assert f"the {len(taken)} documents of another build" in (out / "README.md").read_text()


def test_the_summary_card_and_lineage_tell_of_the_copies(pool, tmp_path, out):
    rules = ["--copies", BY_QUALITY, "--copies=length=0:1.5"]
    done = rp2("build", out, "--source", pool, "--tokenizer=bytes", *rules)
    manifest, card = builds.manifest(out), (out / "README.md").read_text()
    names = ("rows", "tokens", "distinct_rows", "distinct_tokens")
    sizes = [f"{manifest[name]['train']['en']:,}" for name in names]
    line = "train, en: {} documents, {} tokens (distinct: {} documents, {} tokens)"
    assert line.format(*sizes) in done.stdout
    step = manifest["copy_bounds"][1]
    line = f"en, quality from 80% 3 {step['bound']} {step['row_share']:.2%}"
    assert line in " ".join(done.stdout.split())
    assert f"| train | en | {' | '.join(sizes)} |" in card
    assert f"| en | quality | 80% | 3 | {step['bound']} |" in card
    assert "by its quality: 1 from 40%, 3 from 80%, 7 from 95%, and none below" in card
    assert "multiplied those by a count by its length: 1.5 from 0," in card
    places = {"DEST": tmp_path / "again", "SOURCE": pool}
    words = [places.get(word, word) for word in manifest["lineage"][-1]["command"][1:]]
    assert rp2(*words, "--workers=2", "--memory=600MB").returncode == 0
    assert plain.files(tmp_path / "again", "train", "ids") == plain.files(out, "train", "ids")
    tokens = sum(manifest["tokens"]["train"].values())
    assert rp2_utils.inspect(out).tokens == tokens


@pytest.mark.slow
def test_a_killed_build_resumes_with_the_same_bytes(root, tmp_path, out):
    with Server(root) as server:
        words = ["build", "--source", server.url, "--snapshots=2023-14", "--languages=en"]
        words += ["--partition=head", "--shards=0-3", "--tokenizer=bytes", "--copies=length=50:2.5"]
        assert rp2(*words[:1], tmp_path / "calm", *words[1:]).returncode == 0
        used = builds.manifest(tmp_path / "calm")["used_shards"]
        server.reset()
        server.inject(used[3], faults.halfway("stall"))
        with started(command(*words[:1], out, *words[1:])) as process:
            wait_until(lambda: len([*out.glob(".rp2/*/rows/**/*.json")]) == 3)
        assert process.returncode == -signal.SIGKILL
        server.reset()
        assert rp2(*words[:1], out, *words[1:]).returncode == 0
        assert not server.requests(used[0])
    assert plain.files(out) == plain.files(tmp_path / "calm")


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_bytes(pool, tmp_path, scheduler):
    options = {"source": pool, "tokenizer": "bytes", "tokens": 20_000, "copies": BY_QUALITY}
    rp2_utils.build(tmp_path / "alone", **options)
    rp2_utils.build(tmp_path / "cluster", **options, scheduler=scheduler)
    assert plain.files(tmp_path / "cluster") == plain.files(tmp_path / "alone")


@pytest.mark.parametrize(
    ("copies", "cause"),
    [
        ("quality", "not COLUMN=FROM:COUNT"),
        ("quality=1", "not FROM:COUNT"),
        ("quality=nan:1", "not FROM:COUNT"),
        ("quality=1:1,length=2:2", "several columns"),
        ("quality=80%:3,40%:1", "out of order"),
        ("quality=2:3,2.0:1", "out of order"),
        ("quality=1:101", "0 to 100"),
        ("quality=1:-1", "0 to 100"),
        ("quality=101%:1", "0% to 100%"),
        ("quality=1:0", "every count"),
        (["quality=1:100"] * 3, "1,000,000 copies"),
        ("qualty=1:1", "Did you mean 'quality'"),
        ("url=1:1", "holds string"),
        ("num_words=1:1", "holds list"),
        ("perplexity=1:1", "does not hold perplexity"),
        ("added=50%:1", "only adds that column"),
        (3, "copies"),
    ],
)
def test_bad_input_is_refused_before_any_work(pool, out, copies, cause):
    step = Annotate(quality, type="float64", name="added", version="1")
    with pytest.raises(UsageError, match=cause):
        rp2_utils.build(out, source=pool, copies=copies, steps=step)
    assert not out.exists()


def test_a_mirror_has_no_quantiles_and_a_step_may_not_take_the_name_of_the_count(root, out):
    with pytest.raises(UsageError, match="needs an export as the source"):
        rp2_utils.build(out, source=root, copies="length=50%:1")
    with pytest.raises(UsageError, match="'no_copies' is taken"):
        rp2_utils.build(out, source=root, copies=BY_LENGTH, steps=Keep(quality, name="no_copies"))
    assert not out.exists()


def test_a_quantile_below_an_earlier_value_is_refused(pool, out):
    with pytest.raises(UsageError, match="out of order in en: 90 lies at 90, and 10% at 3"):
        rp2_utils.build(out, source=pool, copies="length=90:1,10%:2")


def test_infinite_values_and_a_language_with_none_survive_the_manifest(root, tmp_path, out):
    def odd(row):
        return None if language_of(row) == "it" else math.inf * (len(row["raw_content"]) - 60.5)

    steps = Annotate(odd, name="odd", type="float32", version="1")
    rp2_utils.export(tmp_path / "pool", source=root, steps=steps)
    build = partial(rp2_utils.build, out, source=tmp_path / "pool", copies="odd=0%:1,90%:2")
    assert build() == build()
    rows = [row for row in plain.records(root) if language_of(row) == "en"]
    assert counted(out) == {row["doc_id"]: 1 + (row["length"] > 60) for row in rows}


def test_quantiles_are_exact_and_hold_only_a_piece_in_memory():
    def pieces():
        rng = np.random.default_rng(0)
        for _ in range(20):
            yield from (rng.normal(size=40_000), rng.integers(-2, 3, 20_000) * 1.0)
            yield 1 + rng.integers(0, 1000, 40_000) * 2.0**-52

    shares = [Fraction(n, 100) for n in (0, 3, 29, 70, 100)]
    tracemalloc.start()
    found, peak = exact_quantiles(pieces, shares), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    whole = np.sort(np.concatenate([*pieces()]))
    assert found == [whole[min(int(share * len(whole)), len(whole) - 1)] for share in shares]
    assert peak < whole.nbytes / 2


@pytest.mark.parametrize("signal_name", ["stop_word_fraction", "ml_palm_score"])
def test_a_signal_that_computing_leaves_null_is_refused(root, out, signal_name):
    with pytest.raises(UsageError, match="no document with computed signals would be taken"):
        rp2_utils.build(out, source=root, compute="missing", copies=f"{signal_name}=0:1")


def test_many_ties_at_a_quantile_get_a_warning(pool, tmp_path, caplog):
    rp2_utils.build(tmp_path / "apart", source=pool, copies="quality=90%:1")
    assert "documents tie" not in caplog.text
    rp2_utils.build(tmp_path / "tied", source=pool, languages="it", copies="quality=5%:1")
    assert "documents tie at quality = 0.0" in caplog.text


def test_find_lists_a_repeated_document_once(pool, tmp_path, out):
    rp2_utils.build(out, source=pool, tokenizer="bytes", copies="length=0:3")
    (tmp_path / "list.txt").write_text(named := builds.ids(out)[0])
    found = rp2_utils.find(tmp_path / "list.txt", source=out)
    assert [one.doc_id for one in found.documents] == [named]
