"""The one reader: fetch a shard's files, check them, join by id, drop, and yield batches."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Generic, Protocol, TypeVar

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.recipe import DUPLICATE, Recipe
from rp2_utils.corpus.shard import DOCUMENTS, DUPLICATES, SIGNALS, Shard
from rp2_utils.corpus.signals import ALL_SIGNALS
from rp2_utils.errors import SKIP_CURE, FileError
from rp2_utils.read.documents import read_documents
from rp2_utils.read.duplicates import Duplicates
from rp2_utils.read.join import OutOfOrder, SignalJoin
from rp2_utils.read.joined import META_FIELDS, Joined
from rp2_utils.read.rules import apply_recipe
from rp2_utils.read.schema import schema_of
from rp2_utils.read.scores import Scores
from rp2_utils.read.signals import WHOLE, SignalLines
from rp2_utils.read.tally import Tally
from rp2_utils.transfer.damage import with_files
from rp2_utils.transfer.inflate import finding_true_cause
from rp2_utils.transfer.retry import Watcher
from rp2_utils.transfer.source import Source

T = TypeVar("T")
Batches = Iterator[pa.RecordBatch]
Files = Mapping[str, IO[bytes]]


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What came of a shard: a value, or under `on_error="skip"` the error that left it out."""

    value: T | None
    tally: Tally
    error: FileError | None = None

    def warn(self, shard: Shard) -> None:
        self.tally.warn(shard)
        if self.error:
            cause = str(self.error).replace(f", or {SKIP_CURE}", "")
            logging.getLogger("rp2_utils").warning("Skipped shard %s. %s", shard.tag, cause)


class ShardReader(Protocol):
    """The reader, or something that replays what it read."""

    @property
    def columns(self) -> tuple[str, ...]: ...

    def read(
        self, shard: Shard, consume: Callable[[Batches], T], watcher: Watcher | None = None
    ) -> Outcome[T]: ...


@dataclass(frozen=True)
class Reader:
    source: Source
    index: Index
    columns: tuple[str, ...]
    dedupe: bool = False
    recipe: Recipe | None = None
    skip_errors: bool = False

    def signal_fields(self, language: str) -> tuple[str, ...]:
        for_rules = self.recipe.signals(language) if self.recipe else ()
        fields = (WHOLE, *ALL_SIGNALS)
        return tuple(name for name in fields if name in for_rules or name in self.columns)

    def _document_fields(self) -> frozenset[str]:
        by_domain = self.recipe is not None and self.recipe.uses_domains
        meta = META_FIELDS if "meta" in self.columns else ()
        return frozenset([*self.columns, *meta, *["source_domain"] * by_domain])

    def components(self, language: str) -> list[str]:
        """Documents are always needed: they alone say which rows exist."""
        needed = {
            DOCUMENTS: True,
            SIGNALS: bool(self.signal_fields(language)),
            DUPLICATES: self.dedupe or WHOLE in self.columns or "is_duplicate" in self.columns,
        }
        return [component for component, is_needed in needed.items() if is_needed]

    def listed(self, shard: Shard) -> list[str]:
        """All that the index has to do with this shard's rows."""
        if self.index.lists(shard, DOCUMENTS):
            return [DOCUMENTS]
        return self.index.listed(shard, self.components(shard.language))

    def opening_tally(self, shard: Shard) -> Tally:
        """The gaps that are known before any file is read."""
        return Tally(gaps=Counter(f"listed_{name}" for name in self.listed(shard)))

    def guarded(self, read: Callable[[], tuple[T, Tally]]) -> Outcome[T]:
        try:
            return Outcome(*read())
        except FileError as error:
            if not self.skip_errors:
                raise
            return Outcome(None, Tally(), error.with_traceback(None))

    def using_files(
        self,
        shard: Shard,
        components: list[str],
        use: Callable[[Files], tuple[T, Tally]],
        watcher: Watcher | None = None,
    ) -> Outcome[T]:
        """Call `use` on those of the files that are not listed, and again after a refetch."""

        def diagnosed(files: Files) -> tuple[T, Tally]:
            with finding_true_cause(files):
                return use(files)

        paths = list(map(shard.path, self.index.expected(shard, components)))
        return self.guarded(lambda: with_files(self.source, paths, diagnosed, watcher))

    def read(
        self, shard: Shard, consume: Callable[[Batches], T], watcher: Watcher | None = None
    ) -> Outcome[T]:
        """Pass the shard's batches to `consume`.

        Files are checked while they are read, so `consume` must read to the end and show nothing
        to anyone before it returns. After a refetch it is called afresh.
        """

        def once(files: Files, sort: bool) -> tuple[T, Tally]:
            tally = self.opening_tally(shard)
            return consume(self._batches(shard, files, tally, sort, watcher or Watcher())), tally

        def use(files: Files) -> tuple[T, Tally]:
            try:
                return once(files, sort=False)
            except OutOfOrder:
                return once(files, sort=True)

        return self.using_files(shard, self.components(shard.language), use, watcher)

    def _batches(
        self, shard: Shard, files: Files, tally: Tally, sort: bool, watcher: Watcher
    ) -> Batches:
        if not files:
            return
        fields, signals_path = self.signal_fields(shard.language), shard.path(SIGNALS)
        duplicates = Duplicates(files.get(shard.path(DUPLICATES)), shard)
        signals = None
        if signals_path in files:
            signals = SignalJoin(SignalLines(files[signals_path], shard, fields), sort)

        for block in read_documents(files[shard.path(DOCUMENTS)], shard, self._document_fields()):
            watcher.pause()
            rows, documents = block.rows, block.documents
            if signals:
                scores = signals.take(rows, block.stop)
            else:
                scores = Scores.absent(len(rows), fields, signals_path)
            marks = duplicates.mark(rows)
            listed = np.flatnonzero(marks).tolist()
            duplicates.check_digests(rows[marks], [documents[n].digest for n in listed])
            tally.rows_read += len(rows)
            tally.gaps["bad_document_lines"] += block.bad_lines
            if fields and not shard.is_tail:
                tally.gaps["rows_without_signals"] += len(rows) - int(scores.present.sum())
            if batch := self._kept(Joined(shard, rows, documents, scores, marks), tally.dropped):
                yield batch

        duplicates.check_end(block.stop)
        if signals:
            signals.check_end(block.stop)
            tally.gaps["bad_signal_lines"] += signals.lines.bad_lines

    def _kept(self, joined: Joined, dropped: Counter[str]) -> pa.RecordBatch | None:
        language = joined.shard.language
        if self.dedupe:
            dropped[DUPLICATE] += int(joined.duplicate.sum())
            joined = joined.take(np.flatnonzero(~joined.duplicate))
        if self.recipe:
            documents = joined.documents if self.recipe.uses_domains else []
            domains = [one.source_domain for one in documents]
            joined = joined.take(
                apply_recipe(self.recipe, language, joined.scores, domains, dropped)
            )
        if not joined:
            return None
        line_rules = self.recipe.line_rules[language] if self.recipe else ()
        columns = [joined.column(name, line_rules) for name in self.columns]
        return pa.RecordBatch.from_arrays(columns, schema=schema_of(self.columns))
