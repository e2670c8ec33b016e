"""Run on every supported `datasets`, by both ways in wherever scripts still load."""

import itertools
import json
import os
import re
import shutil
import subprocess
import sys
from functools import partial

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

import rp2_utils
from rp2_utils import CorruptFileError, UsageError
from tests.support import corpora, faults, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN, SHARD
from tests.support.isolation import ROOT
from tests.support.running import python
from tests.support.server import Server
from tools.made_up import write_lines

HAS_SCRIPTS = int(datasets.__version__.split(".")[0]) < 4


@pytest.fixture(params=["function", *["script"] * HAS_SCRIPTS])
def load(request, tmp_path):
    how = {"split": "train", "cache_dir": str(tmp_path / "cache")}
    if request.param == "function":
        return partial(rp2_utils.load_dataset, **how)
    return partial(
        datasets.load_dataset, str(ROOT / "RedPajama-Data-V2.py"), trust_remote_code=True, **how
    )


@pytest.mark.parametrize("dedupe", [False, True])
@pytest.mark.parametrize("mode", [{}, {"streaming": True}, {"num_proc": 3}], ids=str)
def test_every_mode_gives_the_same_rows_from_a_folder_and_over_http(
    load, corpus, host, listing, mode, dedupe
):
    expected = plain.rows(corpus, dedupe)
    assert plain.parsed(load(source=corpus, dedupe=dedupe, **mode)) == expected
    assert plain.parsed(load(source=host.url, listing=listing, dedupe=dedupe, **mode)) == expected
    needed = plain.files(corpus, "documents", "quality_signals", "duplicates")
    assert sorted((one.method, one.path[1:]) for one in host.log) == [
        ("GET", p) for p in sorted(needed)
    ]


def test_the_arguments_and_types_are_those_of_datasets(load, corpus):
    whole = load(source=corpus, split=None, download_config=datasets.DownloadConfig(max_retries=2))
    assert isinstance(whole, datasets.DatasetDict)
    names = ["raw_content", "doc_id", "meta", "quality_signals"]
    assert list(whole["train"].features.items()) == [
        (name, datasets.Value("string")) for name in names
    ]
    assert plain.parsed(load(source=corpus, split="train[2:5]")) == plain.rows(corpus)[2:5]
    assert not load(source=corpus, keep_in_memory=True).cache_files
    assert isinstance(load(source=corpus, split=None, streaming=True), datasets.IterableDatasetDict)


def test_options_are_validated_and_not_taken_for_truthy(load, corpus):
    assert plain.parsed(load(source=corpus, dedupe="False")) == plain.rows(corpus)
    with pytest.raises(UsageError, match="Did you mean 'snapshots'"):
        load(source=corpus, snapshot="2023-06")
    with pytest.raises(UsageError, match="sample-10B"):
        load(name="sample-10", source=corpus)


@pytest.mark.parametrize("name", ["sample-10B", "sample-100B", "sample-1T"])
def test_selectors_narrow_a_sample_config(load, tmp_path, name):
    root = corpora.numbered(tmp_path / "root", [1] * 101, ["it"])
    found = load(name=name, source=root, languages="it", snapshots="2023-6", partition="head")
    count = {"sample-10B": 1, "sample-100B": 10, "sample-1T": 100}[name]
    assert plain.parsed(found) == plain.rows(root)[:count]


