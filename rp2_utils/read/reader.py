"""The one reader: fetch a shard's files, check them, join by id, run the steps, yield batches."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, Protocol, Self, TypeVar

import pyarrow as pa

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.digests import digest_of
from rp2_utils.errors import CorruptFileError, FileError, MissingFileError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.arrays import schema_of
from rp2_utils.read.joins import OutOfOrder
from rp2_utils.read.origin import THROUGH_AN_EXPORT, Origin, Wanted
from rp2_utils.read.rows import Outcome, Rows, Tally
from rp2_utils.read.step import Step, through
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.damage import Damage, Files, LocalFiles
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.read_ahead import FetchQueue
from rp2_utils.storage.retry import Watcher
from rp2_utils.storage.source import Source
from rp2_utils.stored.settings import Settings
from rp2_utils.timing import READING, charged

T = TypeVar("T")
_SKIP_CURE = 'pass on_error="skip" (--on-error skip) to leave this shard out'
Batches = Iterator[pa.RecordBatch]


class ShardReader(Protocol):
    """The reader, or something that replays what it read."""

    @property
    def schema(self) -> pa.Schema: ...

    def read(
        self, shard: Shard, consume: Callable[[Batches], T], watcher: Watcher | None = None
    ) -> Outcome[T]: ...


class _ProcessState:
    """What a reader holds in one process. A pickled copy starts empty."""

    def __init__(self) -> None:
        self.pid, self.lock = os.getpid(), threading.Lock()
        self.is_set_up = False
        self.queue: FetchQueue[IO[bytes]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _ProcessState, ()

    def current(self) -> "_ProcessState":
        if self.pid != os.getpid():  # after a fork
            _ProcessState.__init__(self)
        return self


@dataclass(frozen=True)
class Reader:
    """A source, a selection and steps. `steps.pipeline.open_reader` makes one from the options."""

    options: Options
    origin: Origin
    selection: Selection
    columns: tuple[str, ...] = ()
    steps: tuple[Step, ...] = ()
    _state: _ProcessState = field(default_factory=_ProcessState, init=False, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        # `options.steps` may hold lambdas, which pickle refuses. `self.steps` has copies that work.
        return vars(self) | {"options": replace(self.options, steps=())}

    @property
    def added(self) -> dict[str, str]:
        """The type names of the columns that are not the corpus's own."""
        by_steps = {name: kind for step in self.steps for name, kind in step.adds.items()}
        return {**self.origin.column_types, **by_steps}

    @property
    def numeric_columns(self) -> list[str]:
        """The source's columns of numbers that are no signals, and the job's own scores."""
        return [*self.origin.numeric_columns, *self.options.score_names]

    @property
    def languages(self) -> Collection[str]:
        return self.selection.count_by("language").keys()

    @property
    def all_have_signals(self) -> bool:
        """Whether even the shards that the host has no signals for get them, by computing."""
        return bool(self.options.compute) or self.origin.computed_with is not None

    @property
    def skips_errors(self) -> bool:
        return self.options.on_error == "skip"

    @property
    def source(self) -> Source:
        return self.origin.source

    @property
    def schema(self) -> pa.Schema:
        return schema_of(self.columns, self.added)

    def needs(self, shard: Shard) -> set[str]:
        return set(self.columns).union(*(step.needs(shard) for step in self.steps))

    def paths(self, shard: Shard) -> list[str]:
        return self.origin.paths(shard, self.needs(shard))

    def listed(self, shard: Shard) -> list[str]:
        """The shard's components that are not read because the index lists them as missing."""
        return self.origin.listed(shard, self.needs(shard))

    def read(
        self, shard: Shard, consume: Callable[[Batches], T], watcher: Watcher | None = None
    ) -> Outcome[T]:
        """Pass the shard's batches to `consume`.

        Files are checked while they are read, so `consume` must read to the end and show nothing
        to anyone before it returns. After a refetch it is called afresh.
        """
        schema = self.schema
        return self.read_rows(
            shard, lambda blocks, _: consume(rows.to_batch(schema) for rows in blocks), watcher
        )

    def read_rows(
        self,
        shard: Shard,
        consume: Callable[[Iterator[Rows], Tally], T],
        watcher: Watcher | None = None,
        before_steps: Callable[[Rows], object] | None = None,
    ) -> Outcome[T]:
        """Like `read`, for a job that builds its own columns.

        While `consume` reads, `before_steps` is shown each block as the source has it.
        """
        paths, queue = self.paths(shard), self._state.current().queue
        fetch = queue.take if queue else partial(local_copy, self.source, watcher=watcher)
        outcome: Outcome[T] | None = None
        try:
            with LocalFiles(self.source, fetch) as files:
                files.fetch(paths)
                must_sort = False
                while outcome is None:
                    tally = Tally()
                    try:
                        blocks = self._rows(shard, files, tally, must_sort, watcher, before_steps)
                        value = consume(blocks, tally)
                    except OutOfOrder:
                        must_sort = True
                    except Damage as damage:
                        files.replace_damaged(damage)
                    else:
                        outcome = Outcome(
                            value, tally, None, self.origin.fingerprints(shard, files)
                        )
        except FileError as error:
            if not self.skips_errors:
                can_skip = isinstance(error, MissingFileError | CorruptFileError)
                can_skip = can_skip and "on_error" in self.options.accepted
                raise (error.with_cure(_SKIP_CURE) if can_skip else error) from None
            outcome = Outcome(None, Tally(), error.with_traceback(None))
        finally:
            if queue:
                queue.discard(paths)
        if paths and not isinstance(self.source, Folder):
            self.source.throttle.count_shard(outcome.error)
        return outcome

    def _rows(
        self,
        shard: Shard,
        files: Files,
        tally: Tally,
        sort: bool,
        watcher: Watcher | None,
        before_steps: Callable[[Rows], object] | None,
    ) -> Iterator[Rows]:
        self._set_up_steps()
        needed = self.needs(shard)
        for rows in charged(READING, self.origin.rows(shard, files, needed, tally, sort)):
            if watcher:
                watcher.pause()
            rows = replace(rows, needed=needed)
            if before_steps and rows:
                before_steps(rows)
            if rows := through(self.steps, rows, tally):
                yield rows

    def _set_up_steps(self) -> None:
        state = self._state.current()
        with state.lock:
            if not state.is_set_up:
                for step in self.steps:
                    with step.timed():
                        step.setup()
                state.is_set_up = True

    # Setting a job up.

    def with_steps(self, steps: Sequence[Step], columns: Iterable[str]) -> Self:
        """The reader with a job's own steps after the user's, and with these columns."""
        return replace(self, columns=tuple(dict.fromkeys(columns)), steps=(*self.steps, *steps))

    def leaving_out(self, missing: Index) -> Self:
        """The reader that never requests these files, and counts what their absence does."""
        return replace(self, origin=replace(self.origin, index=missing))  # type: ignore[type-var]

    def wanted(self) -> Wanted:
        return Wanted(self.options, self.selection, self.columns, self.steps)

    def announce(self) -> None:
        """Refuse or warn of what is known to be lacking, and prepare the steps."""
        self.origin.refuse_lacking(wanted := self.wanted())
        self.origin.warn_of_gaps(wanted)
        for one in self.steps:
            with one.timed():
                one.prepare()

    # What the rows depend on.

    def identity(self) -> Settings:
        """The options that decide the rows, normalised. Stored formats compare and hash this.

        The source is no part of it, so that work can move to another copy of the files.
        """
        identity = Settings.of(
            shards=self.selection.digest(),
            dedupe=self.options.dedupe,
            filter=None,
            columns=self.columns,
        )
        for step in self.steps:
            identity = identity | step.identity(self.languages)
        return identity | self.origin.identity()

    def identity_by_language(self) -> dict[str, str]:
        """For each language, a digest of what decides one shard's rows, whatever the selection."""
        return {
            language: digest_of([self.columns, *(step.identity([language]) for step in self.steps)])
            for language in self.languages
        }

    def refuse_selection_dedupe(self, what: str) -> None:
        if self.options.dedupe == "selection":
            raise UsageError(
                f'{what} cannot use dedupe="selection", which needs a full pass first. '
                f"{THROUGH_AN_EXPORT}."
            )

    # The three members of a Prefetcher.

    @property
    def lookahead(self) -> int:
        return 0 if isinstance(self.source, Folder) else self.source.connections

    def prefetch(self, shard: Shard) -> None:
        if self.lookahead:
            state = self._state.current()
            fetch = partial(local_copy, self.source)
            state.queue = state.queue or FetchQueue(self.source.connections, fetch)
            state.queue.request(self.paths(shard))

    def close(self) -> None:
        state = self._state.current()
        if state.queue:
            state.queue.close()
        state.queue = None
