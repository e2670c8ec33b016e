"""What came of reading one shard."""

import logging
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from rp2_utils.errors import SKIP_CURE, FileError
from rp2_utils.read.tally import Tally
from rp2_utils.storage.source import Fingerprint

T = TypeVar("T")


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """A value or, under `on_error="skip"`, the error that left the shard out."""

    value: T | None
    tally: Tally
    error: FileError | None = None
    # The files that it was made from.
    inputs: dict[str, Fingerprint] = field(default_factory=dict)

    def warn_if_skipped(self) -> None:
        if self.error:
            cause = str(self.error).replace(f", or {SKIP_CURE}", "")
            logging.getLogger("rp2_utils").warning("Skipped a shard. %s", cause)
