"""Rows from files in the host's layout: the documents, with the other components joined by id."""

import logging
import shlex
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO

from rp2_utils.corpus.columns import REAL_URL, TEXT, TEXT_ALIAS
from rp2_utils.corpus.estimates import Counts, bytes_of, bytes_of_files, counts_of, example_of
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import (
    COMPONENT_BY_NAME,
    DOCUMENTS,
    DUPLICATES,
    MINHASH,
    SIGNALS,
    Shard,
    shard_of_file,
)
from rp2_utils.errors import AccessError, UsageError
from rp2_utils.options.parsed import Options, choose_columns
from rp2_utils.read.documents import read_documents
from rp2_utils.read.joins import JOINED_FILES, CheckedDocuments, rows_from_signals
from rp2_utils.read.origin import Origin, Wanted
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.scores import JsonScores
from rp2_utils.read.selection import (
    Demands,
    compute_cure,
    select_in_host_layout,
    tell_of_published_dedupe,
)
from rp2_utils.storage.damage import Damage, Files, true_cause
from rp2_utils.storage.download_requests import download_requests
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Source, Store
from rp2_utils.stored.settings import Settings

_SIZES_SAMPLED = 32
log = logging.getLogger("rp2_utils")


def _ways_without(components: Collection[str], wanted: Wanted) -> list[str]:
    """What the user can change so that the job needs none of these components."""
    options, examples = wanted.options, wanted.selection.examples()
    lacking = {column for name in components for column in COMPONENT_BY_NAME[name].columns}
    of_steps = {name for shard in examples for step in wanted.steps for name in step.needs(shard)}
    dedupes = options.dedupe is True and DUPLICATES in components
    if dedupes:
        of_steps.discard("is_duplicate")
    if lacking.isdisjoint({*of_steps, *wanted.columns}):
        return ["leave out dedupe (--dedupe)"]
    ways = [compute_cure("all", of_steps, options)]
    if "columns" in options.accepted and MINHASH not in components and not lacking & of_steps:
        few = "raw_content,doc_id,meta"
        ways.insert(0, f'choose columns that need none, as in columns="{few}" (--columns {few})')
    first = "leave out dedupe (--dedupe) and " if dedupes else ""
    return [first + way for way in ways if way]


def _lacks_altogether(source: Source, component: str) -> bool:
    """Whether it is a mirror with no such file at all, and no download is bringing any."""
    if not isinstance(source, Store):
        return False
    with suppress(AccessError):  # a bucket may allow reading, and no listing
        if not any(map(shard_of_file, source.walk(component))):
            is_asked_for = any(
                component in one.components for one in download_requests(source).values()
            )
            return not is_asked_for and any(map(shard_of_file, source.walk(DOCUMENTS)))
    return False


