"""What every step offers."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally


class Step(ABC):
    """Something that happens to each batch after the join. It is pickled once for each worker."""

    @property
    def adds(self) -> Mapping[str, str]:
        """The columns that it adds, each with the name of its type."""
        return {}

    @property
    def changes_text(self) -> bool:
        """If so, the line signals no longer fit the text after it."""
        return False

    @property
    def reasons(self) -> Sequence[str]:
        """The names under which it drops or edits rows, in order. `stats` shows each."""
        return ()

    @property
    def manifest_fields(self) -> dict[str, Any]:
        """What a manifest should say of it, beside its identity."""
        return {}

    @abstractmethod
    def needs(self, shard: Shard) -> Collection[str]:
        """The columns that it reads. Only the files that hold them are fetched."""

    @abstractmethod
    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        """JSON for all that decides its result, by the name of the option that a user sets.

        Work that was done under another identity is not reused.
        """

    def setup(self) -> None:  # noqa: B027
        """Runs once in each worker, before the first batch."""

    @abstractmethod
    def apply(self, rows: Rows, tally: Tally) -> Rows:
        """The rows after the step. It drops rows with `tally.keep`, which counts them."""
