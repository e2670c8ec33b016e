import contextlib
import os
import resource
import signal
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils.options.parsed import Options
from rp2_utils.run.loop import job_loop
from tests.support import corpora, plain
from tests.support.running import (
    command,
    python,
    rp2,
    started,
    wait_until,
)


def workers_of(process):
    found = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True)
    return list(map(int, found.stdout.split()))


@pytest.mark.parametrize("requests", [4, 25, 26])
def test_an_export_ends_right_though_a_worker_is_killed(host, corpus, listing, tmp_path, requests):
    def kill_one(reply):
        if len(host.log) >= requests and not killed:
            killed.append(workers_of(process)[-1])
            os.kill(killed[0], signal.SIGKILL)

    killed, host.policy = [], lambda *_: kill_one
    words = ["export", tmp_path, "--source", host.url, "--listing", listing, "--workers", 2]
    with started(command(*words)) as process:
        assert process.wait(60) == 0
    assert killed
    assert plain.exported(tmp_path) == plain.rows(corpus)


def test_a_task_that_kills_every_worker_ends_the_job_with_a_cause():
    from rp2_utils.options.parsed import Options
    from rp2_utils.run.loop import job_loop

    with (
        job_loop(Options(workers=2).running) as loop,
        pytest.raises(rp2_utils.Rp2Error, match="worker died"),
    ):
        loop.run(os._exit, [3], print)


@pytest.mark.parametrize("on_dask", [False, True])
def test_a_task_is_sent_once_to_each_worker(request, tmp_path, on_dask):
    from rp2_utils.options.parsed import Options
    from rp2_utils.run.loop import job_loop

    @dataclass
    class Task:
        log: str

        def __setstate__(self, state):
            self.log = state["log"]
            with open(self.log, "a") as file:
                print(os.getpid(), file=file)

        def __call__(self, item):
            time.sleep(0.01)
            return -item

    results = {}
    where = {"scheduler": request.getfixturevalue("scheduler")} if on_dask else {"workers": 2}
    with job_loop(Options(**where).running) as loop:
        loop.run(Task(str(tmp_path / "log")), range(100), results.__setitem__)
    assert results == {item: -item for item in range(100)}
    pids = (tmp_path / "log").read_text().split()
    assert len(pids) == len(set(pids)) <= 2


def test_too_few_file_descriptors_for_the_workers_is_one_of_our_errors(tmp_path):
    def few():
        resource.setrlimit(resource.RLIMIT_NOFILE, (14, 14))

    root = corpora.numbered(tmp_path / "in", [1] * 16)
    done = rp2("export", tmp_path / "out", "--source", root, "--workers", 16, preexec_fn=few)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert "ulimit -n" in done.stderr


COUNT_OPENS = """
import sys, rp2_utils
opens = []
sys.addaudithook(lambda event, args: event == "open" and opens.append(str(args[0])))
options = {"dedupe": "selection", "memory": "300MB", "columns": "doc_id"}
rp2_utils.export(sys.argv[2], source=sys.argv[1], **options)
print(sum(path.endswith(".u64") for path in opens))
"""


@pytest.mark.slow
def test_the_opens_of_comparison_files_grow_in_step_with_the_shards(tmp_path):
    import gzip

    line = b'{"url":"","raw_content":"","digest":"%d"}\n'
    opens = []
    for count in (70, 280):
        for number in range(count):
            path = tmp_path / f"{count}/documents/2023-06/{number:04d}/en_tail.json.gz"
            path.parent.mkdir(parents=True)
            digests = range(number * 2900, number * 2900 + 3000)
            path.write_bytes(gzip.compress(b"".join(line % digest for digest in digests), 1))
        opens.append(int(python(COUNT_OPENS, tmp_path / str(count), tmp_path / f"out{count}")))
    assert opens[1] < 5 * opens[0]


def step_file(folder, body):
    code = "import ctypes, os, re, time, rp2_utils\ndef step(row):\n"
    code += "".join(f"    {line}\n" for line in body.splitlines())
    (folder / "rules.py").write_text(code + "STEP = rp2_utils.Keep(step)")
    return f"{folder}/rules.py:STEP"


def is_alive(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


FORKS_AND_DIES = """if not os.path.exists("{note}") and "2023-06/0000/en_head" in row["doc_id"]:
    child = ctypes.CDLL(None).fork()
    if not child:
        ctypes.CDLL(None).sleep(100)
    with open("{note}", "w") as note:
        note.write(str(child))
    os.kill(os.getpid(), 9)
return True"""


def test_a_worker_that_dies_is_replaced_and_the_child_of_its_step_ends(corpus, tmp_path):
    step = step_file(tmp_path, FORKS_AND_DIES.format(note=tmp_path / "child"))
    words = ["export", tmp_path / "out", "--source", corpus, "--workers=2", "--step", step]
    with started(command(*words)) as process:
        assert process.wait(45) == 0
    assert plain.exported(tmp_path / "out") == plain.rows(corpus)
    assert not is_alive((tmp_path / "child").read_text())


def test_workers_that_are_stuck_in_a_regular_expression_end_with_their_parent(corpus, tmp_path):
    body = f'open(f"{tmp_path}/stuck-{{os.getpid()}}", "w")\nre.match("(a+)+b", "a" * 31)'
    words = ["export", tmp_path / "out", "--source", corpus, "--workers=2"]
    with started(command(*words, "--step", step_file(tmp_path, body))) as process:
        wait_until(lambda: len(list(tmp_path.glob("stuck-*"))) == 2)
        workers = workers_of(process)
        time.sleep(0.2)
    wait_until(lambda: not any(map(is_alive, workers)), seconds=10)


def test_a_step_that_crashes_the_interpreter_is_blamed_with_its_shard(corpus, tmp_path):
    body = f'return "{corpora.PLAIN}" not in row["doc_id"] or ctypes.string_at(0)'
    with pytest.raises(rp2_utils.Rp2Error, match=f"^{corpora.PLAIN}: .*Segmentation.*a step"):
        rp2_utils.export(
            tmp_path / "out", source=corpus, workers=2, steps=step_file(tmp_path, body)
        )


def threads_of_libraries(_):
    import numba
    import polars
    import pyarrow

    counts = {"polars": polars.thread_pool_size(), "pyarrow": pyarrow.cpu_count()}
    counts["numba"] = numba.config.NUMBA_NUM_THREADS
    return counts | {name: os.environ.get(f"{name}_NUM_THREADS") for name in ("RAYON", "OPENBLAS")}


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, {}),
        ({"POLARS_MAX_THREADS": "3", "OMP_NUM_THREADS": "5"}, {"polars": 3, "pyarrow": 5}),
    ],
)
def test_workers_share_the_cores_unless_the_user_has_set_their_threads(monkeypatch, own, expected):
    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    found = {}
    with job_loop(Options(workers=2 * os.cpu_count()).running) as loop:
        loop.run(threads_of_libraries, [0], lambda _, counts: found.update(counts))
    # OpenBLAS follows the user's OMP_NUM_THREADS only while its own variable is not set.
    shared = {"polars": 1, "pyarrow": 1, "numba": 1, "RAYON": "1", "OPENBLAS": None if own else "1"}
    assert found == shared | expected


def test_workers_run_without_the_calls_that_macos_lacks(corpus, out):
    code = """if True:
        import os, sys, rp2_utils
        del os.waitid, os.sched_getaffinity
        import polars, pyarrow.parquet
        sys.platform = "darwin"
        rp2_utils.export(sys.argv[1], source=sys.argv[2], workers=2)
    """
    python(code, out, corpus)
    assert plain.exported(out) == plain.rows(corpus)
