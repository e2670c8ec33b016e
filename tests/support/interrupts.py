"""Stopping a job in this process at its nth write, as `kill -9` would.

Python reports each rename and removal to an audit hook. From the chosen one on, all of them fail,
so that no clean-up code can change the disk either.
"""

import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest


class Killed(BaseException):
    pass


@dataclass
class _Countdown:
    writes_left: int | None = None


_COUNTDOWN = _Countdown()


def _count(event, args):
    if _COUNTDOWN.writes_left is None or event not in ("os.rename", "os.remove", "os.rmdir"):
        return
    name = str(args[0])
    # The kernel frees a killed process's locks, and a journal goes whenever Python collects it.
    if name.endswith("lock") or "rp2-journal-" in name:
        return
    is_scratch = event == "os.remove" and name.endswith(".tmp")
    is_scratch |= event == "os.rename" and name.rpartition("/")[2].startswith("tmp-")
    _COUNTDOWN.writes_left -= not is_scratch
    if _COUNTDOWN.writes_left < 0:
        raise Killed


sys.addaudithook(_count)


@contextmanager
def killed_at_write(number):
    """The block raises Killed if it gets as far as that write. None means never."""
    _COUNTDOWN.writes_left = number
    try:
        yield
    finally:
        _COUNTDOWN.writes_left = None


def kill_once(condition, job):
    """Kill `job` at the first write after which `condition` holds."""
    for write in range(200):
        with pytest.raises(Killed), killed_at_write(write):
            job()
        if condition():
            return
    pytest.fail("it never happened")
