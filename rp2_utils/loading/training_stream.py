"""The workings of `TrainingStream`: the corpus as a deterministic, resumable, elastic iterable."""

import logging
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from multiprocessing.context import get_spawning_popen
from typing import Any

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.loading.checkpoint import Checkpoint, LoadedState, checkpoints_in, starting_point
from rp2_utils.loading.mixer import Row, RowIterator, ShardOrder
from rp2_utils.loading.spool import Journal, warn_of_nulls
from rp2_utils.loading.world import (
    Slot,
    launcher,
    loader_worker,
    prepared_loader,
    process_group,
)
from rp2_utils.options.parsed import Options
from rp2_utils.read.reader import Reader
from rp2_utils.reports import ReadReport
from rp2_utils.steps.pipeline import open_reader
from rp2_utils.steps.validation import reading_split

try:
    from torch.utils.data import IterableDataset
except ImportError:
    IterableDataset = object  # type: ignore[assignment,misc,unused-ignore]

# How many shards a worker mixes: in all, or for each language where there are weights.
WINDOW, WEIGHTED_WINDOW = 4, 2

log = logging.getLogger("rp2_utils")


def _digests(reader: Reader) -> dict[str, Any]:
    """A step's automatic version is kept whole, so that a refusal can name it."""
    return {
        key: value if "version auto-" in str(value) else digest_of(value)
        for key, value in reader.identity().items()
    }


