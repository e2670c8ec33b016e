"""Rows from files in the host's layout: the documents, with the other components joined by id."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import IO

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.shard import COMPONENT_BY_NAME, DOCUMENTS, SIGNALS, Shard
from rp2_utils.read.documents import check_within, read_documents
from rp2_utils.read.joins import JOINED_FILES, rows_from_signals
from rp2_utils.read.origin import Origin
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.scores import JsonScores
from rp2_utils.storage.damage import Damage, Files, true_cause
from rp2_utils.storage.source import Source


@dataclass(frozen=True)
class MirrorOrigin(Origin):
    source: Source
    index: Index
    # Without the documents, the rows are those that the signals file has.
    with_documents: bool = True
    # Components that are never requested, and whether a step computes what the files lack.
    unread: tuple[str, ...] = ()
    is_computed: bool = False

    def components(self, columns: Collection[str]) -> list[str]:
        joined = [
            name
            for name, component in COMPONENT_BY_NAME.items()
            if any(column in component.columns for column in columns)
        ]
        return [DOCUMENTS, *joined] if self.with_documents else joined

    def _to_fetch(self, columns: Collection[str]) -> list[str]:
        return [name for name in self.components(columns) if name not in self.unread]

    def paths(self, shard: Shard, columns: Collection[str]) -> list[str]:
        expected = self.index.expected(shard, self._to_fetch(columns), self.source.holds)
        has_rows = self.with_documents or SIGNALS in expected
        return list(map(shard.path, expected)) if has_rows else []

    def listed(self, shard: Shard, columns: Collection[str]) -> list[str]:
        if self.index.lists(shard, DOCUMENTS):
            return [DOCUMENTS]
        return self.index.listed(shard, self._to_fetch(columns))

    def rows(
        self, shard: Shard, files: Files, columns: Collection[str], tally: Tally, sort: bool
    ) -> Iterator[Rows]:
        tally.gaps.update(f"listed_{name}" for name in self.listed(shard, columns))
        if not files:
            return
        leading = DOCUMENTS if self.with_documents else SIGNALS
        others = []
        for name in self.components(columns):
            file, is_unread = files.get(shard.path(name)), name in self.unread
            if name != leading:
                others.append(
                    JOINED_FILES[name](file, shard, columns, sort, self.is_computed, is_unread)
                )
            if (
                file is None
                and not is_unread
                and shard.has(name)
                and self.index.presumes_lost(shard, name)
            ):
                tally.gaps[f"listed_{name}"] += 1

        stop = None
        for rows, stop in self._leading_rows(files[shard.path(leading)], shard, columns, tally):
            tally.rows_read += len(rows)
            for other in others:
                rows = other.join(rows, stop or 0, tally)
            yield rows
        for other in others:
            other.finish(stop, tally)

    def _leading_rows(
        self, file: IO[bytes], shard: Shard, columns: Collection[str], tally: Tally
    ) -> Iterator[tuple[Rows, int | None]]:
        """Blocks of rows, each with the number of document lines so far, if those are read."""
        if not self.with_documents:
            yield from ((rows, None) for rows in rows_from_signals(file, shard, columns, tally))
            return
        for block in read_documents(file, shard, tally.gaps):
            no_scores = JsonScores.absent(len(block.rows), (), shard.path(SIGNALS))
            yield Rows(shard, block.rows, block.documents, no_scores), block.stop


class ShardCheck:
    """Once the documents have passed, the other files are also checked against them."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.document_lines: int | None = None
        self._digests: dict[int, str] = {}

    def check(self, component: str, file: IO[bytes]) -> None:
        """Raises Damage."""
        try:
            if component == DOCUMENTS:
                self._documents(file)
            else:
                opened = JOINED_FILES[component](file, self.shard)
                check_within(opened.check_alone(), self.document_lines, self.shard, component)
                opened.check_digests(self._digests)
        except Damage as damage:
            raise true_cause(damage, {self.shard.path(component): file}) from None

    def _documents(self, file: IO[bytes]) -> None:
        self.document_lines, self._digests = None, {}
        digests: dict[int, str] = {}
        for block in read_documents(file, self.shard, Counter()):
            found = (document.digest for document in block.documents)
            digests.update(zip(block.rows.tolist(), found, strict=True))
        self.document_lines, self._digests = block.stop, digests
