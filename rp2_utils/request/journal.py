"""The counts of a stream or a `datasets` build, whose shards may be read in other processes."""

import json
import os
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.rows import Outcome, Tally
from rp2_utils.reports import Failure, ReadReport
from rp2_utils.storage.source import scratch_errors


class Journal:
    """A file to which any process on this machine adds a line for each shard that it has read."""

    def __init__(self, path: str) -> None:
        self.path = path

    @classmethod
    def temporary(cls) -> Self:
        """The file goes with this object. Copies in other processes do not keep it."""
        with scratch_errors():
            descriptor, path = tempfile.mkstemp(prefix="rp2-journal-")
        os.close(descriptor)
        weakref.finalize(journal := cls(path), _remove, path, os.getpid())
        return journal

    def __deepcopy__(self, _: object) -> Self:
        return self

    def record(self, shard: Shard, outcome: Outcome[Any]) -> None:
        error = outcome.error and [outcome.error.path, str(outcome.error)]
        line = json.dumps([shard.tag, outcome.tally.to_json(), error]) + "\n"
        # The file is absent in a copy that outlives the original, or runs on another machine.
        with scratch_errors(), suppress(FileNotFoundError):
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, line.encode())
            finally:
                os.close(descriptor)

    def report(self) -> ReadReport:
        """A shard that was read several times counts once, as it last was."""
        with scratch_errors():
            lines = Path(self.path).read_text().split("\n")[:-1]
        latest = {tag: (counts, error) for tag, counts, error in map(json.loads, lines)}
        total = Tally()
        for counts, _ in latest.values():
            total.add(Tally.from_json(counts))
        failed = sorted(Failure(*error) for _, error in latest.values() if error)
        return ReadReport(shards=len(latest), failed=failed, **total.to_report())


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        Path(path).unlink(missing_ok=True)
