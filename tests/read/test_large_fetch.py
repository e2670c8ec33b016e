"""What a large job says before it starts. The server has few of the shards, so each job fails."""

import gzip
import json
import re
import time
import uuid
from contextlib import suppress

import pytest
import tokenizers

import rp2_utils
from rp2_utils.corpus.shard import Shard
from rp2_utils.steps.slow_tokenizers import NEW_BYTES_A_SECOND, OLD_BYTES_A_SECOND
from tests.support import faults
from tests.support.running import rp2
from tools import made_up
from tools.fetch_models import GPT2, folder_of

LARGE = {"snapshots": "2023-06", "languages": "en", "partition": "head_middle", "progress": False}
PLANNED = {name: value for name, value in LARGE.items() if name != "progress"}


@pytest.fixture
def told(host, tmp_path, caplog):
    """Runs a job until the server refuses it, and gives the gigabytes that it announced."""

    def gigabytes(job, *first, **options):
        caplog.clear()
        # A request of the job before may still be under way, so each has a path of its own.
        own = f"/{uuid.uuid4().hex}"
        host.policy = lambda method, path: faults.status(403)
        since = time.time() - time.monotonic()
        with suppress(rp2_utils.AccessError):
            getattr(rp2_utils, job)(*first, **LARGE | {"source": host.url + own} | options)
        notices = [one for one in caplog.records if "fetch an estimated" in one.getMessage()]
        if not notices:
            return None
        [notice] = notices
        assert all(notice.created < since + one.time for one in host.requests(f"{own}/documents"))
        number, unit = re.search(r"([\d.]+) ([GT])B from http", notice.getMessage()).groups()
        return pytest.approx(float(number) * (1000 if unit == "T" else 1), rel=0.06)

    return gigabytes


def planned(components, **options):
    return rp2_utils.plan(components=components, **PLANNED | options).estimated_bytes / 1e9


@pytest.mark.parametrize(
    ("job", "options", "components"),
    [
        ("download", {}, "documents,quality_signals,duplicates"),
        ("download", {"components": "minhash"}, "minhash"),
        ("export", {}, "documents,quality_signals,duplicates"),
        ("export", {"columns": "raw_content"}, "documents"),
        ("export", {"columns": "raw_content", "dedupe": "selection"}, "documents"),
        ("near_dedupe", {"columns": "raw_content"}, "documents,minhash"),
        ("build", {"tokenizer": "bytes"}, "documents"),
    ],
)
def test_a_job_announces_just_the_components_that_it_needs(told, out, job, options, components):
    assert told(job, out, **options) == planned(components)


def test_jobs_that_write_no_dest_announce_it_too(told, tmp_path):
    (listed := tmp_path / "list.txt").write_text("example.org\n")
    assert told("stats") == planned("quality_signals")
    assert told("find", listed) == planned("documents")
    assert told("load_dataset", cache_dir=tmp_path, columns="doc_id") == planned("documents")


def test_a_stream_says_what_a_whole_pass_would_fetch(told, host, caplog):
    assert told("load_dataset", streaming=True, columns="doc_id") == planned("documents")
    assert "only as it is read" in caplog.text and not host.log


def test_snapshots_that_are_compared_apart_are_announced_together(told, out):
    selectors = {"snapshots": "2023-06,2023-14", "shards": "0-599"}
    options = {"dedupe": "selection", "within": "snapshot", "columns": "raw_content"}
    assert told("export", out, **selectors, **options) == planned("documents", **selectors) < 200


@pytest.mark.parametrize(("job", "only"), [("download", "components"), ("export", "columns")])
def test_a_rank_announces_its_share_and_a_small_one_nothing(told, tmp_path, job, only):
    options = {only: "documents" if job == "download" else "raw_content", "rank": 1}
    assert told(job, tmp_path / "a", world_size=4, **options) == planned("documents") / 4
    assert told(job, tmp_path / "b", world_size=10, **options) is None


def test_a_build_announces_what_its_budget_takes(told, tmp_path):
    budget = {"tokens": "200B", "dedupe": True, "snapshots": "2023"}
    size = planned("documents,duplicates", **budget)
    assert told("build", tmp_path / "a", tokenizer="bytes", **budget) == size
    assert told("build", tmp_path / "b", tokenizer="bytes", tokens="1B") is None


