"""What a job asks of its Dask workers, and what passes between them and the driver."""

import logging
import os
import re
import shutil
import signal
import socket
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import Rp2Error, SourceError, StorageError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.run.loop import job_loop
from rp2_utils.storage.fetch import fetch_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import source_of
from rp2_utils.storage.read_ahead import in_thread
from tests.support import faults
from tests.support.corpora import SHARD
from tests.support.running import BIN, started, wait_until

HOST = socket.gethostname()


@contextmanager
def own_cluster(workers=0, **settings):
    import distributed

    how = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    settings["dashboard"] = False
    with distributed.LocalCluster(n_workers=workers, scheduler_kwargs=settings, **how) as cluster:
        yield cluster.scheduler_address


def worker(address, program=(BIN / "dask",), **how):
    here = ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
    return started([*program, "worker", address, "--no-nanny", "--nthreads=1", *here], **how)


def results_of(loop, task, items, **how):
    results = {}
    loop.run(task, items, results.__setitem__, **how)
    return results


def test_a_worker_fetches_its_next_item_while_it_works_on_the_last(scheduler):
    class Fetcher:
        lookahead, latest = 1, None

        def prefetch(self, item):
            self.latest = item

        def __call__(self, item):
            return self.latest

        def close(self):
            pass

    with job_loop(Options(scheduler=scheduler).running) as loop:
        latest = results_of(loop, fetcher := Fetcher(), range(100), prefetcher=fetcher)
    assert all(latest[item] in (item, item + 1) for item in range(100))
    assert sum(latest[item] > item for item in range(100)) > 70


def test_a_warning_of_a_worker_reaches_the_driver(scheduler, host, listing, out, caplog):
    host.inject(SHARD.path("documents"), faults.status(500))
    rp2_utils.export(out, source=host.url, listing=listing, scheduler=scheduler)
    (message,) = [one for one in caplog.messages if "Retrying" in one]
    assert message.startswith(f"on {HOST}: {SHARD.path('documents')}")


def test_a_warning_that_names_a_file_in_another_encoding_kills_no_worker(scheduler, caplog):
    def warn(_):
        logging.getLogger("rp2_utils").warning("%s is odd", os.fsdecode(b"caf\xe9"))

    with job_loop(Options(scheduler=scheduler).running) as loop:
        results_of(loop, warn, [0])
    assert f"on {HOST}: caf\\udce9 is odd" in caplog.messages


def test_a_large_task_brings_no_advice_from_dask(scheduler, recwarn):
    with job_loop(Options(scheduler=scheduler).running) as loop:
        assert results_of(loop, bytes(11 * 10**6).count, [0]) == {0: 11 * 10**6}
    assert not [one for one in recwarn if "large graph" in str(one.message)]


# `dask`, on a machine whose clock is two hours ahead.
AHEAD = """
import time
real, time.time = time.time, lambda: real() + 7200
from dask.__main__ import main
main()
"""


def test_a_ban_holds_back_a_worker_that_joins_later_from_another_machine(host, tmp_path):
    # No one can write the wait file, which is as if each worker had a machine of its own.
    source = source_of(Options(source=host.url, retry_for=5).chosen_source)
    source = replace(source, wait_file=str(tmp_path / "absent" / "wait"))
    path = SHARD.path("documents")

    def fetch(_):
        try:
            fetch_bytes(source, path)
        except SourceError as error:
            return str(error)

    host.inject(path, faults.status(429, retry_after="3600"))
    with own_cluster() as address, job_loop(Options(scheduler=address).running) as loop:
        with worker(address):
            assert "429" in results_of(loop, fetch, [0])[0]
        with worker(address, [sys.executable, "-c", AHEAD]):
            assert "not requested" in results_of(loop, fetch, [0])[0]
    assert len(host.log) == 1


def test_a_worker_with_other_code_is_refused_whenever_it_joins(corpus, tmp_path, out):
    copy = tmp_path / "site" / "rp2_utils"
    unwanted = shutil.ignore_patterns("__pycache__", "demo")
    shutil.copytree(Path(rp2_utils.__file__).parent, copy, ignore=unwanted)
    with open(copy / "steps/mask.py", "a") as file:
        print("# another version", file=file)
    env = os.environ | {"PYTHONPATH": f"{copy.parent}:{os.environ['PYTHONPATH']}"}
    refusal = f"the worker on {HOST} does not have the rp2_utils .*{copy}"
    with own_cluster() as address, job_loop(Options(scheduler=address).running) as loop:
        loop.check_workers_see()  # there is none yet
        with worker(address, env=env, cwd=tmp_path):
            with pytest.raises(UsageError, match=refusal):
                results_of(loop, abs, [0])
            with pytest.raises(UsageError, match=refusal):
                loop.check_workers_see()


@pytest.mark.parametrize(("place", "role"), [("source", "the source"), ("dest", "DEST")])
def test_a_worker_for_which_a_path_leads_elsewhere_is_refused(
    scheduler, mirror, monkeypatch, place, role
):
    monkeypatch.chdir(mirror)  # the workers stay where they are
    folder, refusal = Folder.at(Path("/proc/self/cwd")), f"the worker on {HOST} does not see {role}"
    with job_loop(Options(scheduler=scheduler).running) as loop:
        with pytest.raises(StorageError, match=refusal):
            loop.check_workers_see(**{place: folder})
        if place == "dest":  # this is how a worker that joins later finds out
            with pytest.raises(StorageError, match=refusal):
                results_of(loop, abs, [0])


def test_the_shard_that_kills_workers_is_named_and_no_other_of_its_batch():
    shards = [Shard.at(number) for number in range(4)]

    def task(shard):
        if shard == shards[1]:
            os._exit(1)

    with (
        own_cluster(1, allowed_failures=0) as address,
        job_loop(Options(scheduler=address).running) as loop,
        pytest.raises(Rp2Error, match=f"^{shards[1].tag}: a worker died"),
    ):
        results_of(loop, task, shards)


def test_a_worker_leaves_the_rest_of_its_batch_once_the_job_has_failed(scheduler, tmp_path):
    import distributed

    def task(item):
        (tmp_path / f"begun-{item}").touch()
        if item == 0:
            while not (tmp_path / "go").exists():
                time.sleep(0.01)
        elif (tmp_path / "begun-0").exists():
            raise UsageError("stop")
        else:
            time.sleep(0.01)

    def states(dask_worker):
        return [one.state for one in dask_worker.state.tasks.values()]

    with distributed.Client(scheduler, set_as_default=False) as client:
        with job_loop(Options(scheduler=scheduler).running) as loop, pytest.raises(UsageError):
            results_of(loop, task, range(10_000))
        wait_until(lambda: any("cancelled" in one for one in client.run(states).values()))
        (tmp_path / "go").touch()
        wait_until(lambda: not any(client.run(states).values()))
    assert not (tmp_path / "begun-1").exists()


@pytest.mark.slow
def test_a_frozen_worker_is_named_and_so_is_the_wait_for_another(tmp_path, caplog):
    def freeze_once(_):
        if not (tmp_path / "frozen").exists():
            (tmp_path / "frozen").touch()
            os.kill(os.getpid(), signal.SIGSTOP)
        return "done"

    with (
        own_cluster(worker_ttl="5s") as address,
        job_loop(Options(scheduler=address).running) as loop,
        worker(address),
    ):
        results = in_thread(results_of, loop, freeze_once, [0])
        wait_until(lambda: re.search("(?s)The worker at tcp://127.*has no worker", caplog.text))
        with worker(address):
            assert results.result(60) == {0: "done"}
