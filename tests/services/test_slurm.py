"""Jobs on a real Slurm cluster of two nodes. `make test-services` runs this, as root."""

import random
import re
import shlex
import shutil
import sys

import pytest

from tests.support import classifiers, corpora, plain, slurm
from tests.support.isolation import ROOT
from tests.support.running import rp2
from tests.support.slurm import eventually
from tools import made_up

SHARDS = 32
JOBS = {
    "export": ["--dedupe"],
    "near-dedupe": [],
    "build": ["--tokenizer=bytes", "--validation=10%", "--file-size=20kB"],
}
# A step that keeps every row. It notes who begins each shard, and while the file `shut-N` exists,
# it stops each worker at its Nth shard.
GATE = """
import os, pathlib, socket, time
from rp2_utils import Keep

def gate(row):
    if row["doc_id"].endswith("/0") and "GATE" in os.environ:
        folder, me = pathlib.Path(os.environ["GATE"]), f"{socket.gethostname()} {os.getpid()}"
        with open(folder / "begun", "a") as log:
            print(me, file=log)
        count = (folder / "begun").read_text().splitlines().count(me)
        while (folder / f"shut-{count}").exists():
            (folder / f"waiting {me}").touch()
            time.sleep(0.1)
    return True

STEPS = [Keep(gate)]
"""


class Gate:
    def __init__(self, folder):
        self.folder = folder

    def shut(self, at):
        """Stop each worker at its shard of this count."""
        (self.folder / f"shut-{at}").touch()

    def open(self):
        for path in self.folder.glob("shut-*"):
            path.unlink()

    def forget(self):
        for path in (*self.folder.glob("waiting *"), self.folder / "begun"):
            path.unlink()

    def waiting(self, count):
        """Wait for this many workers to have stopped. Returns each one's host and process id."""
        eventually(lambda: len(list(self.folder.glob("waiting *"))) >= count)
        return sorted(tuple(path.name.split()[1:]) for path in self.folder.glob("waiting *"))

    def begun(self):
        """The host of each shard that was begun."""
        return (self.folder / "begun").read_text().split()[::2]


@pytest.fixture(scope="module")
def running_cluster(tmp_path_factory):
    with slurm.cluster(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster, log):
    running_cluster.reset()
    yield running_cluster
    print(log.read_text())  # pytest shows it after a failure


@pytest.fixture
def log(tmp_path):
    (tmp_path / "log").touch()
    return tmp_path / "log"


@pytest.fixture
def gate(tmp_path, monkeypatch):
    monkeypatch.setenv("GATE", str(tmp_path))
    return Gate(tmp_path)


@pytest.fixture(scope="module")
def reading(tmp_path_factory):
    """The flags that read a mirror with copies and near-copies across its shards."""
    root, rng = tmp_path_factory.mktemp("input"), random.Random(1)
    common = [corpora.text(rng, 90) for _ in range(20)]
    texts = {
        f"2023-06/{number:04d}/en_head": [
            *(corpora.text(rng) for _ in range(3)),
            rng.choice(common),
            f"{rng.choice(common)} {number}",
        ]
        for number in range(SHARDS)
    }
    made_up.write_corpus(root / "mirror", texts)
    (root / "gate.py").write_text(GATE)
    return [f"--source={root}/mirror", f"--step={root}/gate.py:STEPS"]


@pytest.fixture(scope="module")
def on_one_machine(reading, tmp_path_factory):
    root = tmp_path_factory.mktemp("expected")
    for job, flags in JOBS.items():
        assert (done := rp2(job, root / job, *reading, *flags)).returncode == 0, done.stderr
    return {job: plain.files(root / job) for job in JOBS}


def on_slurm(*words):
    return shlex.join(["rp2", *map(str, words), "--scheduler=slurm"])


def ended(cluster, job):
    eventually(lambda: not cluster.run("squeue", "--noheader"))
    return cluster.state(job)


def test_two_nodes_give_the_bytes_of_one_machine(cluster, reading, on_one_machine, tmp_path, log):
    lines = [on_slurm(job, tmp_path / job, *reading, *flags) for job, flags in JOBS.items()]
    lines.append(on_slurm("verify", tmp_path / "build"))
    job = cluster.submit(log, "--nodes=2", "--wrap", " && ".join(lines))
    assert ended(cluster, job) == "COMPLETED"
    assert {job: plain.files(tmp_path / job) for job in JOBS} == on_one_machine
    assert not re.search("srun|Traceback|distributed|Warning", log.read_text())


