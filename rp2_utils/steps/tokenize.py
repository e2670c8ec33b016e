"""A build's last steps: the column `input_ids`, and bounds on a document's number of tokens."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from rp2_utils.corpus.columns import INPUT_IDS, TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.kernels.tokenizer import Tokenizer
from rp2_utils.read import arrays
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.steps.recipe import TOO_FEW_TOKENS, TOO_MANY_TOKENS
from rp2_utils.steps.tokenizer_files import TokenizerFiles
from rp2_utils.stored.manifests import TokenizerUsed
from rp2_utils.stored.settings import Settings


@dataclass(frozen=True)
class Tokenize(Step):
    tokenizer: Tokenizer
    eos_token: str
    eos_id: int
    bos_token: str | None
    bos_id: int | None
    # Sorted ids that ordinary text should not produce, such as the end token's. A document that has
    # one is counted in the report's gaps, under the key.
    counted_ids: Mapping[str, list[int]]

    @classmethod
    def of(cls, files: TokenizerFiles, bos_token: str | None, eos_token: str) -> Self:
        bos_id = files.id_of("bos_token", bos_token) if bos_token else None
        eos_id = files.id_of("eos_token", eos_token)
        unknown = [] if files.unknown_id is None else [files.unknown_id]
        counted_ids = {
            "rows_with_end_token_inside": [eos_id],
            "rows_with_unknown_token": unknown,
            "rows_with_special_token_inside": sorted(files.special_ids - {eos_id, *unknown}),
        }
        return cls(files.tokenizer, eos_token, eos_id, bos_token, bos_id, counted_ids)

    @property
    def adds(self) -> Mapping[str, str]:
        return {INPUT_IDS: f"list:{self.tokenizer.dtype.name}"}

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> Settings:
        sha256 = self.tokenizer.sha256
        return Settings.of(tokenizer=sha256, eos_token=self.eos_token, bos_token=self.bos_token)

    @property
    def described(self) -> TokenizerUsed:
        return TokenizerUsed(
            name=self.tokenizer.name,
            sha256=self.tokenizer.sha256,
            vocabulary_size=self.tokenizer.highest_id + 1,
            token_bytes=self.tokenizer.dtype.itemsize,
            eos_token=self.eos_token,
            eos_token_id=self.eos_id,
            bos_token=self.bos_token,
            bos_token_id=self.bos_id,
        )

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        def name_of(place: int) -> str:
            return f"{rows.shard.id_prefix}{rows.numbers[place]}"

        ids, offsets = self.tokenizer.encode(rows.column(TEXT), name_of, self.bos_id, self.eos_id)
        for gap, counted in self.counted_ids.items():
            if counted:
                # Comparing with the range first is cheap, and leaves few ids for np.isin.
                is_near = (ids >= counted[0]) & (ids <= counted[-1])
                is_near[offsets[1:] - 1] = False
                if self.bos_id is not None:
                    is_near[offsets[:-1]] = False
                if len(near := np.flatnonzero(is_near)):
                    holders = offsets.searchsorted(near[np.isin(ids[near], counted)], "right")
                    tally.gaps[gap] += len(set(holders.tolist()))
        return rows.with_column(INPUT_IDS, arrays.lists(arrays.numbers(ids), offsets, None))


@dataclass(frozen=True)
class BoundTokens(Step):
    """`doc_tokens`: inclusive bounds on a document's tokens, the start and end tokens included."""

    fewest: int | None
    most: int | None

    def needs(self, shard: Shard) -> Collection[str]:
        return ()

    def identity(self, languages: Collection[str]) -> Settings:
        return Settings.of(doc_tokens=[self.fewest, self.most])

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        lengths = np.diff(arrays.as_numpy(rows.column(INPUT_IDS).offsets, np.int32))
        has_enough = lengths >= (self.fewest or 0)
        rows = tally.keep(TOO_FEW_TOKENS, rows, has_enough)
        return tally.keep(TOO_MANY_TOKENS, rows, lengths[has_enough] <= (self.most or np.inf))
