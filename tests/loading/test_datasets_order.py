"""The order of the shards in `load_dataset(streaming=True)`, and the states that count in it."""

from itertools import islice

import datasets
import pytest
from datasets.distributed import split_dataset_by_node

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora, plain


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return corpora.numbered(tmp_path_factory.mktemp("order"), [5] * 8)


def stream(source, seed=None):
    rows = rp2_utils.load_dataset(source=source, columns="doc_id", streaming=True, split="train")
    return rows if seed is None else rows.shuffle(seed=seed, buffer_size=1)


def state_after(rows, count):
    list(islice(rows, count))
    return rows.state_dict()


def test_the_seed_and_the_epoch_reorder_the_shards(root):
    (later := stream(root, 0)).set_epoch(1)
    orders = [plain.ids(rows) for rows in (stream(root), stream(root, 0), stream(root, 1), later)]
    assert len(set(map(tuple, orders))) == 4
    assert all(sorted(order) == sorted(orders[0]) for order in orders)


@pytest.mark.parametrize("change", ["node", "seed"])
def test_a_state_of_other_shards_is_refused(root, change):
    def rows(number):
        if change == "node":
            return split_dataset_by_node(stream(root), number, 2)
        return stream(root, number)

    state = state_after(rows(0), 12)
    (same := rows(0)).load_state_dict(state)
    assert list(same)
    (other := rows(1)).load_state_dict(state)
    with pytest.raises(UsageError, match="other shards, or another order"):
        list(other)


def as_version_1(state):
    if isinstance(state, list):
        return [as_version_1(one) for one in state]
    if not isinstance(state, dict):
        return state
    if "order" in state:
        return {key: state[key] for key in state.keys() - {"order"}} | {"format_version": 1}
    return {key: as_version_1(value) for key, value in state.items()}


def test_a_shuffled_streams_state_of_version_1_continues_in_its_order(root):
    # In that version, `datasets` 2 and 3 left the shards in order.
    seed = None if int(datasets.__version__.split(".")[0]) < 4 else 0
    state = state_after(stream(root, seed), 12)
    (expected := stream(root, seed)).load_state_dict(state)
    (rows := stream(root, 0)).load_state_dict(as_version_1(state))
    assert plain.ids(rows) == plain.ids(expected) != []
    (again := stream(root, 0)).load_state_dict(state_after(rows, 3))
    assert set() < set(plain.ids(again)) < set(plain.ids(expected))
