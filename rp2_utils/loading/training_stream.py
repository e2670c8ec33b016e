"""The workings of `TrainingStream`: the corpus as a deterministic, resumable, elastic iterable."""

import logging
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any, Self

from msgspec import structs

from rp2_utils.corpus.permutation import key_of
from rp2_utils.corpus.selection import Selection
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.loading.checkpoint import LoadedState, checkpoints_in, resuming, starting_point
from rp2_utils.loading.loaders import (
    drop_early_iterator,
    early_loader,
    rows_of_a_look,
    stateful_loader_with,
)
from rp2_utils.loading.mixer import Row, RowIterator, ShardOrder
from rp2_utils.loading.passes import MOST_REPEATED_ROWS, Passes
from rp2_utils.loading.prepared import PreparedLoader, prepared_loader
from rp2_utils.loading.spool import Journal, warn_of_nulls
from rp2_utils.loading.world import launcher, loader_worker, process_group
from rp2_utils.options import values
from rp2_utils.options.parsed import Options, parse_value
from rp2_utils.read.large_fetch import tell_of_stream
from rp2_utils.reports import ReadReport
from rp2_utils.steps.continuing import refuse_unidentified_steps
from rp2_utils.steps.pipeline import open_reader
from rp2_utils.steps.validation import VALIDATION, reading_split
from rp2_utils.stored.checkpoints import Checkpoint, PassNote, Slot, StreamOrder
from rp2_utils.stored.codec import to_json
from rp2_utils.work.look import after_look, refuse_urls

try:
    from torch.utils.data import IterableDataset
except ImportError:
    IterableDataset = object  # type: ignore[assignment,misc,unused-ignore]

# How many shards a worker mixes: in all, or for each language where there are weights.
WINDOW, WEIGHTED_WINDOW = 4, 2

