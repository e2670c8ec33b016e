"""`--scheduler slurm`, as far as it needs no Slurm. The rest is in tests/services."""

import os
import re
from shutil import which

import pytest

import rp2_utils
from rp2_utils.options.parsed import Options
from rp2_utils.run.allocation import Allocation
from rp2_utils.run.memory import BASE_BYTES, spare_bytes
from tests.support.running import rp2, without

# The lines of `scontrol --details show job` that we read, in the form of Slurm 22.05.
JOB = """JobId={id} JobName=wrap
   NumNodes=2 NumCPUs=8 NumTasks={tasks} CPUs/Task={cpus_per_task} ReqB:S:C:T=0:0:*:*
   Socks/Node=* NtasksPerN:B:S:C={per_node}:0:*:* CoreSpec=*
{nodes}
   MinCPUsNode=1 MinMemory{asked} MinTmpDiskNode=0
"""
SCONTROL = """#!/bin/sh
if [ "$2" = hostnames ]; then echo "$3" | {tr} , '\\n'; else {cat} "$0.job"; fi
"""


@pytest.fixture(autouse=True)
def allocate(monkeypatch, tmp_path):
    """The tests start outside any allocation. Calling this makes one up, with an scontrol alone.

    Each of `nodes` is some names, their CPUs' ids and their memory in MiB.
    """
    for name in [name for name in os.environ if name.startswith("SLURM")]:
        monkeypatch.delenv(name)

    def allocate(*nodes, tasks=1, cpus_per_task=1, per_node=0, asked="Node=0", gres="", **more):
        lines = [
            f"     Nodes={names} CPU_IDs={ids} Mem={size} GRES={gres}"
            for names, ids, size in nodes or [("here", "0", 0)]
        ]
        fields = {"cpus_per_task": cpus_per_task, "per_node": per_node, "asked": asked}
        # An array's last task is shown with all the others.
        other = JOB.format(id=12, tasks=99, nodes="     Nodes=x CPU_IDs=0 Mem=1 GRES=", **fields)
        job = JOB.format(id=1, tasks=tasks, nodes="\n".join(lines), **fields)
        (folder := tmp_path / "bin").mkdir()
        (folder / "scontrol.job").write_text(other + job)
        (folder / "scontrol").write_text(SCONTROL.format(tr=which("tr"), cat=which("cat")))
        (folder / "scontrol").chmod(0o755)
        monkeypatch.setenv("PATH", str(folder))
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


