"""Where a job says that its time went."""

import json
import logging
import re
import time

import pytest

import rp2_utils
from tests.support import corpora, plain
from tests.support.running import rp2

ONE = corpora.ONLY_PLAIN
PAUSE = 0.3


def sleepy():
    def dawdle(batch):
        time.sleep(PAUSE)
        return [True] * len(batch["doc_id"])

    return rp2_utils.Keep(dawdle, columns=["doc_id"], batched=True, version="1")


def total(seconds):
    return sum(one for _, one in seconds.parts())


def run(job, folder, **options):
    if job == "find":
        (listed := folder / "list.txt").write_text("example.org\n")
        return rp2_utils.find(listed, **options)
    if job == "stats":
        return rp2_utils.stats(**options)
    return getattr(rp2_utils, job)(folder / "out", **options)


@pytest.mark.parametrize("job", ["export", "near_dedupe", "build", "stats"])
def test_a_slow_step_is_charged_under_its_name_and_the_parts_add_up(corpus, tmp_path, job):
    seconds = run(job, tmp_path, source=corpus, steps=sleepy(), dedupe=True, **ONE).seconds
    assert list(seconds.steps) == ["dedupe", "step dawdle"]
    assert seconds.steps["step dawdle"] >= PAUSE
    assert seconds.waiting == 0 < seconds.reading
    assert total(seconds) == pytest.approx(seconds.elapsed, abs=0.1)
    later = {"near_dedupe": ["clustering"], "build": ["shuffling"], "stats": ["measuring"]}
    assert list(seconds.passes) == later.get(job, [])
    assert (seconds.writing > 0) == (job != "stats")


@pytest.mark.parametrize("job", ["download", "export", "build", "stats", "find"])
def test_a_slow_server_is_charged_to_waiting(host, tmp_path, job):
    host.inject("en_head", lambda reply: time.sleep(PAUSE))
    seconds = run(job, tmp_path, source=host.url, **ONE).seconds
    assert seconds.waiting >= 0.8 * PAUSE  # a transfer starts before anything waits for it
    assert total(seconds) == pytest.approx(seconds.elapsed, abs=0.1)


@pytest.mark.slow
def test_verifying_in_a_slow_bucket_is_charged_to_waiting(s3):
    rp2_utils.export(pool := "s3://corpus/timed", source="demo", languages="es")
    s3.server.inject(".parquet", lambda reply: time.sleep(PAUSE), times=2)
    assert rp2_utils.verify(pool, workers=1).seconds.waiting >= 2 * PAUSE


def test_a_step_of_ones_own_is_told_from_ours_of_that_name(out):
    step = rp2_utils.Keep(lambda row: True, name="tokenize", version="1")
    report = rp2_utils.build(out, source="demo", tokenizer="bytes", steps=step)
    assert {"step tokenize", "tokenize"} <= set(report.seconds.steps)


def test_a_download_counts_no_moment_twice(host, out):
    host.policy = lambda method, path: lambda reply: time.sleep(PAUSE / 3)
    selectors = ONE | {"partition": "head_middle"}
    seconds = rp2_utils.download(out, source=host.url, **selectors).seconds
    assert seconds.waiting >= PAUSE
    assert total(seconds) == pytest.approx(seconds.elapsed, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("pool", ["workers", "scheduler"])
def test_times_are_summed_over_workers(corpus, out, pool, request):
    how = {pool: 2 if pool == "workers" else request.getfixturevalue("scheduler")}
    report = rp2_utils.export(out, source=corpus, snapshots="2023-14", steps=sleepy(), **how)
    assert report.seconds.steps["step dawdle"] >= 3 * PAUSE


def test_times_are_of_this_run_and_are_neither_stored_nor_compared(corpus, out):
    first, second, third = (
        rp2_utils.export(out, source=corpus, steps=sleepy(), **ONE) for _ in range(3)
    )
    assert first.seconds.steps["step dawdle"] >= PAUSE > second.seconds.steps.get("step dawdle", 0)
    assert second == third and rp2_utils.verify(out, workers=1) == rp2_utils.verify(out, workers=1)
    loaded = rp2_utils.load_dataset(source=corpus, cache_dir=out / "cache", **ONE)
    assert "seconds" not in rp2_utils.report_of(loaded).to_dict()
    assert not [path for path in out.rglob("*.json") if "elapsed" in path.read_text()]


def test_each_shard_is_logged_at_info(corpus, tmp_path, caplog):
    caplog.set_level(logging.INFO, "rp2_utils")
    rp2_utils.download(tmp_path, source=corpus, snapshots="2023-14")
    rp2_utils.verify(tmp_path, workers=1)
    tags = [tag for tag in plain.tags(corpus) if tag.startswith("2023-14")]
    lines = [one.getMessage() for one in caplog.records if one.levelno == logging.INFO]
    assert sorted(line.partition(":")[0] for line in lines) == [
        f"{job} {tag}" for job in ("download", "verify") for tag in sorted(tags)
    ]


def test_the_command_prints_the_times_and_with_verbose_each_shard(tmp_path):
    words = ["--source=demo", "--languages=es", "--filter=gopher", "--quiet"]
    done = rp2("export", tmp_path / "a", *words, "--verbose")
    assert re.fullmatch(r"Time: [\d.]+ s \(.*writing \d+%.*\)", done.stdout.splitlines()[-1])
    line = r"^rp2: export (\S+): kept \d+ of \d+ rows, [\d.]+ s \(.*%\)$"
    assert re.findall(line, done.stderr, re.M) == ["2023-06/0000/es_head", "2023-14/0000/es_head"]
    done = rp2("export", tmp_path / "b", *words, "--json")
    assert done.stderr == "" and "filter" in json.loads(done.stdout)["seconds"]["steps"]


def test_the_list_that_find_prints_has_no_time(tmp_path):
    (listed := tmp_path / "list.txt").write_text("example.org\n")
    done = rp2("find", listed, "--source=demo")
    assert "rp2: Time: " in done.stderr and "Time" not in done.stdout
