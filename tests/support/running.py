"""Running the product as users do."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import rp2_utils
from tests.support import plain

BIN = Path(sys.executable).parent


def command(*words):
    return [str(BIN / "rp2"), *map(str, words)]


def rp2(*words, **how):
    return subprocess.run(command(*words), capture_output=True, text=True, timeout=120, **how)


def python(code, *args, **how):
    words = [sys.executable, "-c", code, *map(str, args)]
    done = subprocess.run(words, capture_output=True, text=True, timeout=240, **how)
    assert done.returncode == 0, done.stderr
    return done.stdout


def without(module, folder):
    """An environment for a process in which this module cannot be imported."""
    (folder / f"{module}.py").write_text("raise ImportError('not installed')")
    return os.environ | {"PYTHONPATH": f"{folder}:{os.environ['PYTHONPATH']}"}


@contextmanager
def started(words, **how):
    how = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | how
    with subprocess.Popen(list(map(str, words)), **how) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def export_rows(dest, **options):
    rp2_utils.export(dest, **options)
    return plain.exported(dest)


def recipe_named_in(message, folder):
    """The path of a recipe with the lines that a message quotes."""
    path = folder / "as-advised.toml"
    path.write_text("\n".join(re.findall(r"`([\w.]+ = [^`]+)`", str(message))))
    return path