def test_a_scored_pool_and_its_copies_have_the_bytes_of_one_machine(cluster, corpus, tmp_path, log):
    texts = [row["raw_content"] for row in plain.rows(corpus)]
    model = classifiers.train(tmp_path / "model.bin", [(len(text) % 2, text) for text in texts])

    def jobs(root):
        scoring = ["--languages=en", "--within=snapshot", f"--score=quality={model}:1"]
        yield "near-dedupe", root / "pool", f"--source={corpus}", *scoring
        repeating = ["--tokenizer=bytes", "--copies=quality=40%:1,80%:3"]
        yield "build", root / "build", f"--source={root}/pool", *repeating

    lines = [on_slurm(*words) for words in jobs(tmp_path / "slurm")]
    job = cluster.submit(log, "--nodes=2", "--wrap", " && ".join(lines))
    assert ended(cluster, job) == "COMPLETED"
    assert [rp2(*words).returncode for words in jobs(tmp_path / "alone")] == [0, 0]
    for name in ("pool", "build"):
        assert plain.files(tmp_path / "slurm" / name) == plain.files(tmp_path / "alone" / name)


@pytest.mark.parametrize("name", JOBS)
def test_so_they_do_after_a_killed_worker_a_new_submission_and_a_lost_node(
    cluster, reading, on_one_machine, gate, out, log, name
):
    words = [out, *reading, *JOBS[name]]
    script = ["--no-kill", "--wrap", on_slurm(name, *words)]
    if name == "build":
        script = [ROOT / "examples/build.sbatch", *words]

    def submit():
        return cluster.submit(log, "--nodes=2", "--ntasks-per-node=1", *script)

    gate.shut(at=1)
    job = submit()
    cluster.run("kill", "-9", dict(gate.waiting(2))["node2"])
    assert [host for host, _ in gate.waiting(3)] == ["node1", "node2", "node2"]
    eventually(lambda: "a worker on node2 ended by signal: Killed" in log.read_text())

    # Past the first batch, so that some work has been recorded.
    gate.forget()
    gate.shut(at=10)
    (gate.folder / "shut-1").unlink()
    gate.waiting(1)
    eventually(lambda: any("en_head" in str(path) for path in out.glob(".rp2/**/*.json")))
    cluster.run("scancel", job)
    assert ended(cluster, job) == "CANCELLED"

    gate.forget()
    gate.open()
    gate.shut(at=1)
    job = submit()
    gate.waiting(2)
    cluster.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    eventually(lambda: "node2" not in cluster.run("squeue", "--noheader", "--format=%N"))
    gate.open()
    assert ended(cluster, job) == "COMPLETED"
    assert plain.files(out) == on_one_machine[name]
    assert gate.begun().count("node1") < SHARDS


def test_the_example_array_gives_the_bytes_of_one_machine(
    cluster, reading, on_one_machine, out, log
):
    script = [ROOT / "examples/export.sbatch", out, *reading, *JOBS["export"]]
    job = cluster.submit(log, "--array=1-3", "--cpus-per-task=2", *script)
    assert ended(cluster, job).split() == ["COMPLETED"] * 3
    assert plain.files(out) == on_one_machine["export"]


# Tries each address with no TLS, with TLS and no key, and with the keys of another job.
STRANGER = """
import asyncio, ssl, sys
from distributed import Security, rpc

async def main():
    other = Security.temporary().get_connection_args("client")["ssl_context"]
    keyless = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for context in (other, keyless):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE

    async def attempt(address, context):
        scheme, how = ("tls", {"ssl_context": context}) if context else ("tcp", {})
        try:
            async with rpc(f"{scheme}://{address}", connection_args=how, timeout=2) as server:
                await server.identity()
            print("connected")
        except OSError:
            print("refused")

    ways = (None, keyless, other)
    await asyncio.gather(*(attempt(one, way) for one in sys.argv[1:] for way in ways))

asyncio.run(main())
"""