def test_without_slurms_programs_the_refusal_names_them(allocate, corpus, out, monkeypatch):
    allocate()
    with pytest.raises(rp2_utils.UsageError, match="cannot run srun"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")
    monkeypatch.setenv("PATH", "")
    with pytest.raises(rp2_utils.UsageError, match="cannot run scontrol"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")


@pytest.mark.parametrize(
    ("nodes", "job", "memory", "workers"),
    [
        ([("a,b", "0-63", 0), ("c", "0-15,32-47", 0)], {"tasks": 160}, None, [64, 64, 32]),
        ([("a,b", "0-63", 0)], {"tasks": 5}, None, [3, 2]),
        ([("a", "0-7", 0), ("b", "0-3", 0)], {"tasks": 3, "cpus_per_task": 4}, None, [2, 1]),
        ([("a,b", "0-63", 0)], {"tasks": "N/A", "per_node": 8}, None, [8, 8]),
        # A task that has its node to itself uses all the CPUs that the memory allows.
        ([("a", "0-63", 0), ("b", "0-31", 0)], {"tasks": 2}, None, [64, 32]),
        ([("a,b", "0-63", 4096)], {"tasks": 2}, None, [4, 4]),
        ([("a,b", "0-63", 4096)], {"tasks": 2}, 3 * 10**9, [1, 1]),
        ([("a,b", "0-63", 0)], {"tasks": 2, "gres": "gpu:a100:1(IDX:0)"}, None, [1, 1]),
        # One node has been lost.
        ([("a", "0-63", 0)], {"tasks": 8, "JOB_CPUS_PER_NODE": "64(x2)"}, None, [4]),
        ([("a", "0-2", 0)], {"tasks": 4, "JOB_CPUS_PER_NODE": "3,1"}, None, [3]),
        ([("a,b", "0-3", 0)], {"tasks": 3, "JOB_CPUS_PER_NODE": "4(x2),2"}, None, [4, 4]),
    ],
)
def test_the_workers_fit_the_nodes_that_the_job_has(allocate, nodes, job, memory, workers):
    allocate(*nodes, **job)
    allocation = Allocation.current()
    assert [allocation.workers_on(node, memory) for node in allocation.nodes] == workers


@pytest.mark.parametrize(
    ("size", "tasks", "said"),
    [
        (0, 2, r"2 worker\(s\) for its 8 CPUs.* a task for each core"),
        (2048, 1, r"2 worker\(s\) for its 8 CPUs.* more memory"),
        (0, 1, None),
        (0, 4, None),
    ],
)
def test_cpus_that_get_no_worker_are_pointed_out(allocate, corpus, out, caplog, size, tasks, said):
    allocate(("here", "0-7", size), tasks=tasks)
    with pytest.raises(rp2_utils.UsageError, match="cannot run srun"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")
    assert re.search(said, caplog.text) if said else "CPUs" not in caplog.text


@pytest.mark.parametrize(
    ("nodes", "job", "memory", "expected"),
    [
        ([], {}, None, 2 * 10**9),
        ([("a", "0-3", 2048)], {"tasks": 2, "cpus_per_task": 2}, None, 768 << 20),
        ([("a,b", "0-63", 65536), ("c", "0-31", 65536)], {"tasks": 160}, None, 768 << 20),
        ([("a", "0", 1024)], {}, 10**9, 10**9),
        # The command keeps 2 GB of its own node, or half of a small one.
        ([("here,b", "0-63", 4096)], {"tasks": 2}, None, ((4096 << 20) - 2 * 10**9) // 4),
        ([("here", "0", 1024)], {}, None, 512 << 20),
        ([("a,b", "0-63", 4096)], {"tasks": 2}, 4 * 10**9, 4 * 10**9),
        ([("a", "0-1", 0)], {"tasks": 2, "asked": "Node=2G"}, None, 768 << 20),
        ([("a", "0-1", 0)], {"tasks": 2, "asked": "CPU=1024M", "MEM_PER_NODE": 1}, None, 768 << 20),
    ],
)
def test_memory_is_for_one_worker_and_follows_the_allocation(
    allocate, nodes, job, memory, expected
):
    allocate(*nodes, **job)
    options = Options(scheduler="slurm", memory=memory, workers=8)
    assert spare_bytes(options.running) + BASE_BYTES == expected


@pytest.mark.parametrize(("size", "memory"), [(2048, "100GB"), (100, None)])
def test_more_memory_than_slurm_gives_a_task_is_refused(allocate, corpus, out, size, memory):
    allocate(("here", "0", size))
    with pytest.raises(rp2_utils.UsageError, match="Raise Slurm's --mem or --mem-per-cpu"):
        rp2_utils.build(out, source=corpus, scheduler="slurm", memory=memory)


@pytest.mark.parametrize(
    ("gres", "kept"),
    [
        ("", []),
        ("gpu:2(IDX:0-1)", ["GPU_BIND"]),
        ("gpu:2(IDX:0-1)\n   TresPerTask=gres:gpu:1", ["GPU_BIND", "GPUS_PER_TASK"]),
    ],
)
def test_srun_gets_the_sites_settings_and_the_jobs_own_gpus(
    allocate, corpus, out, tmp_path, gres, kept
):
    given = ["CONF", "HET_SIZE", "GPUS_PER_NODE", "THREADS_PER_CORE", "GPU_BIND", "GPUS_PER_TASK"]
    allocate(("here", "0", 0), gres=gres, **dict.fromkeys(given, 1))
    (srun := tmp_path / "bin/srun").write_text('#!/bin/sh\nexport -p > "$0.env"\n')
    srun.chmod(0o755)
    with pytest.raises(rp2_utils.Rp2Error, match="no worker started"):
        rp2_utils.export(out, source=corpus, scheduler="slurm")
    found = re.findall(r"^export SLURM_(\w+)=", srun.with_suffix(".env").read_text(), re.M)
    assert set(found) == {"CONF", "JOB_ID", *kept}