class Stream(IterableDataset):  # type: ignore[type-arg,unused-ignore]
    def __init__(self, options: Options, is_endless: bool) -> None:
        shares = dict(options.weights)
        if shares and not is_endless:
            raise UsageError("with weights, a language repeats when it runs out. Pass epochs=None.")
        if shares and options.languages and set(shares) != set(options.languages):
            raise UsageError(
                "weights and languages differ. Weigh each language, or drop languages."
            )
        window = (WEIGHTED_WINDOW if shares else WINDOW) if options.shuffle else 1
        connections = options.connections or (window + 1) * max(1, len(shares))
        languages = options.languages or tuple(shares)
        reader = open_reader(replace(options, languages=languages, connections=connections))
        reader = reading_split(reader, options.split)
        reader.refuse_selection_dedupe("TrainingStream")
        reader.announce()
        warn_of_nulls(reader)

        self._reader, self._shares = reader, shares or {"the selection": 1.0}
        self._orders = [
            ShardOrder(
                name,
                self._shards_of(name),
                options.seed if options.shuffle else None,
                None if is_endless else options.epochs,
                window,
            )
            for name in self._shares
        ]
        self._order_identity = {
            "seed": str(options.seed),
            "shuffle": options.shuffle,
            "weights": digest_of(shares),
        }
        self._identity = _digests(reader) | self._order_identity
        self._given_ranks = (
            None if options.rank is None else (options.rank, options.world_size or 1)
        )
        # Set in the copy for a spawned worker, which has no process group or stack to look at.
        self._parents_ranks: tuple[int, int] | None = None
        self._journal = Journal.temporary(reader)
        self._loaded: LoadedState | None = None
        self._checkpoint: Checkpoint | None = None
        # Shared with forked workers, which set it.
        self._in_workers = mmap.mmap(-1, 1)

    def _ranks(self) -> tuple[int, int]:
        """This process's rank, and the number of ranks among which the stream divides its rows."""
        found = self._parents_ranks or self._given_ranks or process_group() or launcher()
        if found[1] == 1 or not (loader := prepared_loader()):
            return found
        if not self._given_ranks:
            return 0, 1
        if loader.divides and (process_group() or launcher())[1] > 1:
            raise UsageError(
                "Accelerate divides this loader's rows among the ranks, and with rank and "
                "world_size the stream would divide them again, so that most are lost. Leave rank "
                "and world_size out, or do not pass the loader to prepare()."
            )
        return found

    def _warn_of_accelerate(self) -> None:
        """Warn of Accelerate's settings that give wrong rows. Only the first rank does so."""
        if not (loader := prepared_loader()):
            return
        rank, world_size = process_group() or launcher()
        if rank or world_size == 1:
            return
        if loader.saves_wrong_state:
            log.warning(
                "With use_stateful_dataloader, Accelerate saves a wrong position while it "
                "dispatches batches, so a resumed run skips or repeats rows. Pass "
                "dispatch_batches=False, which resumes exactly."
            )
        if not (loader.divides or self._given_ranks):
            log.warning(
                "Accelerate prepared this loader for one data-parallel rank, so all %d ranks get "
                "the same rows, as tensor parallelism needs. If they should differ, give the "
                "stream rank and world_size.",
                world_size,
            )

    def _start(self) -> Checkpoint:
        slot = Slot(*self._ranks(), *(loader_worker() or (0, 1)))
        sizes = {order.name: len(order.selection) for order in self._orders}
        earlier = self._loaded.for_worker(slot) if self._loaded else []
        return starting_point(earlier, slot, self._identity, sizes)

    def __iter__(self) -> Iterator[Row]:
        """Start from the state just loaded, or else from the beginning."""
        self._checkpoint = at = self._start()
        if at.slot.worker == 0:
            self._warn_of_accelerate()
        if self._loaded:
            self._loaded.mark_used(at.slot)
        self._in_workers[0] = loader_worker() is not None
        shares = list(self._shares.values())
        return RowIterator(self._reader, self._journal, self._orders, shares, at)

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that says where this process's latest iterator stands."""
        if self._in_workers[0] and loader_worker() is None:
            raise UsageError(
                "this stream is being read by DataLoader workers, and only they know their "
                "positions. Use torchdata's StatefulDataLoader, and save the loader's state_dict()."
            )
        return (self._checkpoint or self._start()).to_json()

    def load_state_dict(self, state: Mapping[str, Any] | list[Any]) -> None:
        """Resume from a state or, on any number of ranks and workers, from all ranks' states.

        Each state is one from `state_dict()`, or from a StatefulDataLoader's.
        """
        checkpoints = checkpoints_in(state)
        if checkpoints[0].identity != self._identity:
            self._continue_version_1(checkpoints[0].identity)
        for checkpoint in checkpoints:
            checkpoint.check_is_of(self._identity)
        if self._reader.unidentified_steps:
            raise self._reader.refusal_to_reuse("the checkpoint")
        self._loaded, self._checkpoint = LoadedState(checkpoints), None
        self._in_workers[0] = loader_worker() is not None

    def _continue_version_1(self, recorded: dict[str, Any]) -> None:
        """If the checkpoint has this stream's identity of format version 1, adopt that."""
        reader, options = self._reader.as_in_version_1(), self._reader.options
        # In that version, a filter leaves an export's tail out by default.
        is_narrower = recorded.get("shards") != self._identity["shards"]
        if is_narrower and options.filter and options.partition is None:
            runs = (run for run in reader.selection.runs if not Shard.at(run[0]).is_tail)
            reader = replace(reader, selection=Selection(runs))
        if recorded != _digests(reader) | self._order_identity:
            return
        reader.warn_of_outdated_steps()
        if is_narrower:
            log.warning("The checkpoint was made without tail shards, so this stream has none.")
        self._reader, self._identity = reader, recorded
        self._orders = [replace(one, selection=self._shards_of(one.name)) for one in self._orders]

    def _shards_of(self, share: str) -> Selection:
        selection = self._reader.selection
        return selection.in_language(share) if self._reader.options.weights else selection

    def report(self) -> ReadReport:
        """What was dropped and why, in the shards that this rank and its workers have read."""
        return self._journal.report()

    def __getstate__(self) -> dict[str, Any]:
        state = {key: value for key, value in vars(self).items() if key != "_in_workers"}
        if get_spawning_popen() is not None:
            self._in_workers[0] = 1
            self._warn_of_accelerate()
            if process_group():
                state["_parents_ranks"] = self._ranks()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _in_workers=mmap.mmap(-1, 1))
