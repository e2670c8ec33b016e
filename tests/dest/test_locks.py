"""Locks on a file system that has no flock."""

import subprocess
import sys

import pytest

from tests.support import faults
from tests.support.running import started, wait_until

# `rp2`, on the machine that the first argument names, where flock fails with the second.
ON_A_NODE = """
import errno, fcntl, socket, sys

def flock(*_):
    raise OSError(code, "no flock")

name, code = sys.argv.pop(1), getattr(errno, sys.argv.pop(1))
fcntl.flock, socket.gethostname = flock, lambda: name
from rp2_utils.cli.main import main
sys.exit(main())
"""


def download(host, dest, node, code="ENOSYS"):
    words = ["--source", host.url, "--snapshots=2023-06", "--languages=en"]
    words += ["--partition=head", "--shards=0"]
    return [sys.executable, "-c", ON_A_NODE, node, code, "download", dest, *words]


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK"])
def test_a_second_run_is_told_of_a_live_one_on_another_node(host, out, code):
    host.inject("documents", faults.halfway("stall"))
    with started(download(host, out, "node-1", code)) as first:
        wait_until(lambda: host.log or first.poll() is not None)
        told = subprocess.run(download(host, out, "node-2", code), capture_output=True, text=True)
    assert f"being written by process {first.pid} on node-1. Wait" in told.stderr


@pytest.mark.slow
def test_after_a_kill_on_another_node_the_same_command_continues(host, out):
    host.inject("documents", faults.halfway("stall"))
    with started(download(host, out, "node-1")) as first:
        wait_until(lambda: host.log or first.poll() is not None)
    second = subprocess.run(download(host, out, "node-2"), capture_output=True, text=True)
    assert (second.returncode, "seems to have died" in second.stderr) == (0, True), second.stderr
    assert not list(out.rglob("pulse"))