def test_the_sample_config_comes_from_the_hub(load, mirror, tmp_path, monkeypatch):
    folder = tmp_path / "hub/datasets/togethercomputer/RedPajama-Data-V2/resolve/main/sample"
    folder.parent.mkdir(parents=True)
    mirror.rename(folder)
    (folder / "sample_listings.txt").write_text(f"2023-14/0000/es_head\n{PLAIN}\n")
    with Server(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        hub.inject("sample_listings", faults.status(503))
        both, spanish = load(name="sample", token="hf_x"), load(name="sample", languages="es")
    rows = plain.rows_of(folder, PLAIN, "2023-14/0000/es")
    assert (plain.parsed(both), plain.parsed(spanish)) == (rows, rows[-20:])
    assert {one.method for one in hub.log} == {"GET"}
    assert hub.requests("documents")[0].headers["authorization"] == "Bearer hf_x"


@pytest.mark.parametrize("mode", [{}, {"streaming": True}, {"num_proc": 2}], ids=str)
def test_an_error_keeps_its_class_and_names_the_file(load, mirror, mode):
    (mirror / SHARD.path("duplicates")).write_text("<html>")
    with pytest.raises(CorruptFileError, match=f"{SHARD.path('duplicates')}: an HTML page"):
        list(load(source=mirror, **mode))


@pytest.mark.parametrize("mode", [{}, {"num_proc": 2}], ids=str)
def test_a_build_with_skipped_shards_is_reported_and_never_reused(
    load, host, corpus, listing, mode, caplog
):
    options = {"source": host.url, "listing": listing, "on_error": "skip", **mode}
    host.inject(SHARD.path("quality_signals"), faults.status(404))
    assert plain.parsed(load(**options)) == [
        r for r in plain.rows(corpus) if PLAIN not in r["doc_id"]
    ]
    assert "1 shard(s) were skipped" in caplog.text
    assert plain.parsed(load(**options)) == plain.rows(corpus)
    host.reset()
    assert plain.parsed(load(**options)) == plain.rows(corpus)
    assert not host.log


def test_the_cache_follows_everything_that_changes_the_rows(load, mirror, tmp_path):
    recipe, tags = tmp_path / "mine.toml", tmp_path / "tags"
    counts = []
    for least in (1, 100):
        recipe.write_text(f"rules.word_count.min = {least}")
        counts.append(len(load(source=mirror, filter=recipe)))
    assert counts[0] > counts[1]
    for tag in (PLAIN, corpora.TAIL):
        tags.write_text(tag)
        assert plain.parsed(load(source=mirror, listing=tags)) == plain.rows_of(mirror, tag)

    assert plain.parsed(load(source=mirror)) == plain.rows(mirror)
    tail = corpora.Shard.named(corpora.TAIL)
    write_lines(mirror, tail, "documents", plain.json_lines(mirror / tail.path("documents"))[:5])
    assert plain.parsed(load(source=mirror)) == plain.rows(mirror)
    os.remove(mirror / tail.path("documents"))
    assert plain.parsed(load(source=mirror)) == plain.rows(mirror)

    for word in ("signals", "duplicates", "documents"):
        (tmp_path / f"missing-{word}.txt").write_text(
            corpora.NO_SIGNALS + "\n" + corpora.NO_DUPLICATES
        )
    rp2_utils.index_refresh(tmp_path)
    assert plain.parsed(load(source=mirror)) == [
        row
        for row in plain.rows(mirror)
        if not row["doc_id"].startswith((corpora.NO_SIGNALS, corpora.NO_DUPLICATES))
    ]


def test_a_selection_with_no_rows_says_so(load, corpus, tmp_path):
    (tmp_path / "none.toml").write_text("rules.word_count.min = 1e9")
    with pytest.raises(UsageError, match="no row is left"):
        load(source=corpus, filter=tmp_path / "none.toml")
    with pytest.raises(UsageError, match="listed as missing"):
        load(source=corpus, snapshots="2017-04", languages="it", partition="middle", shards=4965)


@pytest.mark.parametrize("streaming", [False, True])
def test_the_typed_schema_is_fixed_though_a_column_starts_all_null(
    load, corpus, streaming, tmp_path
):
    options = {"source": corpus, "layout": "typed", "columns": "default,lines"}
    rp2_utils.export(tmp_path / "out", **options)
    found = load(streaming=streaming, **options)
    assert found.features["rps_doc_ml_wikipedia_score"] == datasets.Value("float64")
    rows = list(found)
    assert rows == plain.exported(tmp_path / "out")
    assert (rows[0]["rps_doc_ml_wikipedia_score"], bool(rows[0]["title"])) == (None, True)


@pytest.mark.parametrize("mode", [{}, {"num_proc": 2}], ids=str)
def test_selection_dedupe_builds_the_rows_of_an_export_but_cannot_stream(
    load, corpus, tmp_path, mode
):
    options = {"source": corpus, "dedupe": "selection"}
    rp2_utils.export(tmp_path / "out", **options)
    assert plain.parsed(load(**options, **mode)) == plain.exported(tmp_path / "out")
    with pytest.raises(UsageError, match="rp2 export"):
        load(streaming=True, **options)


@pytest.mark.parametrize("change", ["none", "map", "filter", "node"])
def test_a_stream_resumes_any_number_of_times(load, tmp_path, change):
    root = corpora.numbered(tmp_path / "root", [300, 1, 40])

    def stream():
        rows = load(source=root, streaming=True)
        return {
            "none": lambda: rows,
            "map": lambda: rows.map(lambda row: {"size": len(row["raw_content"])}),
            "filter": lambda: rows.filter(lambda row: not row["doc_id"].endswith("7")),
            "node": lambda: split_dataset_by_node(rows, 1, 2),
        }[change]()

    expected, found, state = list(stream()), [], None
    for count in (5, 1, 140, 120, 34, 1, 999):
        rows = stream()
        if state:
            rows.load_state_dict(json.loads(state))
        found += itertools.islice(rows, count)
        state = json.dumps(rows.state_dict())
    assert found == expected
    assert len(found) > 150


def test_a_stream_of_the_whole_corpus_needs_no_planning_and_resumes_at_its_shard(load, tmp_path):
    root = tmp_path / "root"
    corpora.made_up.write_corpus(root, {f"2014-15/000{n}/en_head": ["a", "b"] for n in range(3)})
    with Server(root) as host:
        rows = load(source=host.url, streaming=True)
        assert (rows.n_shards, host.log) == (15_360, [])
        assert plain.parsed(itertools.islice(rows, 4)) == plain.rows(root)[:4]
        host.reset()
        resumed = load(source=host.url, streaming=True)
        resumed.load_state_dict(rows.state_dict())
        assert plain.parsed(itertools.islice(resumed, 2)) == plain.rows(root)[4:]
        assert host.requests("/0002/") == host.log
        other = load(source=host.url, streaming=True, dedupe=True)
        other.load_state_dict(rows.state_dict())
        with pytest.raises(UsageError, match="other options"):
            next(iter(other))


@pytest.mark.parametrize("shuffled", [False, True])
def test_nodes_split_a_stream_evenly_and_fetch_only_their_shards(load, tmp_path, shuffled):
    root = corpora.numbered(tmp_path / "root", [4] * 12)
    with Server(root) as host:
        rows = load(source=host.url, streaming=True, **ONLY_PLAIN | {"shards": range(12)})
        rows = rows.shuffle(seed=1, buffer_size=5) if shuffled else rows
        parts = [plain.ids(split_dataset_by_node(rows, rank, 3)) for rank in range(3)]
        assert len(host.requests("documents")) == 12
        assert (plain.ids(rows) == plain.ids(plain.rows(root))) != shuffled
    assert [len(part) for part in parts] == [16] * 3
    assert sorted(itertools.chain(*parts)) == sorted(plain.ids(plain.rows(root)))


@pytest.mark.slow
def test_a_stream_keeps_one_shard_on_disk(tmp_path):
    root = corpora.numbered(tmp_path / "root", [2] * 12)
    code = """
import os, sys, rp2_utils
def held():
    links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
    return sum(link.startswith(sys.argv[2]) for link in links) + len(os.listdir(sys.argv[2]))
rows = rp2_utils.load_dataset(source=sys.argv[1], streaming=True, split="train",
    snapshots="2023-06", languages="en", partition="head", shards=range(12))
before = held()
print({held() - before for _ in rows}, held() - before)
"""
    (scratch := tmp_path / "scratch").mkdir()
    with Server(root) as host:
        assert (
            python(code, host.url, scratch, env=os.environ | {"TMPDIR": str(scratch)}) == "{1} 0\n"
        )


@pytest.mark.slow
def test_nothing_is_written_beside_the_package_which_may_be_read_only(corpus, tmp_path):
    site = tmp_path / "site"
    shutil.copytree(ROOT / "rp2_utils", site / "rp2_utils")
    code = """
import os, pickle, sys
sys.dont_write_bytecode = True
import rp2_utils
assert rp2_utils.__file__.startswith(os.getcwd())
for how in ({"num_proc": 2}, {"streaming": True}):
    rows = rp2_utils.load_dataset(source=sys.argv[1], split="train", cache_dir=sys.argv[2], **how)
    print(len(list(pickle.loads(pickle.dumps(rows)))))
"""
    # Permissions do not bind root, but a folder's time shows even a file that came and went.
    before = {path: path.stat().st_mtime_ns for path in (site, *site.rglob("*"))}
    counts = python(code, corpus, tmp_path / "cache", cwd=site).split()
    assert counts == [str(len(plain.rows(corpus)))] * 2
    assert {path: path.stat().st_mtime_ns for path in before} == before


REPOSITORY = "togethercomputer/RedPajama-Data-V2"


def test_a_call_to_the_producers_script_works_with_only_the_function_changed(corpus, tmp_path):
    options = {"source": corpus, **ONLY_PLAIN, "split": "train", "cache_dir": str(tmp_path)}
    old = {"trust_remote_code": True, "use_auth_token": None, "ignore_verifications": True}
    for rows in (
        rp2_utils.load_dataset(REPOSITORY, name="sample-10B", **options),
        rp2_utils.load_dataset(REPOSITORY, "sample-10B", **options, **old),
        rp2_utils.load_dataset(path=REPOSITORY, **options),
        rp2_utils.load_dataset("sample-10B", **options),
    ):
        assert plain.parsed(rows) == plain.rows_of(corpus, PLAIN)
    with pytest.raises(UsageError, match="source="):
        rp2_utils.load_dataset("allenai/c4", "en", **options)


def test_the_sample_needs_no_hub_once_it_is_cached_or_copied(load, mirror, tmp_path, monkeypatch):
    folder = tmp_path / f"hub/datasets/{REPOSITORY}/resolve/main/sample"
    folder.parent.mkdir(parents=True)
    (mirror.rename(folder) / "sample_listings.txt").write_text(PLAIN)
    rows = plain.rows_of(folder, PLAIN)
    with Server(tmp_path / "hub") as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        assert (plain.parsed(load(name="sample", source=folder, retry_for=0)), hub.log) == (
            rows,
            [],
        )
        load(name="sample")
        rp2_utils.download(tmp_path / "copy", name="sample")
        hub.reset()
        assert plain.parsed(load(name="sample")) == rows
        monkeypatch.setenv("RP2_CACHE", str(tmp_path / "empty"))
        assert plain.parsed(load(name="sample", source=tmp_path / "copy")) == rows
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        with pytest.raises(rp2_utils.AccessError, match="HF_HUB_OFFLINE"):
            load(name="sample")
        assert not hub.log


def test_a_script_that_ends_in_mid_stream_ends_in_silence():
    code = """import rp2_utils
rows = iter(rp2_utils.load_dataset(source="demo", streaming=True, split="train"))
next(rows)
more = iter(rp2_utils.TrainingStream(source="demo"))
next(more)"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_full_cache_is_one_of_our_errors(corpus, tmp_path):
    code = """import resource, sys, rp2_utils
load = rp2_utils.load_dataset
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
try:
    load(source=sys.argv[1], cache_dir=sys.argv[2])
except rp2_utils.StorageError as error:
    print(error)"""
    assert re.search(f"{tmp_path}.*free space", python(code, corpus, tmp_path))


@pytest.mark.parametrize("mode", [{}, {"num_proc": 2}], ids=str)
def test_the_report_of_a_dataset_says_what_was_dropped_also_from_the_cache(corpus, tmp_path, mode):
    options = {"source": corpus, "dedupe": True, "filter": "c4"}
    expected = rp2_utils.export(tmp_path / "out", **options)
    for _ in range(2):
        rows = rp2_utils.load_dataset(cache_dir=str(tmp_path / "cache"), **options, **mode)
        report = rp2_utils.report_of(rows)
        assert (report.dropped, report.rows_kept) == (expected.dropped, len(rows["train"]))
