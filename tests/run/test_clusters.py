import os
import signal
import subprocess

import pytest

import rp2_utils
from tests.support import faults, plain
from tests.support.builds import manifest
from tests.support.corpora import SHARD
from tests.support.isolation import ROOT
from tests.support.running import BIN, command, free_port, listening, started, wait_until
from tests.support.server import Server


def test_three_slurm_ranks_equal_a_local_run_and_say_what_is_outstanding(corpus, tmp_path, out):
    def rank(number):
        slurm = {"ARRAY_TASK_ID": number + 1, "ARRAY_TASK_MIN": 1, "ARRAY_TASK_COUNT": 3}
        slurm["CPUS_PER_TASK"] = 1
        env = os.environ | {f"SLURM_{name}": str(value) for name, value in slurm.items()}
        env["PATH"] = f"{BIN}:{env['PATH']}"
        return started(
            ["bash", ROOT / "examples/export.sbatch", out, "--source", corpus, "--dedupe"], env=env
        )

    with rank(1) as process:
        assert process.wait() == 0
    assert (manifest(out)["shards"]["outstanding"], manifest(out)["outstanding"]["ranks"]) == (
        7,
        [0, 2],
    )
    assert "7 are outstanding" in (out / "README.md").read_text()
    with rank(0) as a, rank(2) as b:
        assert (a.wait(), b.wait()) == (0, 0)
    rp2_utils.export(tmp_path / "local", source=corpus, dedupe=True)
    assert plain.files(out) == plain.files(tmp_path / "local")


@pytest.mark.slow
def test_dask_gives_the_local_results_though_a_worker_is_killed(corpus, listing, tmp_path):
    import distributed

    how = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        distributed.LocalCluster(
            n_workers=2, processes=True, scheduler_kwargs={"dashboard": False}, **how
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        Server(corpus) as host,
    ):
        options, dask = (
            {"source": host.url, "listing": listing},
            {"scheduler": cluster.scheduler_address},
        )
        pids = list(client.run(os.getpid).values())
        host.inject(
            SHARD.path("duplicates"), lambda _: [os.kill(pid, signal.SIGKILL) for pid in pids]
        )
        for job in (rp2_utils.export, rp2_utils.near_dedupe):
            there, here = tmp_path / f"dask-{job.__name__}", tmp_path / job.__name__
            job(there, **options, **dask)
            job(here, **options)
            assert plain.files(there) == plain.files(here)
            assert rp2_utils.verify(there, **dask).ok
        assert not set(pids) & set(client.run(os.getpid).values())
        assert rp2_utils.stats(**options, **dask) == rp2_utils.stats(**options)
        assert rp2_utils.verify(corpus, **dask) == rp2_utils.verify(corpus, workers=1)
        host.inject(SHARD.path("documents"), faults.status(403))
        with pytest.raises(rp2_utils.AccessError, match="403"):
            rp2_utils.export(tmp_path / "refused", **options, **dask)


def test_a_lost_dask_scheduler_is_one_of_our_errors(host, listing, tmp_path):
    port, here = free_port(), ["--host", "127.0.0.1", "--no-dashboard"]
    here += ["--dashboard-address", "127.0.0.1:0"]
    address = f"tcp://127.0.0.1:{port}"
    host.policy = lambda *_: faults.halfway("stall")
    with started([BIN / "dask", "scheduler", "--port", port, *here]) as scheduler:
        wait_until(lambda: listening(port))
        words = ["export", tmp_path, "--source", host.url, "--listing", listing]
        with (
            started([BIN / "dask", "worker", address, "--no-nanny", *here]),
            started(command(*words, "--scheduler", address), stderr=subprocess.PIPE) as job,
        ):
            wait_until(lambda: host.log)
            scheduler.kill()
            errors = job.communicate(timeout=90)[1].decode()
    assert (job.returncode, "Traceback" in errors) == (1, False), errors
    assert "scheduler" in errors.splitlines()[-1]
