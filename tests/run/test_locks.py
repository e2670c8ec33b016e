"""Locks on a file system that has no flock."""

import re
import subprocess
import sys
from pathlib import Path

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


@pytest.mark.parametrize("code", ["ENOSYS", "ENOLCK"])
def test_after_a_kill_on_another_node_the_lock_to_delete_is_named(host, tmp_path, code):
    def download(node):
        words = ["--source", host.url, "--snapshots=2023-06", "--languages=en"]
        words += ["--partition=head", "--shards=0"]
        return [sys.executable, "-c", ON_A_NODE, node, code, "download", tmp_path, *words]

    host.inject("documents", faults.halfway("stall"))
    with started(download("node-1")) as first:
        wait_until(lambda: host.log or first.poll() is not None)
    told = subprocess.run(download("node-2"), capture_output=True, text=True).stderr
    named = re.search(rf"process {first.pid} on node-1.* delete (\S+)", told)
    assert named, told
    Path(named[1]).unlink()
    assert subprocess.run(download("node-2")).returncode == 0
    assert not Path(named[1]).exists()
