"""A build's last step: the column `input_ids`, with each document's end token."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np

from rp2_utils.corpus.columns import INPUT_IDS, TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.read import arrays
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally
from rp2_utils.steps.step import Step
from rp2_utils.text.tokenizer import Tokenizer
from rp2_utils.text.tokenizer_files import open_tokenizer


@dataclass(frozen=True)
class Tokenize(Step):
    tokenizer: Tokenizer
    eos_token: str
    eos_id: int
    bos_token: str | None
    bos_id: int | None

    @classmethod
    def of(cls, name: str, eos_token: str | None, bos_token: str | None) -> Self:
        files = open_tokenizer(name)
        eos_token = eos_token or files.end_token()
        bos_id = files.id_of("bos_token", bos_token) if bos_token else None
        return cls(
            files.tokenizer, eos_token, files.id_of("eos_token", eos_token), bos_token, bos_id
        )

    @property
    def adds(self) -> Mapping[str, str]:
        return {INPUT_IDS: f"list:{self.tokenizer.dtype.name}"}

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {
            "tokenizer": self.tokenizer.sha256,
            "eos_token": self.eos_token,
            "bos_token": self.bos_token,
        }

    @property
    def manifest_fields(self) -> dict[str, Any]:
        described = {
            "name": self.tokenizer.name,
            "sha256": self.tokenizer.sha256,
            "vocabulary_size": self.tokenizer.highest_id + 1,
            "token_bytes": self.tokenizer.dtype.itemsize,
            "eos_token": self.eos_token,
            "eos_token_id": self.eos_id,
            "bos_token": self.bos_token,
            "bos_token_id": self.bos_id,
        }
        return {"tokenizer": described}

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        ids, offsets = self.tokenizer.encode(rows.column(TEXT))
        holders = offsets.searchsorted(np.flatnonzero(ids == self.eos_id), "right")
        tally.gaps["rows_with_end_token_inside"] += len(set(holders.tolist()))
        start = np.array([] if self.bos_id is None else [self.bos_id], ids.dtype)
        end = np.array([self.eos_id], ids.dtype)
        documents = (ids[first:stop] for first, stop in pairwise(offsets.tolist()))
        ids = np.concatenate([part for document in documents for part in (start, document, end)])
        offsets = offsets + np.arange(len(offsets)) * (len(start) + len(end))
        return rows.with_column(INPUT_IDS, arrays.lists(arrays.numbers(ids), offsets, None))
