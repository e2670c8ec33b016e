"""What every step offers."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.read.rows import Rows, Tally

# The state of some earlier work. It is replaceable if another identity only has it done again.
Work = Literal["replaceable", "begun", "finished build"]


@dataclass(frozen=True)
class Unidentified:
    """A user's step that uses a value which cannot be compared between runs."""

    step: str
    value: str  # the name of its type
    # The `version` that gives the step the identity under which its work is recorded.
    version: str

    def warn(self) -> None:
        logging.getLogger("rp2_utils").warning(
            "Step %s uses a %s, which cannot be compared between runs. This run goes ahead. For a "
            'later one to reuse its work, give the step version="%s".',
            *(self.step, self.value, self.version),
        )

    def refusal(self, what: str) -> UsageError:
        return UsageError(
            f"{what} cannot be reused: step {self.step} uses a {self.value}, which cannot be "
            f'compared between runs. If it has not changed, give the step version="{self.version}" '
            "and run again. If it has, start afresh."
        )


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

    @property
    def manifest_fields(self) -> dict[str, Any]:
        """What a manifest should say of it, beside its identity."""
        return {}

    @abstractmethod
    def needs(self, shard: Shard) -> Collection[str]:
        """The columns that it reads. Only the files that hold them are fetched."""

    def judges(self, language: str) -> Sequence[str]:
        """The signals by which it drops rows, so that a null among them would change the result."""
        return ()

    @abstractmethod
    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        """JSON for all that decides its result, by the name of the option that a user sets.

        Work that was done under another identity is not reused.
        """

    @property
    def unidentified(self) -> Unidentified | None:
        """Set if the identity does not cover all that decides the result."""
        return None

    def continuing(self, recorded: Mapping[str, Any], work: Work = "begun") -> "Step":
        """The step under the identity that some work has recorded, if it gives the same results.

        `recorded` has the work's identity, and any `manifest_fields` beside it.
        """
        return self

    def what_changed(self) -> Mapping[str, Sequence[str]]:
        """If `continuing` found that it does not: why, by the key of its identity."""
        return {}

    @property
    def outdated(self) -> str | None:
        """A warning, if this is an earlier definition whose rows have since been corrected."""
        return None

    def as_in_version_1(self) -> "Step":
        """The step with the identity and the result that it had there."""
        return self

    def prepare(self) -> None:  # noqa: B027
        """Runs once in the job's own process, when it is sure to read shards."""

    def setup(self) -> None:  # noqa: B027
        """Runs once in each worker, before the first batch."""

    @abstractmethod
    def apply(self, rows: Rows, tally: Tally) -> Rows:
        """The rows after the step. It drops rows with `tally.keep`, which counts them."""