@dataclass(frozen=True)
class MirrorOrigin(Origin):
    source: Source
    index: Index
    # Without the documents, the rows are those that the signals file has.
    with_documents: bool = True
    # Components that are never requested, and whether a step computes what the files lack.
    unread: tuple[str, ...] = ()
    is_computed: bool = False

    @classmethod
    def open(cls, source: Source, options: Options) -> "MirrorOrigin":
        """With compute="all", documents alone are enough: `is_duplicate` is then null."""
        unread: tuple[str, ...] = ()
        if options.compute == "all":
            unread = (SIGNALS, MINHASH)
            if options.dedupe is not True and _lacks_altogether(source, DUPLICATES):
                unread += (DUPLICATES,)
        return cls(source, Index.in_force(), unread=unread, is_computed=bool(options.compute))

    def identity(self) -> Settings:
        return Settings.without_duplicates_files() if DUPLICATES in self.unread else Settings()

    def select(self, options: Options, demands: Demands) -> tuple[Options, Selection]:
        return select_in_host_layout(options, self.source, demands)

    def choose_columns(
        self, options: Options, added: Sequence[str], optional: Sequence[str]
    ) -> tuple[str, ...]:
        return choose_columns(options.layout, options.columns, added, (*optional, TEXT_ALIAS))

    def for_measuring(
        self, selection: Selection, needed: Collection[str], has_line_rules: bool
    ) -> tuple[Origin, list[str]]:
        """A document's signals say how long it is, so the documents need not be fetched."""
        has_tail = not all(shard.has(SIGNALS) for shard in selection.examples())
        needs_documents = has_tail or not {TEXT, "url", REAL_URL, "digest"}.isdisjoint(needed)
        return replace(self, with_documents=needs_documents), []

    def refuse_lacking(self, wanted: Wanted) -> None:
        """A mirror with no file at all of a needed component would lose every shard."""
        paths = (
            path
            for shard in wanted.selection.examples()
            for path in self.paths(shard, wanted.needs(shard))
        )
        components = {path.partition("/")[0] for path in paths}
        needed = [name for name in COMPONENT_BY_NAME if name in components - {DOCUMENTS}]
        if not (lacking := [name for name in needed if _lacks_altogether(self.source, name)]):
            return
        label, ways = self.source.label, ", or ".join(_ways_without(lacking, wanted))
        is_folder = isinstance(self.source, Folder)
        raise UsageError(
            f"{label} has no {' or '.join(lacking)} files at all, and this job needs them. To "
            f"fetch them, run `rp2 download {shlex.quote(label) if is_folder else 'FOLDER'} "
            f"--components {','.join(lacking)}` with the mirror's selectors and source"
            + ("." if is_folder else ", and sync that folder to the bucket.")
            + (f" To do without, {ways}." if ways else "")
        )

    def warn_of_gaps(self, wanted: Wanted) -> None:
        index, selection = self.index, wanted.selection
        judged = [any(step.judges(one) for step in wanted.steps) for one in wanted.languages]
        fate = "dropped" if all(judged) else "kept, with no signals"
        if any(judged) and not all(judged):
            fate = "dropped in the languages for which the filter has rules"
        effects = {DOCUMENTS: "They give no rows.", SIGNALS: f"Their rows are {fate}."}
        other_way = 'An export with dedupe="selection"'
        if (wanted.options.world_size or 1) > 1:
            other_way += " and no ranks"
        if wanted.options.compute:
            effects[SIGNALS] = "Their signals are computed."
        if wanted.options.dedupe is True:
            effects[DUPLICATES] = (
                "By the producer's convention they have no duplicates, but the files may be lost. "
                f"{other_way} does not depend on them."
            )
        for component, effect in effects.items():
            gaps = index.gaps(selection, component)
            if shards := [
                shard for shard in gaps if component in self.listed(shard, wanted.needs(shard))
            ]:
                log.warning(
                    "The %s file of %d shard(s), such as %s, is listed as missing. %s",
                    *(component, len(shards), shards[0].tag, effect),
                )
        lost = [
            shard
            for shard in index.gaps(selection, SIGNALS)
            if wanted.needs(shard) & COMPONENT_BY_NAME[MINHASH].columns.keys()
            and shard.path(MINHASH) not in self.paths(shard, wanted.needs(shard))
        ]
        if lost and not wanted.options.compute:
            log.warning(
                "The minhash file of %d shard(s), such as %s, was lost with their signals, so only "
                'exact copies of their rows are found. compute="missing" (--compute missing) '
                "finds near ones too.",
                *(len(lost), lost[0].tag),
            )
        tell_of_published_dedupe(wanted.options, selection)
        unlisted = any(not shard.has(DUPLICATES) for shard in selection.examples())
        if wanted.options.dedupe is True and unlisted:
            log.warning(
                "No duplicates are published for tail shards, so all rows of %d of them are kept. "
                '%s dedupes them, and partition="head_middle" leaves them out.',
                *(selection.count_by("bucket")["tail"], other_way),
            )

    def components(self, columns: Collection[str]) -> list[str]:
        joined = [
            name
            for name, component in COMPONENT_BY_NAME.items()
            if any(column in component.columns for column in columns)
        ]
        return [DOCUMENTS, *joined] if self.with_documents else joined

    def _to_fetch(self, columns: Collection[str]) -> list[str]:
        return [name for name in self.components(columns) if name not in self.unread]

    def estimated_bytes(self, counts: Counts, needs: Callable[[Shard], Collection[str]]) -> float:
        return sum(
            bytes_of_files(self._to_fetch(needs(example_of(*kind))), Counts({kind: count}))
            for kind, count in counts.items()
        )

    def fullness(self, selection: Selection) -> float:
        """A folder shows it by some files' sizes. Any other source is taken for the real corpus."""
        if not isinstance(self.source, Folder):
            return 1.0
        sample = Selection.of(selection.sample(_SIZES_SAMPLED))
        size = sum(self.source.size(shard.path(DOCUMENTS)) or 0 for shard in sample)
        return size / bytes_of(DOCUMENTS, counts_of(sample))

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
        self._documents: CheckedDocuments | None = None

    def check(self, component: str, file: IO[bytes]) -> None:
        """Raises Damage."""
        try:
            if component == DOCUMENTS:
                self._documents = None  # in case these fail
                self._documents = CheckedDocuments.read(file, self.shard)
            else:
                JOINED_FILES[component](file, self.shard).check(self._documents)
        except Damage as damage:
            raise true_cause(damage, {self.shard.path(component): file}) from None
