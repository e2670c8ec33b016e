"""`validation`: which documents are held out.

That depends on the document's digest alone, so its copies are all in one split, and it stays there
for any seed, selection or budget. Stored builds rely on this, so the hashing must never change.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Mask
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.steps.recipe import HELD_OUT, NOT_HELD_OUT
from rp2_utils.stored.settings import Settings

TRAIN, VALIDATION = "train", "validation"
IS_HELD_OUT = "_is_held_out"


def is_held_out(rows: Rows, share: float) -> Mask:
    hashes = b"".join(
        hashlib.sha256(digest.removeprefix("sha1:").encode()).digest()[:8]
        for digest in (rows.values("digest") if share else ())
    )
    below = np.frombuffer(hashes, ">u8") < np.uint64(int(share * 2**64))
    return below if share else np.zeros(len(rows), bool)


def reading_split(reader: Reader, split: str) -> Reader:
    """The reader, giving only the rows of this split."""
    if not reader.options.validation:
        if split != TRAIN:
            raise UsageError(
                f'split="{split}" needs a share to hold out, as in validation="0.1%" '
                "(--validation 0.1%)."
            )
        return reader
    # First, so that no other step works on the rows of the other split.
    return replace(reader, steps=(KeepSplit(reader.options.validation, split), *reader.steps))


@dataclass(frozen=True)
class KeepSplit(Step):
    """Drops the rows of the other split, for a job that reads one."""

    share: float
    split: str

    @property
    def label(self) -> None:
        return None

    def needs(self, shard: Shard) -> Collection[str]:
        return ("digest",)

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(validation=self.share, split=self.split)

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        held_out = is_held_out(rows, self.share)
        if self.split == TRAIN:
            return tally.keep(HELD_OUT, rows, ~held_out)
        return tally.keep(NOT_HELD_OUT, rows, held_out)


@dataclass(frozen=True)
class MarkSplit(Step):
    """Adds a column that says which rows are held out, for a job that writes both splits."""

    share: float

    @property
    def label(self) -> None:
        return None

    @property
    def adds(self) -> Mapping[str, str]:
        return {IS_HELD_OUT: "bool"}

    def needs(self, shard: Shard) -> Collection[str]:
        return ("digest",) if self.share else ()

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(validation=self.share)

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        return rows.with_column(IS_HELD_OUT, arrays.booleans(is_held_out(rows, self.share)))
