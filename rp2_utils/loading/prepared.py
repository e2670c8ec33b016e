"""The loader that Accelerate prepared around a stream, as Trainer's is.

Accelerate tells a dataset nothing, so the call stack is the only evidence. A forked worker has its
parent's stack.
"""

import logging
import mmap
import os
import sys
import weakref
from dataclasses import dataclass
from typing import Any

from rp2_utils.errors import UsageError
from rp2_utils.loading.loaders import calls_in, drop_early_iterator
from rp2_utils.loading.world import launcher, process_group
from rp2_utils.stored.checkpoints import PASS_NOTE, PassNote
from rp2_utils.stored.codec import from_json, to_json

_MODULE = "accelerate.data_loader"

log = logging.getLogger("rp2_utils")


class _PassEnd:
    """Takes the place of a loader's `end`, which its `__iter__` calls when a pass runs out."""

    def __init__(self) -> None:
        # Whether the loader reads a stream of ours. Shared with forked workers, which set it.
        self.is_ours = mmap.mmap(-1, 1)

    def __reduce__(self) -> tuple[Any, ...]:
        return _PassEnd, ()

    def __call__(self) -> None:
        running = sys._getframe(1).f_locals
        loader = PreparedLoader(running["self"], frozenset())
        type(loader.loader).end(loader.loader)
        if not self.is_ours[0]:
            return
        # A loader that does not dispatch leaves its last batch uncounted.
        batches = running.get("batch_index", 0) + ("current_batch" in running)
        # Trainer skips its steps in the first pass only, even if they took several.
        if batches < (skipped := loader.loader.skip_batches):
            raise UsageError(
                f"the run resumes after {skipped:,} batches, but a pass has only {batches:,}, "
                "and the checkpoint does not say where a later pass stood, so rows would repeat. "
                "To go on in a new order, pass ignore_data_skip=True to TrainingArguments, and "
                "call a TrainingStream's set_epoch with an unused number, or shuffle a stream of "
                "datasets with another seed. A TrainingStream with epochs=None resumes exactly."
            )
        if loader.divides_by_shards:
            log.warning(
                "This rank's shards have run out after %d batches, and other ranks may have more. "
                "Unless all ranks go on to the same number of steps, their next collective hangs. "
                "Count steps, or use a TrainingStream, which gives all ranks as many batches.",
                batches,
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

    @property
    def divides_by_shards(self) -> bool:
        """Whether each rank has shards of its own of a stream of `datasets`."""
        datasets = sys.modules.get("datasets")
        is_of_datasets = datasets and isinstance(self.loader.dataset, datasets.IterableDataset)
        return bool(is_of_datasets) and not self._dispatches and (process_group() or (0, 1))[1] > 1

    def watch_end(self, is_ours: bool = True) -> None:
        """Have the end of the pass checked, if it can go wrong."""
        # A stateful loader starts a pass while it is being made, before it has this attribute.
        if getattr(self.loader, "skip_batches", 0) or self.divides_by_shards:
            vars(self.loader).setdefault("end", _PassEnd()).is_ours[0] |= is_ours

    def refuse_wrong_state(self) -> None:
        if self._dispatches and self.is_stateful and (process_group() or launcher())[1] > 1:
            raise UsageError(
                "with use_stateful_dataloader on several ranks, Accelerate saves a wrong position "
                "while it dispatches batches, so a resumed run would skip or repeat rows. Pass "
                "dispatch_batches=False in its DataLoaderConfiguration. With a stream of datasets, "
                "the ranks then get different numbers of batches, so train for a count of steps, "
                "or use a TrainingStream."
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
        if PASS_NOTE not in state:  # it was saved before the first pass
            return PassNote(0, {}, "")
        return from_json(PassNote, state[PASS_NOTE], "the loader's state", "Use an earlier one.")

    def drop_finished_state(self) -> bool:
        """Drop a loaded state that is of a pass's end, and say whether it was.

        The loader would start a new pass anyway, but might read the whole of the old one first.
        """
        base = self.loader.base_dataloader
        if is_finished := bool(base.next_iter_state.get("_iterator_finished")):
            base.next_iter_state = None
        return is_finished

    def drop_early_iterator(self) -> bool:
        """Drop the iterator that a stateful loader makes in prepare(). Says if it had one."""
        return drop_early_iterator(self.loader.base_dataloader)

    def add_to_states(self, note: PassNote) -> None:
        # A strong reference would make a cycle, and keep a dropped loader's workers alive.
        base = weakref.ref(loader := self.loader.base_dataloader)
        plain, added = type(loader).state_dict, {PASS_NOTE: to_json(note)}
        loader.state_dict = lambda: plain(base()) | added


def prepared_loader() -> PreparedLoader | None:
    """The calling loader, if Accelerate prepared it."""
    calls = [
        (caller, method)
        for caller, method in calls_in(_MODULE)
        if issubclass(type(caller), _module().DataLoaderDispatcher | _module().DataLoaderShard)
    ]
    return PreparedLoader(calls[0][0], frozenset(name for _, name in calls)) if calls else None


def _module() -> Any:
    return sys.modules.get(_MODULE)


def _before_fork() -> None:
    """Inside a dataset of the user's, a stream may first be called in a worker.

    Only the parent sees the pass end, so it starts to watch now, and the worker confirms it.
    """
    if loader := prepared_loader():
        loader.watch_end(is_ours=False)


os.register_at_fork(before=_before_fork)