log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class _Refusal:
    """A pass that fails at its first row.

    An error from `iter()` would kill a persistent worker, and its message would not reach the user.
    """

    message: str

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Row:
        raise UsageError(self.message)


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
        refuse_urls(reader, "A stream")
        reader.announce()
        reader = after_look(reader)
        warn_of_nulls(reader)
        tell_of_stream(reader)

        self._reader, self._shares = reader, shares or {"the selection": 1.0}
        self._is_endless = is_endless
        self._has_chosen_epochs = is_endless or options.epochs != "auto"
        epochs = options.epochs if isinstance(options.epochs, int) else 1
        self._orders = [
            ShardOrder(
                name,
                self._shards_of(name),
                str(options.seed) if options.shuffle else None,
                None if is_endless else epochs,
                window,
            )
            for name in self._shares
        ]
        order = StreamOrder(str(options.seed), options.shuffle, digest_of(shares))
        self._order_identity = structs.asdict(order)
        self._identity = dict(reader.identity().digests() | self._order_identity)
        self._given_ranks = (
            None if options.rank is None else (options.rank, options.world_size or 1)
        )
        # Set in the copy for a spawned worker, which has no process group or stack to look at.
        self._parents_ranks: tuple[int, int] | None = None
        self._journal = Journal.temporary(reader)
        self._loaded: LoadedState | None = None
        self._is_loaded_in_worker = False
        # A persistent worker's copy of this falls behind the count in `_passes`.
        self._loads = 0
        self._checkpoint: Checkpoint | None = None
        # How many rows the latest iterator had given when another epoch was set.
        self._left_at: int | None = None
        self._passes = Passes()
        # Accelerate's latest count of passes, or None if the user has set the epoch since.
        self._loaders_count: int | None = 0
        # In a worker's unfinished pass from its loader's state: the rows before it, and the epoch.
        self._resumed_at: tuple[int, int] | None = None
        # Set in the copy for a spawned worker.
        self._rows_of_a_look = 0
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

    def _check_ranks(self, warns: bool) -> None:
        """Refuse a way of reading on several ranks that would hang, or resume at a wrong row."""
        if loader := prepared_loader():
            loader.refuse_wrong_state()
            loader.watch_end()
            rank, world_size = process_group() or launcher()
            if warns and rank == 0 and world_size > 1 and not (loader.divides or self._given_ranks):
                log.warning(
                    "Accelerate prepared this loader for one data-parallel rank, so all %d ranks "
                    "get the same rows, as tensor parallelism needs. If they should differ, give "
                    "the stream rank and world_size.",
                    world_size,
                )
            return
        group_size = (process_group() or (0, 1))[1]
        if not self._has_chosen_epochs and group_size > 1 and self._ranks()[1] > 1:
            raise UsageError(
                "the ranks of torch.distributed get different numbers of rows in an epoch, so when "
                "one runs out, the others hang in their next collective. For training, pass "
                "epochs=None and count steps. For a pass with no collectives, pass epochs=1."
            )

    def set_epoch(self, epoch: int) -> None:
        """Give the next pass the order of this epoch, counted from 0. Call it on every rank.

        A checkpoint that was just loaded is still continued, in the epoch that it holds.
        """
        epoch = parse_value("set_epoch", epoch, values.whole(0))
        if epoch >= 2**63:
            raise UsageError(f"set_epoch: {epoch} is too large. Epochs are below 2**63.")
        self._passes.make_own()
        loader = prepared_loader()
        if not (loader and "set_epoch" in loader.methods):
            self._loaders_count, is_new = None, epoch != self._passes.shared.epoch
            self._move_to(epoch)
            if is_new:
                self._drop_early_pass()
            return
        # Accelerate's count starts at 0 in a resumed run, and omits a pass that was cut short. So
        # it only moves the epoch on, from where the user or a checkpoint has put it.
        steps = 0 if self._loaders_count is None else epoch - self._loaders_count
        self._loaders_count = epoch
        self._move_to(max(0, self._passes.shared.epoch + steps))
        if "__iter__" in loader.methods:
            self._before_pass_of(loader)

    def _move_to(self, epoch: int) -> None:
        if self._checkpoint and epoch != self._passes.shared.epoch:
            self._left_at = self._checkpoint.yielded
        self._passes.set_epoch(epoch)

    def _before_pass_of(self, loader: PreparedLoader) -> None:
        """Follow a prepared loader that resumes, and have a stateful one save the epoch."""
        loader.watch_end()
        if loader.loader.skip_batches:  # it resumes by reading again, as Trainer's does
            self._passes.forget_taken()
        if not loader.is_stateful:
            return
        epoch = self._passes.shared.epoch
        if note := loader.loaded_note():
            self._passes.forget_taken()
            if loader.drop_finished_state():
                self._move_to(max(epoch, note.epoch + 1))
            else:
                self._move_to(note.epoch)
                if note.identity and loader.hides_checkpoint:
                    self._check_reads_again(note)
        elif (epoch or self._loaded) and loader.drop_early_iterator():
            self._forget_early_pass()
        loader.add_to_states(self._note_of_next_pass())

    def _note_early_loader(self) -> None:
        if (identity := early_loader()) is not None:
            self._passes.shared.early_loader = identity

    def _drop_early_pass(self) -> None:
        """Have a loader start anew, if it began its pass for `state_dict()` and has not read it."""
        shared = self._passes.shared
        identity, shared.early_loader = shared.early_loader, 0
        loader = stateful_loader_with(identity) if identity else None
        if loader is not None and drop_early_iterator(loader):
            self._forget_early_pass()

    def _forget_early_pass(self) -> None:
        self._passes.forget_taken()
        if self._loaded:  # that pass may have used it
            self._loaded = LoadedState(self._loaded.checkpoints)

    def _note_of_next_pass(self) -> PassNote:
        earlier = self._to_continue(self._slot())
        epoch = earlier[0].epoch if earlier else self._passes.shared.epoch
        return PassNote(epoch, self._identity, digest_of(list(map(to_json, earlier))))

    def _check_reads_again(self, note: PassNote) -> None:
        """Refuse to resume unless the next pass has the rows of the one that was noted."""
        resuming(self._reader, self._order_identity, note.identity)
        if note.start != self._note_of_next_pass().start:
            raise UsageError(
                "the loader's state counts its batches from another start. Load into the stream "
                "the same state, if any, as in the run that saved it."
            )

    def _slot(self) -> Slot:
        return Slot(*self._ranks(), *(loader_worker() or (0, 1)))

    def _to_continue(self, slot: Slot) -> list[Checkpoint]:
        """The loaded checkpoints, if this worker's next pass starts from them."""
        if not self._loaded:
            return []
        checkpoints, shared = self._loaded.checkpoints, self._passes.shared
        if self._loaded.is_used(slot):
            is_cut_short = shared.restarts_at_checkpoint and not self._loaded.is_finished
            return checkpoints if is_cut_short else []
        # If their pass is over, continuing it would leave the later epoch that was set empty. A
        # worker that was given only its own checkpoint cannot tell, but its loader can.
        is_over = not self._is_loaded_in_worker and all(map(self._is_at_end, checkpoints))
        return [] if is_over and shared.epoch > checkpoints[0].epoch else checkpoints

    def _is_at_end(self, at: Checkpoint) -> bool:
        return all(order.is_finished(at.work[order.name]) for order in self._orders)

    def _start(self, earlier: list[Checkpoint] | None = None) -> Checkpoint:
        slot = self._slot()
        sizes = {order.name: len(order.selection) for order in self._orders}
        earlier = self._to_continue(slot) if earlier is None else earlier
        return starting_point(earlier, slot, self._identity, sizes, self._passes.shared.epoch)

    def __iter__(self) -> Iterator[Row]:
        """Start from a loaded state whose pass is unfinished, or else at the epoch's beginning."""
        if not (is_worker := loader_worker() is not None):
            self._passes.make_own()
        self._note_early_loader()  # before the epoch is read, which the parent may be setting
        slot, shared, options = self._slot(), self._passes.shared, self._reader.options
        at = self._start(earlier := self._to_continue(slot))
        self._check_ranks(warns=slot.worker == 0)
        position = key_of(slot.rank, at.epoch if options.shuffle else 0)
        taken = self._passes.taken_from(position, slot.worker)
        loaded, self._resumed_at = self._loaded, None
        if is_first := bool(loaded and not loaded.is_used(slot)):
            taken.rows = 0
            if slot.worker == 0:
                shared.epoch = max(shared.epoch, at.epoch)
                shared.restarts_at_checkpoint = bool(earlier) and not self._is_loaded_in_worker
            if self._is_loaded_in_worker:
                epoch = max(shared.epoch, at.epoch)
                self._resumed_at = at.yielded, epoch
                shared.resuming[slot.worker] = epoch + 1 if self._is_endless else 0
        if message := self._refusal_of_pass(is_first, taken.rows):
            if is_worker:
                return _Refusal(message)
            raise UsageError(message)
        at_end = None
        if loaded and (is_first or earlier):
            loaded.mark_used(slot)
            at_end = partial(self._end_resumed_pass, loaded, slot)
            if self._is_at_end(at):  # a stateful loader drops such a pass unread
                at_end()
        self._checkpoint, self._left_at, self._in_workers[0] = at, None, is_worker
        shares = list(self._shares.values())
        return RowIterator(self._reader, self._journal, self._orders, shares, at, taken, at_end)

    def _end_resumed_pass(self, loaded: LoadedState, slot: Slot) -> None:
        loaded.mark_ended(slot)
        self._resumed_at, self._passes.shared.resuming[slot.worker] = None, 0

    def _refusal_of_pass(self, is_first_since_load: bool, rows_taken: int) -> str | None:
        options = self._reader.options
        has_missed_load = self._loads != self._passes.shared.loads
        if loader_worker() and has_missed_load and not self._is_loaded_in_worker:
            return (
                "a state was loaded into the stream after this loader's persistent workers had "
                "started, and it cannot reach them. Make a new DataLoader."
            )
        if is_first_since_load or options.split == VALIDATION:
            return None
        if self._passes.is_resume_cut_short:
            return (
                "the pass from the loader's checkpoint was left unfinished, and the checkpoint "
                "went with it, so this pass would repeat the rows before it. Keep one iterator, or "
                "call the loader's load_state_dict again. To leave the checkpoint's epoch, call "
                "the stream's set_epoch with a new number."
            )
        look = rows_of_a_look() or self._rows_of_a_look
        if not self._is_endless or rows_taken < max(MOST_REPEATED_ROWS, look + 1):
            return None
        return (
            "this endless stream would start again from the same position, and repeat the rows "
            f"that it has given ({rows_taken:,}, with those that a loader prefetched). Keep one "
            "iterator, as in batches = iter(loader), and take every batch from that. Or "
            + ("" if options.shuffle else "pass shuffle=True, and ")
            + "call the stream's set_epoch with a new number before each pass."
        )

    def state_dict(self) -> dict[str, Any]:
        """Small JSON that says where this process's latest iterator stands.

        Before the first pass, or once another epoch is set, it says where the next will start.
        """
        if self._in_workers[0] and loader_worker() is None:
            raise UsageError(
                "this stream is being read by DataLoader workers, and only they know their "
                "positions. Use torchdata's StatefulDataLoader, and save the loader's state_dict()."
            )
        latest = self._checkpoint
        # A stateful loader asks after each batch. Until there is one, the pass may be a finished
        # one, which the loader replaces by itself.
        if latest and self._resumed_at and latest.yielded > self._resumed_at[0]:
            self._passes.shared.resuming[latest.slot.worker] = self._resumed_at[1] + 1
        return to_json(latest if latest and latest.yielded != self._left_at else self._start())

    def load_state_dict(self, state: Mapping[str, Any] | list[Any]) -> None:
        """Resume from a state or, on any number of ranks and workers, from all ranks' states.

        Each state is one from `state_dict()`, or from a StatefulDataLoader's.
        """
        checkpoints = checkpoints_in(state)
        for checkpoint in checkpoints:
            reader = resuming(self._reader, self._order_identity, checkpoint.identity)
        refuse_unidentified_steps(reader, "the checkpoint")
        self._reader, self._identity = reader, checkpoint.identity
        self._loaded, self._checkpoint = LoadedState(checkpoints), None
        self._in_workers[0] = self._is_loaded_in_worker = loader_worker() is not None
        if not self._is_loaded_in_worker:
            self._passes.make_own()
            self._drop_early_pass()
            self._passes.forget_resuming()
            self._passes.shared.loads += 1
            self._loads = self._passes.shared.loads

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
            self._check_ranks(warns=True)
            self._note_early_loader()
            state["_rows_of_a_look"] = rows_of_a_look()
            if process_group():
                state["_parents_ranks"] = self._ranks()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _in_workers=mmap.mmap(-1, 1))
