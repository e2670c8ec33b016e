"""Checking a shard's files one at a time, for jobs that keep the files and not the rows."""

from collections import Counter
from typing import IO

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.read.component import reader_of
from rp2_utils.read.documents import read_documents
from rp2_utils.read.ids import check_within
from rp2_utils.storage.damage import finding_true_cause


class ShardCheck:
    """Once the documents have passed, the other files are also checked against them."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.document_lines: int | None = None
        self._digests: dict[int, str] = {}

    def check(self, component: str, file: IO[bytes]) -> None:
        """Raises Damage."""
        with finding_true_cause({self.shard.path(component): file}):
            if component == DOCUMENTS:
                self._documents(file)
            else:
                opened = reader_of(component)(file, self.shard)
                check_within(opened.check_alone(), self.document_lines, self.shard, component)
                opened.check_digests(self._digests)

    def _documents(self, file: IO[bytes]) -> None:
        self.document_lines, self._digests = None, {}
        digests: dict[int, str] = {}
        for block in read_documents(file, self.shard, Counter()):
            found = (document.digest for document in block.documents)
            digests.update(zip(block.rows.tolist(), found, strict=True))
        self.document_lines, self._digests = block.stop, digests