def test_a_stranger_cannot_connect_and_nothing_outlives_a_killed_driver(
    cluster, reading, gate, out, log
):
    def processes():
        listed = cluster.run("ps", "-ww", "-e", "-o", "pid=,stat=,comm=,args=").splitlines()
        found = [line.split(None, 3) for line in listed]
        return [one for one in found if re.match("python|rp2|srun", one[2]) and one[1][0] != "Z"]

    gate.shut(at=1)
    script = f"{on_slurm('export', out, *reading)}; sleep 600"
    job = cluster.submit(log, "--nodes=2", "--ntasks=3", "--wrap", script)
    assert {host for host, _ in gate.waiting(3)} == {"node1", "node2"}

    addresses = []
    for node in ("node1", "node2"):
        ports = cluster.run("ip", "netns", "exec", node, "ss", "-Hltnp").splitlines()
        addresses += [line.split()[3] for line in ports if re.search('"(python|rp2)', line)]
    assert len(addresses) == 4  # one for the scheduler and each worker, so none for HTTP
    assert cluster.run(sys.executable, "-c", STRANGER, *addresses).split() == ["refused"] * 12
    shown = cluster.run("sh", "-c", "ps -eww e; scontrol show job; scontrol show step")
    assert "rp2-workers" in shown and "PRIVATE KEY" not in shown

    (driver,) = [one[0] for one in processes() if one[2] == "rp2"]
    cluster.run("kill", "-9", driver)
    eventually(lambda: not processes())
    eventually(lambda: "rp2-workers" not in cluster.run("squeue", "--steps"))
    assert cluster.state(job) == "RUNNING"


def test_a_folder_that_one_node_lacks_is_refused_and_nothing_outlives_the_command(
    cluster, reading, gate, log
):
    gate.shut(at=1)  # so that node1 cannot finish the job alone
    line = on_slurm("build", cluster.local / "out", *reading)
    job = cluster.submit(log, "--nodes=2", "--wrap", f"{line}; ps -e -o comm; echo end; sleep 600")
    eventually(lambda: log.read_text().endswith("end\n"))
    assert f"the worker on node2 does not see DEST, {cluster.local}/out" in log.read_text()
    assert not re.search("^(python|srun)", log.read_text(), re.M)
    assert cluster.state(job) == "RUNNING"


