"""A run that has ended, or that another has taken over from, writes nothing more."""

import os
import shutil
import signal
import subprocess
import uuid
from dataclasses import replace

import pytest

import rp2_utils
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.ranks import RankShare
from rp2_utils.errors import StorageError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.locate import store_at
from rp2_utils.storage.source import PART_BYTES
from tests.support import corpora
from tests.support.running import command, started, wait_until

ONE_SHARD = corpora.ONLY_PLAIN | {"shards": 0}
# A step that keeps every row, but first waits for a file.
GATE = """
import os, pathlib, time
from rp2_utils import Keep

def gate(row):
    folder = pathlib.Path({folder!r})
    (folder / f"waiting-{{os.getpid()}}").touch()
    while not (folder / "go").exists():
        time.sleep(0.01)
    return True

STEP = Keep(gate, version="1")
"""


class Gate:
    def __init__(self, folder):
        self.folder = folder
        (folder / "gate.py").write_text(GATE.format(folder=str(folder)))

    def command(self, job, dest, *more, **options):
        flags = [f"--{name}={value}" for name, value in options.items()]
        return command(job, dest, f"--step={self.folder}/gate.py:STEP", *flags, *more)

    def waiting(self):
        """Wait for a process to reach the gate, and return its id."""
        wait_until(lambda: any(self.folder.glob("waiting-*")))
        return int(next(self.folder.glob("waiting-*")).name.partition("-")[2])

    def open(self):
        (self.folder / "go").touch()


@pytest.fixture
def gate(tmp_path):
    yield (gate := Gate(tmp_path))
    gate.open()


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.slow)])
def store(request, out):
    if request.param == "folder":
        return store_at(out, Options().network)
    request.getfixturevalue("s3")
    return store_at(f"s3://corpus/z-{uuid.uuid4().hex}", Options().network)


@pytest.fixture
def client(scheduler, store):
    """A client of the cluster, whose workers are told where the bucket is."""
    import distributed

    def point_at(url):
        os.environ["AWS_ENDPOINT_URL"] = url

    with distributed.Client(scheduler, set_as_default=False) as client:
        if url := os.environ.get("AWS_ENDPOINT_URL"):
            client.run(point_at, url)
        yield client


def task_states(client):
    def states(dask_worker):
        return [one.state for one in dask_worker.state.tasks.values()]

    return [state for of_worker in client.run(states).values() for state in of_worker]


def contents(store):
    return {path: fetch_bytes(store, path) for path in store.walk("") if not path.endswith("lock")}


def remove(store):
    for path in list(store.walk("")):
        store.delete(path)
    if os.path.isdir(store.label):
        shutil.rmtree(store.label)


@pytest.mark.parametrize(
    ("store", "job", "is_removed"),
    [
        ("folder", "export", False),
        ("folder", "export", True),
        pytest.param("s3", "export", False, marks=pytest.mark.slow),
        pytest.param("s3", "export", True, marks=pytest.mark.slow),
        pytest.param("folder", "near-dedupe", True, marks=pytest.mark.slow),
        pytest.param("folder", "build", False, marks=pytest.mark.slow),
    ],
    indirect=["store"],
)
def test_a_task_that_outlives_its_driver_writes_nothing(
    scheduler, client, store, gate, corpus, job, is_removed
):
    options = {"source": corpus, "scheduler": scheduler, **ONE_SHARD}
    with started(gate.command(job, store.label, **options)):
        gate.waiting()
    wait_until(lambda: "cancelled" in task_states(client))
    if is_removed:
        remove(store)
    before = {path for path in store.walk("") if not path.endswith(".tmp")}
    gate.open()
    wait_until(lambda: not task_states(client))
    assert {path for path in store.walk("") if not path.endswith(".tmp")} == before
    assert not (is_removed and os.path.exists(store.label))


def test_a_task_that_dask_never_cancels_leaves_the_next_export_alone(
    scheduler, client, store, gate, corpus
):
    options = {"source": corpus, **ONE_SHARD}
    with started(gate.command("export", store.label, scheduler=scheduler, **options)) as driver:
        gate.waiting()
        # To the scheduler, this is like a driver whose machine has died.
        driver.send_signal(signal.SIGSTOP)
        remove(store)
        nothing = rp2_utils.Keep(lambda _: False, name="all")
        assert rp2_utils.export(store.label, steps=nothing, **options).ok
        before = contents(store)
        gate.open()
        wait_until(lambda: "executing" not in task_states(client))
        assert contents(store) == before
    wait_until(lambda: not task_states(client))


def test_new_options_stop_a_run_with_another_world_size(store, gate, corpus):
    options = {"source": corpus, **ONE_SHARD}
    words = gate.command("export", store.label, "--rank=0", "--world-size=2", **options)
    with started(words, stderr=subprocess.PIPE, text=True) as first:
        gate.waiting()
        assert rp2_utils.export(store.label, format="jsonl", **options).ok
        before = contents(store)
        gate.open()
        assert "no longer holds" in first.communicate()[1]
    assert contents(store) == before


def test_a_run_that_has_lost_dest_does_not_blame_the_later_runs_file(store):
    with RankShare().lock(store) as first:
        put_bytes(first, "early", b"first")
        remove(store)
        with RankShare().lock(store) as second:
            put_bytes(second, "file", b"second")
            with pytest.raises(StorageError, match=r"taken it over"):
                Destination(first).check_free("file")
            with pytest.raises(UsageError, match="in the way"):
                Destination(second).check_free("file")


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_run_that_finds_a_file_in_its_way_does_not_take_the_bucket_over(store):
    with RankShare().lock(store) as first, RankShare().lock(store) as second:
        put_bytes(first, "file", b"first")
        with pytest.raises(UsageError, match="in the way"):
            Destination(second).check_free("file")
        put_bytes(first, "file", b"first again")


def test_in_a_bucket_the_later_run_takes_over_once_it_writes(bucket):
    options = Options(anonymous="anonymous" in bucket.options)
    store = store_at(
        bucket.options["source"].replace("v1", f"z-{uuid.uuid4().hex}"), options.network
    )
    with RankShare().lock(store) as first, RankShare().lock(store) as second:
        put_bytes(first, "file", b"first")
        put_bytes(second, "file", b"second")
        with pytest.raises(StorageError, match=f"process {os.getpid()} on .* has taken it over"):
            put_bytes(first, "file", b"first again")
    assert fetch_bytes(store, "file") == b"second"


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_refused_command_does_not_stop_the_run_in_a_bucket(store, corpus):
    rp2_utils.export(store.label, source=corpus, **ONE_SHARD)
    with RankShare().lock(store) as running:
        put_bytes(running, "file", b"before")
        with pytest.raises(UsageError, match="differs in format"):
            rp2_utils.export(store.label, source=corpus, format="jsonl", **ONE_SHARD)
        put_bytes(running, "file", b"after")


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_an_upload_in_parts_stops_if_dest_is_removed_meanwhile(store, s3):
    other = replace(store, connections=2)  # the upload holds the first one's only connection
    s3.server.inject("large", lambda _: remove(other), method="PUT")
    with RankShare().lock(store) as held, pytest.raises(StorageError, match="it was removed"):
        put_bytes(held, "large", bytes(PART_BYTES + 1))
    assert not list(store.walk(""))


def test_a_download_whose_mirror_is_removed_stops_and_does_not_bring_it_back(host, listing, out):
    host.inject("documents", lambda _: shutil.rmtree(out))
    with pytest.raises(StorageError):
        rp2_utils.download(out, source=host.url, listing=listing, connections=1)
    assert not out.exists()
