"""The rows behind `load_dataset(streaming=True)`."""

from collections.abc import Iterator
from typing import Any

from datasets.iterable_dataset import ExamplesIterable

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.stored import check_version
from rp2_utils.errors import UsageError
from rp2_utils.read.spool import PAGE_ROWS, Spool

FORMAT_VERSION = 1
# `datasets` splits by node without waste only if this divides by the world size. Most divide it.
MOST_GROUPS = 15_360


def groups_of(selection: Selection) -> list[range]:
    """What `datasets` sees as shards: ranges of positions, so that 6.3 million stay cheap."""
    total, count = len(selection), min(len(selection), MOST_GROUPS)
    return [range(total * n // count, total * (n + 1) // count) for n in range(count)]


class ShardStream(ExamplesIterable):
    """Resumes at the shard, where its base class would read the whole group again."""

    def __init__(self, kwargs: dict[str, Any], identity: str, features: Any) -> None:
        super().__init__(None, kwargs)
        self.identity, self._features = identity, features

    @property
    def features(self) -> Any:
        """Spares `datasets` from casting each row. (`is_typed` would break `filter` on 3.6.)"""
        return self._features

    def _like(self, plain: ExamplesIterable) -> "ShardStream":
        return ShardStream(plain.kwargs, self.identity, self._features)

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
        identity = {"format_version": FORMAT_VERSION, "rows": self.identity}
        return identity | {"group": 0, "shard": 0, "row": 0}

    def __iter__(self) -> Iterator[tuple[str, dict[str, Any]]]:
        state = self._state_dict or self._start()
        check_version(state, FORMAT_VERSION, "the stream's state")
        if state["rows"] != self.identity:
            raise UsageError("this state is of a stream with other options. Use the same options.")
        groups, selection = self.kwargs["groups"], self.kwargs["selection"]
        while state["group"] < len(groups):
            group = groups[state["group"]]
            shard = selection[group[state["shard"]]]
            after = {"shard": state["shard"] + 1, "row": 0}
            if after["shard"] == len(group):
                after |= {"group": state["group"] + 1, "shard": 0}
            with Spool(self.kwargs["reader"], shard) as spool:
                row = state["row"]
                for page in range(row // PAGE_ROWS, spool.page_count):
                    for example in spool.page(page).slice(row % PAGE_ROWS).to_pylist():
                        row += 1
                        state.update(after if row == spool.rows else {"row": row})
                        yield f"{shard.tag}/{row}", example
            state.update(after)