def test_if_no_worker_starts_the_error_has_what_srun_said(cluster, reading, out, tmp_path, log):
    (tmp_path / "srun").write_text(f'#!/bin/sh\nexec {shutil.which("srun")} --gres=absent:1 "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    line = f"PATH={tmp_path}:$PATH {on_slurm('export', out, *reading)}"
    assert ended(cluster, cluster.submit(log, "--nodes=2", "--wrap", line)) == "FAILED"
    error = log.read_text().partition("rp2: error: ")[2]
    assert "no worker started" in error and "srun: error: " in error


def test_if_all_workers_are_lost_the_job_says_so_and_a_requeue_finishes_it(
    cluster, reading, on_one_machine, gate, out, log
):
    gate.shut(at=1)
    line = on_slurm("export", out, *reading, *JOBS["export"])
    job = cluster.submit(log, "--nodes=2", "--requeue", "--wrap", line)
    gate.waiting(2)
    cluster.run("scancel", "--signal=KILL", f"{job}.0")
    assert ended(cluster, job) == "FAILED"
    assert "rp2: error: scheduler slurm: all workers have ended" in log.read_text()
    gate.open()
    cluster.run("scontrol", "requeue", job)
    # Slurm refuses to start a job again within the second in which it ended.
    cluster.run("scontrol", "update", f"JobId={job}", "StartTime=now+2")
    assert ended(cluster, job) == "COMPLETED"
    assert plain.files(out) == on_one_machine["export"]


@pytest.mark.parametrize(
    ("inherited", "asked"),
    [("SLURM_MEM_PER_CPU=100", "--mem=4G"), ("SLURM_MEM_PER_NODE=100", "--mem-per-cpu=4G")],
)
def test_the_variables_of_the_job_that_submitted_this_one_do_not_count(
    cluster, reading, on_one_machine, out, log, inherited, asked
):
    line = on_slurm("near-dedupe", out, *reading, "--memory=3GB")
    words = ["sbatch", "--parsable", f"--output={log}", "--nodes=2", asked, "--wrap", line]
    others = ["NTASKS=7", "HET_SIZE=2", "GPUS_PER_NODE=1", "THREADS_PER_CORE=2"]
    job = cluster.run("env", inherited, *(f"SLURM_{one}" for one in others), *words)
    assert ended(cluster, job) == "COMPLETED"
    assert plain.files(out) == on_one_machine["near-dedupe"]


@pytest.mark.parametrize(
    ("asked", "memory", "hosts"),
    [
        ("--nodes=2 --exclusive --mem=4G", ["--memory=3GB"], ["node1", "node2"]),
        ("--nodes=2 --exclusive --mem=2G", [], ["node1", "node1", "node2", "node2"]),
        ("--ntasks=1 --cpus-per-task=3", [], ["node1"] * 3),
        ("--nodes=2 --ntasks=3 --cpus-per-task=2", [], ["node1", "node1", "node2"]),
    ],
)
def test_workers_fill_the_cpus_as_far_as_memory_allows_and_share_them(
    cluster, reading, gate, out, log, asked, memory, hosts
):
    gate.shut(at=1)
    line = on_slurm("near-dedupe", out, *reading, *memory)
    job = cluster.submit(log, *asked.split(), "--wrap", f"RAYON_NUM_THREADS=9 {line}")
    waiting = gate.waiting(len(hosts))
    assert [host for host, _ in waiting] == hosts
    environment = cluster.run("cat", f"/proc/{waiting[0][1]}/environ").split("\0")
    assert "RAYON_NUM_THREADS=9" in environment
    assert any(re.fullmatch("OMP_NUM_THREADS=[1-4]", one) for one in environment)
    gate.open()
    assert ended(cluster, job) == "COMPLETED"
    assert len(set((gate.folder / "begun").read_text().splitlines())) == len(hosts)


def test_a_heterogeneous_job_is_refused(cluster, reading, out, tmp_path, log):
    (tmp_path / "job").write_text(f"#!/bin/sh\n{on_slurm('export', out, *reading)}\n")
    cluster.submit(log, "--ntasks=1", ":", "--ntasks=2", tmp_path / "job")
    eventually(lambda: not cluster.run("squeue", "--noheader"))
    assert re.search("rp2: error: .* is heterogeneous.* one component", log.read_text())
    assert not plain.files(out)


@pytest.mark.parametrize("slurm_knows", [True, False])
def test_a_job_that_lost_a_node_before_the_command_runs_on_the_rest(
    cluster, reading, on_one_machine, gate, out, tmp_path, log, slurm_knows
):
    line = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.1; done; "
    line += on_slurm("export", out, *reading, *JOBS["export"])
    job = cluster.submit(log, "--nodes=2", "--ntasks-per-node=2", "--no-kill", "--wrap", line)
    eventually(lambda: "ready" in log.read_text())
    if slurm_knows:
        cluster.run("scontrol", "update", "NodeName=node2", "State=DOWN", "Reason=test")
    else:
        cluster.run("ip", "link", "set", "node2", "down")
    gate.shut(at=1)
    (tmp_path / "go").touch()
    eventually(lambda: slurm_knows or "the workers start again on the 1 left" in log.read_text())
    gate.open()
    eventually(lambda: cluster.state(job) != "RUNNING")
    cluster.run("ip", "link", "set", "node2", "up")
    assert ended(cluster, job) == "COMPLETED"
    assert plain.files(out) == on_one_machine["export"]


def test_a_frozen_worker_is_replaced_and_one_that_is_cut_off_ends(
    cluster, reading, on_one_machine, gate, out, log
):
    gate.shut(at=1)
    line = on_slurm("export", out, *reading, *JOBS["export"])
    line = f"DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL=10s {line}"
    job = cluster.submit(log, "--nodes=2", "--no-kill", "--wrap", line)
    workers = dict(gate.waiting(2))
    cluster.run("kill", "-STOP", workers["node1"])
    cluster.run("ip", "link", "set", "node2", "down")
    eventually(lambda: not cluster.run("ps", "-o", "pid=", *workers.values(), check=False))
    eventually(lambda: "on node1 was frozen or cut off for 10 s, and is being" in log.read_text())
    eventually(lambda: re.search(f"worker at tls://{slurm.HOSTS['node2']}", log.read_text()))
    cluster.run("ip", "link", "set", "node2", "up")
    gate.open()
    assert ended(cluster, job) == "COMPLETED"
    assert plain.files(out) == on_one_machine["export"]


def test_a_scheduler_that_cannot_start_is_one_of_our_errors(cluster, reading, out, tmp_path, log):
    wrong = f"{slurm.NETWORK}77"
    hosts = (cluster.root / "hosts").read_text().replace(f"{slurm.HOSTS['node1']} ", f"{wrong} ")
    (tmp_path / "hosts").write_text(hosts)
    line = f"mount --bind {tmp_path}/hosts /etc/hosts; {on_slurm('export', out, *reading)}"
    job = cluster.submit(log, "--nodes=2", "--wrap", f"unshare --mount sh -c {shlex.quote(line)}")
    assert ended(cluster, job) == "FAILED"
    assert f"rp2: error: scheduler slurm: the scheduler cannot start on {wrong}" in log.read_text()
    assert "Traceback" not in log.read_text()