@pytest.mark.parametrize("drops", [{"doc_tokens": "32768:"}, {"filter": "gopher"}])
def test_a_budget_that_is_filled_after_drops_gets_a_range(told, tmp_path, caplog, drops):
    options, components = {"tokenizer": "bytes"} | drops, "documents"
    components += ",quality_signals" if "filter" in drops else ""
    most, least = (planned(components, tokens=tokens) for tokens in ("200B", "20B"))
    assert told("build", tmp_path / "a", tokens="20B", **options) == most > 100 > least
    assert f"a tenth of what it reads, and {least:.0f} GB if it keeps all" in caplog.text
    assert told("build", tmp_path / "b", tokens="1B", **options) is None


def test_a_budget_in_rows_is_narrowed_by_rows(told, out, caplog):
    size = planned("documents", rows="100M")
    assert told("build", out, rows="100M", columns="raw_content") == size
    assert "--rows" in caplog.text and "--tokens" not in caplog.text


def test_files_that_a_mirror_has_are_not_counted(told, out):
    (out / "documents").mkdir(parents=True)
    for number in range(4000, 5000):
        (path := out / Shard("en", "2023-06", "head", number).path("documents")).parent.mkdir(
            parents=True
        )
        path.touch()
    size = planned("documents", partition="head", shards="0-3999")
    assert told("download", out, components="documents", partition="head") == size


@pytest.mark.parametrize("job", ["export", "build"])
def test_shards_that_are_done_are_not_counted(host, out, caplog, job):
    """1,660 shards are just over the limit, and the first run does 30 of them."""
    options = LARGE | {"partition": "head", "shards": "0-1659", "columns": "raw_content"}

    def first_thirty(method, path):
        """A build draws its shards in any order, so whichever it asks for are made up."""
        if len(host.requests(".gz")) > 30:
            return faults.status(404)
        document = made_up.document(Shard.named(path), 0, "Some words.")
        return faults.changing(
            status=200, headers={}, body=gzip.compress(json.dumps(document).encode())
        )

    host.policy, said = first_thirty, []
    for _ in range(2):
        caplog.clear()
        with pytest.raises(rp2_utils.MissingFileError):
            getattr(rp2_utils, job)(out, source=host.url, **options)
        said.append("about to fetch" in caplog.text)
    assert said == [True, False]


def test_the_command_names_the_flags(host, out):
    host.policy = lambda method, path: faults.status(403)
    done = rp2("download", out, "--source", host.url, "--snapshots=2023-06")
    first = done.stderr.splitlines()[0]
    assert first.startswith("rp2: This job is about to fetch an estimated 2.4 TB")
    assert "--languages, --shards, --partition, --components" in first


def test_a_large_build_on_old_tokenizers_says_what_version_1_saves(told, out, caplog):
    told("build", out, tokenizer=folder_of(GPT2), tokens="9B")
    found = re.findall(r"about (\d+) GB of text.* about (\S+) core-h.* take (\S+)", caplog.text)
    if not tokenizers.__version__.startswith("0."):
        assert not found
        return
    [(size, old, new)] = [map(float, one) for one in found]
    hours = [36e9 / rate / 3600 for rate in (OLD_BYTES_A_SECOND, NEW_BYTES_A_SECOND)]
    assert [size, old, new] == pytest.approx([36, *hours], rel=0.05)
    assert "uv tool install" in caplog.text and "pipx install" in caplog.text


def test_documents_that_are_dropped_for_their_tokens_count_as_tokenised(told, out, caplog):
    told("build", out, tokenizer=folder_of(GPT2), tokens="900M", doc_tokens="32768:")
    assert ("about 36 GB of text" in caplog.text) == tokenizers.__version__.startswith("0.")


def test_stats_says_so_too_and_a_small_folder_nothing(told, corpus, out, caplog):
    told("stats", tokenizer=folder_of(GPT2))
    assert ("core-hours" in caplog.text) == tokenizers.__version__.startswith("0.")
    assert "continues" not in caplog.text
    caplog.clear()
    rp2_utils.build(out, source=corpus, tokenizer=folder_of(GPT2))
    assert "core-hours" not in caplog.text


def test_a_repair_announces_the_files_that_are_absent(told, out):
    (out / "documents").mkdir(parents=True)
    selectors = {"partition": "head", "shards": "0-1999"}
    size = planned("documents", **selectors)
    assert told("verify", out, repair=True, components="documents", workers=1, **selectors) == size


@pytest.mark.slow
def test_a_small_export_in_a_bucket_is_judged_by_its_own_size(s3, out, caplog):
    pool = "s3://corpus/small-pool"
    rp2_utils.export(pool, source="demo", languages="en")
    rp2_utils.build(out, source=pool, tokenizer=folder_of(GPT2), partition="all")
    assert "core-hours" not in caplog.text and "about to fetch" not in caplog.text
