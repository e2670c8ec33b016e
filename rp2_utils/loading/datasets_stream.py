"""The rows behind `load_dataset(streaming=True)`."""

import json
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

from datasets.iterable_dataset import ExamplesIterable

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.provenance import typed_recipe
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.loading.checkpoint import EXCLUSION_ADVICE, TAIL_ADVICE, without_tail
from rp2_utils.loading.prepared import prepared_loader
from rp2_utils.loading.spool import PAGE_ROWS, Journal, Spool
from rp2_utils.read.reader import Reader, ShardReader
from rp2_utils.steps.continuing import continuing, own_steps, refuse_unidentified_steps, step_advice
from rp2_utils.storage.read_ahead import prefetched
from rp2_utils.stored import migrations
from rp2_utils.stored.checkpoints import DatasetsState, move_state
from rp2_utils.stored.codec import damage_to, from_json, to_json
from rp2_utils.stored.settings import Settings, step_key

# `datasets` splits by node without waste only if this divides by the world size. Most divide it.
MOST_GROUPS = 15_360
_STATE, _CURE = "the stream's state", "Use an earlier one."


def groups_of(selection: Selection) -> list[range]:
    """What `datasets` sees as shards: ranges of positions, so that 6.3 million stay cheap."""
    total, count = len(selection), min(len(selection), MOST_GROUPS)
    return [range(total * n // count, total * (n + 1) // count) for n in range(count)]


def spools(
    reader: ShardReader, shards: Iterable[Shard], journal: Journal, reads_ahead: bool
) -> Iterator[tuple[Shard, Spool]]:
    """Each shard's rows. A spool is closed when the next is asked for."""
    # A copy, so that two passes at once do not share one queue of transfers.
    prefetcher = replace(reader) if reads_ahead and isinstance(reader, Reader) else None
    for shard in prefetched(shards, prefetcher):
        with Spool(prefetcher or reader, shard, journal) as spool:
            yield shard, spool


def _order_of(groups: list[range]) -> str:
    return digest_of([group.start for group in groups])


def _start_of(reader: Reader, groups: list[range]) -> DatasetsState:
    identity, keys = reader.identity(), (step_key(step.name) for step in own_steps(reader))
    steps = json.dumps({key: identity[key] for key in keys})
    return DatasetsState(digest_of(identity), _order_of(groups), steps)


def _resuming(reader: Reader, state: DatasetsState) -> Reader:
    """The reader that continues from the state. Refuses one that was saved with other options."""
    with damage_to(_STATE, _CURE):
        then = Settings.checked(json.loads(state.steps or "{}"))
    reader = continuing(reader, then)
    settings, versions = reader.identity(), {step.description.version for step in own_steps(reader)}
    if state.rows == digest_of(settings):
        return reader
    if versions == {migrations.version_for_unlisted_steps(state, settings)}:
        return reader
    advice = step_advice(then, then, reader) + (EXCLUSION_ADVICE if settings.exclude else "")
    if state.rows == digest_of(settings | Settings.of(shards=without_tail(reader))):
        advice += TAIL_ADVICE
    advice += migrations.datasets_state_advice(state, settings, typed_recipe(reader.options))
    advice += migrations.checkpoint_advice(settings, settings)
    raise UsageError(f"this state was saved with other options. Use the same ones.{advice}")


def _check_loader() -> None:
    if loader := prepared_loader():
        loader.refuse_wrong_state()
        loader.refuse_state_of_later_epoch()
        loader.watch_end()


class ShardStream(ExamplesIterable):
    """Resumes at the shard, where its base class would read the whole group again."""

    def __init__(self, kwargs: dict[str, Any], features: Any, reads_ahead: bool) -> None:
        super().__init__(None, kwargs)
        self._features, self._reads_ahead = features, reads_ahead

    @property
    def features(self) -> Any:
        """Spares `datasets` from casting each row. (`is_typed` would break `filter` on 3.6.)"""
        return self._features

    def _like(self, plain: ExamplesIterable) -> "ShardStream":
        return ShardStream(plain.kwargs, self._features, self._reads_ahead)

    def shuffle_data_sources(self, generator: Any) -> "ShardStream":
        # Not left to the base class, which on `datasets` 2 and 3 shuffles only as it iterates.
        deepcopy(generator).shuffle(groups := list(self.kwargs["groups"]))
        # A state may count its position in the base class's order, so that is kept too.
        base = ExamplesIterable(None, {"groups": self._groups_in_base_order})
        in_base_order = base.shuffle_data_sources(generator).kwargs["groups"]
        kwargs = self.kwargs | {"groups": groups, "groups_in_base_order": in_base_order}
        return ShardStream(kwargs, self._features, self._reads_ahead)

    @property
    def _groups_in_base_order(self) -> list[range]:
        groups: list[range] = self.kwargs.get("groups_in_base_order", self.kwargs["groups"])
        return groups

    def _groups_for(self, state: DatasetsState) -> list[range]:
        """The groups, in the order that this state's position counts in."""
        if state.order is None:
            return self._groups_in_base_order
        for groups in (self.kwargs["groups"], self._groups_in_base_order):
            if state.order == _order_of(groups):
                return list(groups)
        raise UsageError(
            "this state was saved with other shards, or another order of them, so rows would be "
            "lost and repeated. Give each node its own state, and use the same seed for shuffle, "
            "the same epoch, and the same numbers of nodes and workers."
        )

    def shard_data_sources(self, *args: Any, **arguments: Any) -> "ShardStream":
        return self._like(super().shard_data_sources(*args, **arguments))

    def reshard_data_sources(self) -> "ShardStream":
        return self._like(self)

    def _init_state_dict(self) -> dict[str, Any]:
        # `datasets` calls this as each pass starts. `__iter__` may run in a thread of its own.
        _check_loader()
        self._state_dict = self._start()
        return self._state_dict

    def __getstate__(self) -> dict[str, Any]:
        _check_loader()  # a spawned worker cannot see the loader
        return self.__dict__

    def _start(self) -> dict[str, Any]:
        return to_json(_start_of(self.kwargs["reader"], self.kwargs["groups"]))

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        stored = self._state_dict or self._start()
        state = from_json(DatasetsState, stored, _STATE, _CURE)
        reader, groups = _resuming(self.kwargs["reader"], state), self.kwargs["groups"]
        group, place, row = state.group, state.shard, state.row
        if group or place or row:
            refuse_unidentified_steps(reader, _STATE)
            groups = self._groups_for(state)
        stored.update(to_json(_start_of(reader, groups)))
        move_state(stored, group, place, row)
        positions = (position for one in groups[group:] for position in one)
        shards = map(reader.selection.__getitem__, islice(positions, place, None))
        for shard, spool in spools(reader, shards, self.kwargs["journal"], self._reads_ahead):
            after = (group, place + 1, 0) if place + 1 < len(groups[group]) else (group + 1, 0, 0)
            for page in range(row // PAGE_ROWS, spool.page_count):
                for example in spool.page(page).slice(row % PAGE_ROWS).to_pylist():
                    row += 1
                    move_state(stored, *(after if row == spool.rows else (group, place, row)))
                    yield f"{shard.tag}/{row}", example
            group, place, row = after
            move_state(stored, *after)
