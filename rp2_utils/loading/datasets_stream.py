"""The rows behind `load_dataset(streaming=True)`."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from datasets.iterable_dataset import ExamplesIterable

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.versions import check_version, digest_of
from rp2_utils.errors import UsageError
from rp2_utils.loading.spool import PAGE_ROWS, Journal, Spool
from rp2_utils.read.reader import Reader, ShardReader
from rp2_utils.storage.read_ahead import prefetched

FORMAT_VERSION = 1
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

    def shuffle_data_sources(self, *args: Any, **arguments: Any) -> "ShardStream":
        return self._like(super().shuffle_data_sources(*args, **arguments))

    def shard_data_sources(self, *args: Any, **arguments: Any) -> "ShardStream":
        return self._like(super().shard_data_sources(*args, **arguments))

    def reshard_data_sources(self) -> "ShardStream":
        return self._like(self)

    def _init_state_dict(self) -> dict[str, Any]:
        self._state_dict = self._start()
        return self._state_dict

    def _start(self) -> dict[str, Any]:
        identity = {
            "format_version": FORMAT_VERSION,
            "rows": digest_of(self.kwargs["reader"].identity()),
        }
        return identity | {"group": 0, "shard": 0, "row": 0}

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        state = self._state_dict or self._start()
        check_version(state, FORMAT_VERSION, "the stream's state")
        reader: Reader = self.kwargs["reader"]
        if state["rows"] != digest_of(reader.identity()):
            reader = reader.as_in_version_1()
            if state["rows"] != digest_of(reader.identity()):
                raise UsageError(
                    "this state was saved with other options. Use the same ones. If the source is "
                    'an export and you pass a filter, try partition="head_middle".'
                )
            reader.warn_of_outdated_steps()
        if reader.unidentified_steps and state != self._start():
            raise reader.refusal_to_reuse("the stream's state")
        groups, selection = self.kwargs["groups"], reader.selection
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
