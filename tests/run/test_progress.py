import re
from contextlib import redirect_stderr

from rp2_utils.run.loop import Progress
from tests.support.running import wait_until


def test_a_log_gets_the_rate_and_the_time_left_and_goes_on_while_nothing_finishes(tmp_path):
    log = tmp_path / "log"

    def has_line(pattern):
        return any(re.fullmatch(pattern, line) for line in log.read_text().splitlines())

    with (
        open(log, "w") as file,
        redirect_stderr(file),
        Progress("read", 10**9, "shard", True, every=0.02) as progress,
    ):
        progress.advance(40)
        wait_until(lambda: has_line(r"read: +0% 40/\d+ \[[\d:]+<[\d:]+, +[\d.]+shard/s\]"))
        # The early burst has dropped out of the rate, and no time left is made up.
        wait_until(lambda: has_line(r"read: +0% 40/\d+ \[[\d:]+<\?, \?shard/s\]"))
