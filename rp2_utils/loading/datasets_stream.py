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
from rp2_utils.dest.corrections import earlier_bound_advice, with_earlier_bound
from rp2_utils.dest.provenance import EXCLUSION_ADVICE, step_advice
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.loading.prepared import prepared_loader
from rp2_utils.loading.spool import PAGE_ROWS, Journal, Spool
from rp2_utils.read.reader import Reader, ShardReader
from rp2_utils.steps.user_steps import recorded_without_inputs
from rp2_utils.storage.read_ahead import prefetched
from rp2_utils.stored.versions import check_version

FORMAT_VERSION = 2
# `datasets` splits by node without waste only if this divides by the world size. Most divide it.
MOST_GROUPS = 15_360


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


def _steps_of(reader: Reader) -> str:
    """As text, because `datasets` merges a dict that it loads into the one that is there."""
    identity = reader.identity()
    return json.dumps({key: identity[key] for key in identity if key.startswith("step ")})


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
        # The base class's list is the one that states of version 1 count in.
        base = ExamplesIterable(None, {"groups": self._groups_of_version_1})
        earlier = base.shuffle_data_sources(generator).kwargs["groups"]
        kwargs = self.kwargs | {"groups": groups, "groups_of_version_1": earlier}
        return ShardStream(kwargs, self._features, self._reads_ahead)

    @property
    def _groups_of_version_1(self) -> list[range]:
        groups: list[range] = self.kwargs.get("groups_of_version_1", self.kwargs["groups"])
        return groups

    def _groups_for(self, state: dict[str, Any]) -> list[range]:
        """The groups, in the order that this state's position counts in."""
        if state["format_version"] == 1:  # it did not record its order
            return self._groups_of_version_1
        for groups in (self.kwargs["groups"], self._groups_of_version_1):
            if state["order"] == _order_of(groups):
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
        reader = self.kwargs["reader"]
        identity = {
            "format_version": FORMAT_VERSION,
            "rows": digest_of(reader.identity()),
            "order": _order_of(self.kwargs["groups"]),
            "steps": _steps_of(reader),
        }
        return identity | {"group": 0, "shard": 0, "row": 0}

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        state = self._state_dict or self._start()
        check_version(state, FORMAT_VERSION, "the stream's state")
        reader: Reader = self.kwargs["reader"]
        is_recorded = state["format_version"] > 1
        steps = json.loads(state["steps"]) if is_recorded else recorded_without_inputs(reader)
        reader = reader.continuing(steps)
        if state["rows"] != digest_of(reader.identity()):
            advice = step_advice(steps, steps, reader)
            advice += EXCLUSION_ADVICE if reader.options.exclude else ""
            if state["rows"] == digest_of(with_earlier_bound(reader).identity()):
                advice += earlier_bound_advice(reader)
            reader = reader.as_in_version_1()
            if state["rows"] != digest_of(reader.identity()):
                raise UsageError(
                    "this state was saved with other options. Use the same ones. If the source is "
                    'an export and you pass a filter, try partition="head_middle".' + advice
                )
            reader.warn_of_outdated_steps()
        has_begun = any(state[key] for key in ("group", "shard", "row"))
        if reader.unidentified_steps and has_begun:
            raise reader.refusal_to_reuse("the stream's state")
        groups = self._groups_for(state) if has_begun else self.kwargs["groups"]
        state.update(
            format_version=FORMAT_VERSION, order=_order_of(groups), steps=_steps_of(reader)
        )
        selection = reader.selection
        positions = (position for group in groups[state["group"] :] for position in group)
        shards = map(selection.__getitem__, islice(positions, state["shard"], None))
        for shard, spool in spools(reader, shards, self.kwargs["journal"], self._reads_ahead):
            after = {"shard": state["shard"] + 1, "row": 0}
            if after["shard"] == len(groups[state["group"]]):
                after |= {"group": state["group"] + 1, "shard": 0}
            row = state["row"]
            for page in range(row // PAGE_ROWS, spool.page_count):
                for example in spool.page(page).slice(row % PAGE_ROWS).to_pylist():
                    row += 1
                    state.update(after if row == spool.rows else {"row": row})
                    yield f"{shard.tag}/{row}", example
            state.update(after)
