"""`--scheduler slurm`, as far as it needs no Slurm. The rest is in tests/services."""

import os

import pytest

import rp2_utils
from rp2_utils.options.parsed import Options
from rp2_utils.run.allocation import Allocation
from rp2_utils.run.work_folder import BASE_BYTES, spare_bytes
from tests.support.running import rp2, without


@pytest.fixture(autouse=True)
def allocate(monkeypatch):
    """The tests start outside any allocation. Calling this sets the variables of a one-node job."""
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)

    def allocate(**more):
        monkeypatch.setenv("SLURMD_NODENAME", "here")
        for name, value in ({"JOB_ID": 1} | more).items():
            monkeypatch.setenv(f"SLURM_{name}", str(value))

    return allocate


def test_outside_an_allocation_the_refusal_names_the_cure(corpus, out):
    with pytest.raises(rp2_utils.UsageError, match="under sbatch or salloc, or use --workers"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")


def test_under_srun_the_second_copy_of_the_command_is_refused_before_it_takes_the_lock(
    allocate, corpus, out, monkeypatch
):
    allocate(NTASKS=2, PROCID=1)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(rp2_utils.UsageError, match="no srun before it"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")
    assert not out.exists()


@pytest.mark.parametrize("module", ["distributed", "cryptography"])
def test_without_the_extra_the_refusal_names_it(allocate, corpus, tmp_path, out, module):
    allocate()
    done = rp2(
        "export", out, "--source", corpus, "--scheduler=slurm", env=without(module, tmp_path)
    )
    assert (done.returncode, 'pip install "rp2_utils[dask]"' in done.stderr) == (2, True)


def test_without_srun_the_refusal_names_it(allocate, corpus, tmp_path, out, monkeypatch):
    allocate()
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(rp2_utils.UsageError, match="cannot run srun"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")


def test_tasks_and_cpus_are_counted_over_all_nodes(allocate):
    allocate(JOB_NUM_NODES=3, NTASKS_PER_NODE=32, JOB_CPUS_PER_NODE="64(x2),32")
    assert (Allocation.current().tasks, Allocation.current().cpus) == (96, 160)


@pytest.mark.parametrize(
    ("slurm", "said"),
    [
        ({"CPUS_PER_TASK": 8, "JOB_CPUS_PER_NODE": 8}, "1 task(s) for its 8 CPUs"),
        ({"NTASKS": 64, "JOB_CPUS_PER_NODE": 128}, None),
    ],
)
def test_cpus_that_get_no_worker_are_pointed_out(
    allocate, corpus, out, monkeypatch, caplog, slurm, said
):
    allocate(**slurm)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(rp2_utils.UsageError, match="cannot run srun"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")
    assert said in caplog.text if said else "CPUs" not in caplog.text


@pytest.mark.parametrize(
    ("slurm", "memory", "expected"),
    [
        ({}, None, 2 * 10**9),
        ({"MEM_PER_CPU": 512, "CPUS_PER_TASK": 2}, None, 768 << 20),
        ({"MEM_PER_NODE": 65536, "NTASKS": 160, "TASKS_PER_NODE": "64(x2),32"}, None, 768 << 20),
        (
            {"MEM_PER_NODE": 65536, "NTASKS_PER_NODE": 64, "TASKS_PER_NODE": "64(x2)"},
            None,
            768 << 20,
        ),
        ({"MEM_PER_CPU": 1024}, 10**9, 10**9),
    ],
)
def test_memory_is_for_one_worker_and_follows_the_allocation(allocate, slurm, memory, expected):
    allocate(**slurm)
    options = Options(scheduler="slurm", memory=memory, workers=8)
    assert spare_bytes(options) + BASE_BYTES == expected


@pytest.mark.parametrize(("per_cpu", "memory"), [(2048, "100GB"), (100, None)])
def test_more_memory_than_slurm_gives_a_task_is_refused(allocate, corpus, out, per_cpu, memory):
    allocate(MEM_PER_CPU=per_cpu)
    with pytest.raises(rp2_utils.UsageError, match="Raise Slurm's --mem-per-cpu"):
        rp2_utils.build(out, source=corpus, scheduler="slurm", memory=memory)
