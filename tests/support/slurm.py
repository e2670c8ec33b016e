"""A real Slurm cluster of two nodes, in namespaces from which no route leads out. Needs root."""

import os
import subprocess
import time
from contextlib import contextmanager

from tests.support.running import BIN

NETWORK = "10.88.0."
HOSTS = {"node1": f"{NETWORK}1", "node2": f"{NETWORK}2", "login": f"{NETWORK}9"}
# The site's defaults are the least friendly: a task that ends takes the others with it.
_SETTINGS = """
ClusterName=tests
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/login.pid
SlurmdPidFile={root}/%n.pid
SlurmctldLogFile={root}/login.log
SlurmdLogFile={root}/%n.log
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
ReturnToService=2
KillOnBadExit=1
WaitTime=1
DefMemPerCPU=1000
NodeName=node[1-2] CPUs=4 RealMemory=16000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Cluster:
    """Commands run on the login node. All nodes share the files and one table of processes."""

    def __init__(self, root, first_process):
        self.root, self.local = root, root / "local"  # each node has a `local` of its own
        self._enter = ["nsenter", f"--target={first_process}", "--net", "--mount", "--uts", "--pid"]
        self._settings = {"SLURM_CONF": str(root / "slurm.conf"), "RP2_TEST_NETWORK": NETWORK}

    def run(self, *words, check=True):
        env = os.environ | self._settings | {"PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin"}
        words = [*self._enter, f"--wdns={self.root}", *map(str, words)]
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=240)
        assert not (check and done.returncode), f"{words}\n{done.stdout}{done.stderr}"
        return done.stdout.strip()

    def submit(self, log, *words):
        return self.run("sbatch", "--parsable", f"--output={log}", "--open-mode=append", *words)

    def state(self, job):
        return self.run("squeue", "--noheader", "--states=all", f"--jobs={job}", "--format=%T")

    def wait_until_idle(self):
        eventually(lambda: not self.run("squeue", "--noheader"))
        eventually(lambda: self.run("sinfo", "--noheader", "--format=%D %t") == "2 idle")

    def reset(self):
        self.run("ip", "link", "set", "node2", "up")
        self.run("scancel", "--partition=all")
        self.run("scontrol", "update", "NodeName=node2", "State=RESUME", check=False)
        self.wait_until_idle()

    def _start(self):
        root = self.root
        (root / "slurm.conf").write_text(_SETTINGS.format(root=root))
        hosts = HOSTS | {"localhost": "127.0.0.1"}
        (root / "hosts").write_text("".join(f"{ip} {name}\n" for name, ip in hosts.items()))
        self.local.mkdir()
        self._script(f"""
            hostname login
            mount --bind hosts /etc/hosts
            mkdir -p /run/netns state
            mount -t tmpfs tmpfs /run/netns
            ip link set lo up
            ip link add switch up type bridge
            ip address add {HOSTS["login"]}/24 dev switch
            mungekey --create --keyfile=munge.key
            munged --force --key-file={root}/munge.key --socket={root}/munge.socket \
                --pid-file={root}/munge.pid --log-file={root}/munge.log --seed-file={root}/seed
            slurmctld
        """)
        for node in ("node1", "node2"):
            self._script(f"""
                ip netns add {node}
                ip link add {node} up master switch type veth peer name eth0 netns {node}
                ip -netns {node} address add {HOSTS[node]}/24 dev eth0
                ip -netns {node} link set eth0 up
                ip -netns {node} link set lo up
                nsenter --net=/run/netns/{node} unshare --uts --mount sh -ec \
                    'hostname {node}; mount -t tmpfs tmpfs {self.local}; slurmd'
            """)
        self.wait_until_idle()

    def _script(self, text):
        self.run("sh", "-ec", text)


@contextmanager
def cluster(root):
    # The shell ends with its input, even if the tests are killed, and the kernel then ends every
    # other process in its namespace.
    words = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc"]
    words += ["bash", "-c", "echo; read"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as outer:
        assert outer.stdout.readline(), "namespaces cannot be made: these tests need root"
        shell = int(subprocess.check_output(["pgrep", "--parent", str(outer.pid)]))
        made = Cluster(root, shell)
        made._start()
        yield made


def eventually(condition, seconds=120):
    """Like `wait_until`, for a condition that starts a process each time."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.2)
    return found
