"""The loader that Accelerate prepared around a stream, as Trainer's is.

Accelerate tells a dataset nothing, so the call stack is the only evidence. A forked worker has its
parent's stack.
"""

import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Annotated, Any

import msgspec

from rp2_utils.corpus.versions import check_version
from rp2_utils.errors import UsageError
from rp2_utils.loading.world import launcher, process_group

FORMAT_VERSION = 1
_KEY = "rp2_utils.pass"


class PassNote(msgspec.Struct):
    """What we add to the state of a stateful loader, to say which pass it was saved in.

    Accelerate does not save its count of passes. On several ranks it also hides the stream's own
    checkpoint from the loader, which then resumes by reading the pass again up to its batch. So
    the note also has the stream's `identity`, and a digest of where the pass had its `start`.
    """

    epoch: Annotated[int, msgspec.Meta(ge=0)]
    identity: dict[str, Any]
    start: str
    format_version: int = FORMAT_VERSION


@dataclass(frozen=True)
class Skip:
    """The batches that a loader skips to resume, and the stream's rows in each, on all ranks."""

    batches: int
    rows_in_each: int

    def refuse_if_past_end(self, rows_by_worker: list[int]) -> None:
        """Trainer skips its steps in the first pass only, even if they took several."""
        most = sum(-(-rows // self.rows_in_each) for rows in rows_by_worker)
        if most < self.batches:
            raise UsageError(
                f"the run resumes after {self.batches:,} batches, but a pass has at most {most:,}, "
                "and the checkpoint does not say where a later pass stood, so rows would repeat. "
                "To go on with a new epoch, pass ignore_data_skip=True to TrainingArguments, and "
                "call the stream's set_epoch with an unused number. A run with epochs=None "
                "resumes exactly."
            )


@dataclass(frozen=True)
class PreparedLoader:
    """One of Accelerate's loaders, and the names of its methods that are running."""

    loader: Any
    methods: frozenset[str]

    @property
    def _dispatches(self) -> bool:
        # Its __class__ is that of the loader which it wraps.
        return issubclass(type(self.loader), _module().DataLoaderDispatcher)

    @property
    def divides(self) -> bool:
        """Whether the loader divides the rows among ranks itself.

        It reads on the first rank and hands batches out, or reads everything on each rank and keeps
        a share. A loader for ranks that all share one copy of a model does neither.
        """
        return self._dispatches or self.hides_checkpoint

    @property
    def hides_checkpoint(self) -> bool:
        """Whether the stream is inside Accelerate's wrapper, which has no `state_dict`."""
        return isinstance(self.loader.dataset, _module().IterableDatasetShard)

    @property
    def is_stateful(self) -> bool:
        return bool(getattr(self.loader, "use_stateful_dataloader", False))

    def skip_in(self, stream: object) -> Skip | None:
        """What the loader skips, unless this rank cannot tell that from the stream's rows."""
        loader, dataset, shares = self.loader, self.loader.dataset, 1
        if self.hides_checkpoint:
            dataset, shares = dataset.dataset, dataset.num_processes
        elif self._dispatches:
            if loader.state.process_index:
                return None
            shares = 1 if loader.split_batches or loader.submesh_tp else loader.state.num_processes
        if not loader.skip_batches or dataset is not stream:
            return None
        return Skip(loader.skip_batches, (loader.batch_size or 1) * shares)

    def refuse_wrong_state(self) -> None:
        if self._dispatches and self.is_stateful and (process_group() or launcher())[1] > 1:
            raise UsageError(
                "with use_stateful_dataloader on several ranks, Accelerate saves a wrong position "
                "while it dispatches batches, so a resumed run would skip or repeat rows. Pass "
                "dispatch_batches=False in its DataLoaderConfiguration."
            )

    def refuse_state_of_later_epoch(self) -> None:
        """For a stream of `datasets`, which ignores a state from another epoch than its own."""
        dataset = self.loader.dataset
        state = getattr(dataset, "_starting_state_dict", None) or {}
        if (epoch := state.get("epoch", 0)) > getattr(dataset, "epoch", 0):
            raise UsageError(
                f"the loaded state is of epoch {epoch}, but Accelerate has set epoch "
                f"{dataset.epoch}, so the stream would start over. Call the prepared loader's "
                f"set_epoch({epoch}) first, or set_epoch({epoch + 1}) if that epoch was finished."
            )

    def loaded_note(self) -> PassNote | None:
        """The note in the state that a stateful loader is about to resume from, if there is one."""
        if (state := self.loader.base_dataloader.next_iter_state) is None:
            return None
        if _KEY not in state:  # it was saved before the first pass, or when all had one order
            return PassNote(0, {}, "")
        stored = check_version(state[_KEY], FORMAT_VERSION, "the loader's state")
        try:
            return msgspec.convert(stored, PassNote)
        except msgspec.ValidationError as error:
            raise UsageError(
                f"the loader's state is damaged ({error}). Use an earlier one."
            ) from None

    def drop_finished_state(self) -> bool:
        """Drop a loaded state that is of a pass's end, and say whether it was.

        The loader would start a new pass anyway, but might read the whole of the old one first.
        """
        base = self.loader.base_dataloader
        if is_finished := bool(base.next_iter_state.get("_iterator_finished")):
            base.next_iter_state = None
        return is_finished

    def drop_early_iterator(self) -> bool:
        """Drop the iterator that a stateful loader makes in prepare(), and say whether it had one.

        It would serve the first pass, and knows of no epoch or state that was set since.
        """
        base = self.loader.base_dataloader
        if has_one := bool(base._initial_iter_for_state_dict):
            base.load_state_dict({})
        return has_one

    def add_to_states(self, note: PassNote) -> None:
        # A strong reference would make a cycle, and keep a dropped loader's workers alive.
        base = weakref.ref(loader := self.loader.base_dataloader)
        plain, added = type(loader).state_dict, {_KEY: msgspec.to_builtins(note)}
        loader.state_dict = lambda: plain(base()) | added


def prepared_loader() -> PreparedLoader | None:
    """The calling loader, if Accelerate prepared it."""
    calls = list(_calls_of_loaders())
    return PreparedLoader(calls[0][0], frozenset(name for _, name in calls)) if calls else None


def _module() -> Any:
    return sys.modules.get("accelerate.data_loader")


def _calls_of_loaders() -> Iterator[tuple[Any, str]]:
    module = _module()
    frame: FrameType | None = sys._getframe()
    while module and frame:
        if frame.f_globals is vars(module):
            caller = frame.f_locals.get("self")
            if issubclass(type(caller), module.DataLoaderDispatcher | module.DataLoaderShard):
                yield caller, frame.f_code.co_name
        frame = frame.f_back
