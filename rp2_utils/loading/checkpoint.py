"""A worker's checkpoint, and where a worker starts given the checkpoints of an earlier run."""

import copy
import ctypes
import multiprocessing
from collections.abc import Iterator, Mapping
from multiprocessing.context import get_spawning_popen
from typing import Any

from rp2_utils.dest.provenance import typed_recipe
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.loading.lanes import deal
from rp2_utils.loading.world import MOST_WORKERS
from rp2_utils.options.declared import PARTITIONS
from rp2_utils.read.reader import Reader
from rp2_utils.steps.continuing import continuing, own_steps, step_advice
from rp2_utils.stored import migrations
from rp2_utils.stored.checkpoints import Checkpoint, Slot, is_checkpoint
from rp2_utils.stored.codec import from_json, to_json
from rp2_utils.stored.settings import Settings, step_key

_MAX_DEPTH = 8


TAIL_ADVICE = ' It was saved without the tail shards: pass partition="head_middle".'
EXCLUSION_ADVICE = " If exclude is as it was, it now names other texts in the source."


def without_tail(reader: Reader) -> str:
    """The digest of the reader's shards, were it to leave out the tail."""
    return reader.selection.in_buckets(PARTITIONS["head_middle"]).digest()


def resuming(reader: Reader, order: Mapping[str, Any], identity: Mapping[str, Any]) -> Reader:
    """The reader that continues a checkpoint with this identity. Refuses one of another stream."""
    then = Settings(identity)
    reader = continuing(reader, then)
    settings = reader.identity()
    # Where a checkpoint has only a digest of a step, the user may give that as its version.
    versions = {step_key(step.name): step.description.version for step in own_steps(reader)}
    vouched = {key: version for key, version in versions.items() if then.get(key) == version}
    if changed := then.differences(settings.digests() | order | vouched):
        advice = step_advice(changed, then, reader)
        advice += EXCLUSION_ADVICE if Settings.exclude in changed and settings.exclude else ""
        advice += (
            TAIL_ADVICE
            if then.shards == digest_of(without_tail(reader)) != digest_of(settings.shards)
            else ""
        )
        if Settings.filter in changed:
            advice += migrations.bound_advice(then, settings, typed_recipe(reader.options))
        raise UsageError(
            f"the checkpoint is of a stream that differs in {' and '.join(changed)}. Build the "
            f"stream with the same options and seed as before.{advice}"
            + migrations.checkpoint_advice(changed, settings)
        )
    return reader


def checkpoints_in(state: object) -> list[Checkpoint]:
    """From our own state, a StatefulDataLoader's, or a list of either."""
    cure = "Use an earlier one."
    found = [from_json(Checkpoint, one, "the checkpoint", cure) for one in _ours(state, _MAX_DEPTH)]
    if not found:
        raise UsageError("this holds no state of a TrainingStream. Pass what state_dict() gave.")
    runs = {(one.deal, one.epoch, one.slot.world_size, one.slot.workers) for one in found}
    if len(runs) > 1 or len({one.slot for one in found}) < len(found):
        raise UsageError(
            "the states repeat a rank, or are of different runs or epochs. Give each rank's once."
        )
    return sorted(found, key=lambda checkpoint: checkpoint.slot)


def _ours(state: object, depth: int) -> Iterator[Mapping[str, Any]]:
    if isinstance(state, Mapping) and is_checkpoint(state):
        yield state
    elif isinstance(state, Mapping | list | tuple) and depth:
        if isinstance(state, Mapping) and state.get("_steps_since_snapshot"):
            raise UsageError(
                "the loader's state lies between two of its snapshots, so rows would repeat. "
                "Save with snapshot_every_n_steps=1, or at a multiple of it."
            )
        for item in state.values() if isinstance(state, Mapping) else state:
            yield from _ours(item, depth - 1)


def starting_point(
    earlier: list[Checkpoint],
    slot: Slot,
    identity: dict[str, Any],
    sizes: Mapping[str, int],
    epoch: int,
) -> Checkpoint:
    """The slot's own checkpoint if the layout is the same, or else its share of what is left.

    With no earlier checkpoints, it is the slot's share of `epoch`.
    """
    for checkpoint in earlier:
        if checkpoint.slot == slot:
            return copy.deepcopy(checkpoint)
    if earlier and len(earlier) < (old := earlier[0].slot).count:
        raise UsageError(
            f"the checkpoint covers {len(earlier)} of the {old.count} workers of a run on "
            f"{old.world_size} rank(s), and rank {slot.rank} of {slot.world_size} with "
            f"{slot.workers} worker(s) is not among them. Pass the list of all ranks' states to "
            "the stream's load_state_dict. If only one rank's checkpoint is saved, as under "
            "Lightning, gather the states first with torch.distributed.all_gather_object: see "
            "GatheringLoader in docs/streaming.md. If the others are lost, load no state into the "
            "stream or loader, and start with another seed."
        )
    work = {
        name: deal([one.work[name] for one in earlier], size, slot.index, slot.count)
        for name, size in sizes.items()
    }
    dealt = digest_of(list(map(to_json, earlier)))
    return Checkpoint(identity, dealt, slot, 0, work, earlier[0].epoch if earlier else epoch)


class _Mark(ctypes.Structure):
    """A worker's latest pass from the checkpoints: among how many workers, and whether it ended."""

    _fields_ = (("workers", ctypes.c_uint16), ("has_ended", ctypes.c_bool))


class LoadedState:
    """Loaded checkpoints, and which workers have started or finished a pass from them.

    A DataLoader gives each pass's workers new copies of this, so the marks of use are in shared
    memory. Worker n writes mark n.
    """

    def __init__(self, checkpoints: list[Checkpoint], marks: Any = None) -> None:
        self.checkpoints = checkpoints
        if marks is None or isinstance(marks, bytes):
            content, marks = marks or b"", multiprocessing.RawArray(_Mark, MOST_WORKERS)
            ctypes.memmove(marks, content, len(content))
        self._marks = marks

    def is_used(self, slot: Slot) -> bool:
        """Whether this worker's pass is not the first since loading."""
        other_layouts = {mark.workers for mark in self._marks} - {0, slot.workers}
        return bool(other_layouts or self._marks[slot.worker].workers)

    @property
    def is_finished(self) -> bool:
        """Whether all workers of the latest pass have read to the end."""
        marks = self._marks[: self._marks[0].workers]
        return bool(marks) and all(mark.has_ended and mark.workers == len(marks) for mark in marks)

    def mark_used(self, slot: Slot) -> None:
        self._marks[slot.worker] = _Mark(slot.workers, False)

    def mark_ended(self, slot: Slot) -> None:
        self._marks[slot.worker].has_ended = True

    def __reduce__(self) -> tuple[Any, ...]:
        # Shared memory can be passed on only to a process that is being started.
        is_for_worker = get_spawning_popen() is not None
        return LoadedState, (self.checkpoints, self._marks if is_for_worker else bytes(self._marks))
