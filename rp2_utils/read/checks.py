"""Checking a shard's files one at a time, for jobs that keep the files and not the rows."""

from typing import IO

import numpy as np

from rp2_utils.corpus.shard import BANDS, DOCUMENTS, DUPLICATES, SIGNALS, Shard
from rp2_utils.read.documents import read_documents
from rp2_utils.read.duplicates import Duplicates
from rp2_utils.read.ids import check_within
from rp2_utils.read.minhash import read_minhash
from rp2_utils.read.signals import WHOLE, SignalLines
from rp2_utils.transfer.inflate import finding_true_cause


class ShardCheck:
    """Once the documents have passed, the other files are also checked against them."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.lines = 0
        self._digests: dict[int, str] = {}

    def check(self, component: str, file: IO[bytes]) -> None:
        """Raises Damage."""
        with finding_true_cause({self.shard.path(component): file}):
            if component == DOCUMENTS:
                self._documents(file)
            elif component == DUPLICATES:
                self._duplicates(file)
            else:
                last_row = self._signals(file) if component == SIGNALS else self._minhash(file)
                if self.lines:
                    check_within(last_row, self.lines, self.shard, component)

    def _documents(self, file: IO[bytes]) -> None:
        self.lines = 0
        digests: dict[int, str] = {}
        for block in read_documents(file, self.shard):
            found = (document.digest for document in block.documents)
            digests.update(zip(block.rows.tolist(), found, strict=True))
        self.lines, self._digests = block.stop, digests

    def _duplicates(self, file: IO[bytes]) -> None:
        duplicates = Duplicates(file, self.shard)
        if self.lines:
            duplicates.check_digests(np.array(list(self._digests)), list(self._digests.values()))
            duplicates.check_end(self.lines)

    def _signals(self, file: IO[bytes]) -> int:
        return max(int(rows.max()) for rows, _ in SignalLines(file, self.shard, (WHOLE,)))

    def _minhash(self, file: IO[bytes]) -> int:
        return max(int(rows.max()) for rows, _ in read_minhash(file, self.shard, BANDS))
