"""What every step offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TypeVar

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.stored.settings import Settings


class Step(ABC):
    """Something that happens to each batch after the join. It is pickled once for each worker."""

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


def step_of(steps: Iterable[Step], kind: type[S]) -> S | None:
    """The first step of this kind, if there is one."""
    return next((step for step in steps if isinstance(step, kind)), None)
