"""What every step offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.stored.settings import Settings
from rp2_utils.timing import READING, spent, step_named


class Step(ABC):
    """Something that happens to each batch after the join. It is pickled once for each worker."""

    @property
    def label(self) -> str | None:
        """Its name in a report's times. With None, it counts as reading."""
        return " ".join(re.findall("[A-Z][a-z]*", type(self).__name__)).lower()

    def timed(self) -> AbstractContextManager[None]:
        return spent(step_named(label) if (label := self.label) else READING)

    @property
    def adds(self) -> Mapping[str, str]:
        """The columns that it adds, each with the name of its type."""
        return {}

    @property
    def changes_text(self) -> bool:
        """Whether the step edits the text, so that its line signals do not match it afterwards."""
        return False

    @property
    def reasons(self) -> Sequence[str]:
        """The names under which it drops or edits rows, in order. `stats` shows each."""
        return ()

    @abstractmethod
    def needs(self, shard: Shard) -> Collection[str]:
        """The columns that it reads. Only the files that hold them are fetched."""

    def judges(self, language: str) -> Sequence[str]:
        """The signals by which it drops rows, so that a null among them would change the result."""
        return ()

    @abstractmethod
    def identity(self, languages: Collection[str]) -> Settings:
        """All that decides its result. Work that was done under another identity is not reused."""

    def prepare(self) -> None:  # noqa: B027
        """Runs once in the job's own process, when it is sure to read shards."""

    def setup(self) -> None:  # noqa: B027
        """Runs once in each worker, before the first batch."""

    @abstractmethod
    def apply(self, rows: Rows, tally: Tally) -> Rows:
        """The rows after the step. It drops rows with `tally.keep`, which counts them."""


S = TypeVar("S", bound=Step)


def through(steps: Iterable[Step | None], rows: Rows, tally: Tally) -> Rows:
    """The rows that are left after the steps."""
    for step in steps:
        if step and rows:
            with step.timed():
                rows = step.apply(rows, tally)
    return rows


def step_of(steps: Iterable[Step], kind: type[S]) -> S | None:
    """The first step of this kind, if there is one."""
    return next((step for step in steps if isinstance(step, kind)), None)
