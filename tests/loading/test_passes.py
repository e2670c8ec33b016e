"""Several passes over one stream: their epochs, their checkpoints, and passes that would repeat."""

import json
import pickle
from itertools import islice

import pytest
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import rp2_utils
from rp2_utils import TrainingStream, UsageError
from tests.support import corpora, plain

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REPEAT = "Keep one iterator.*set_epoch"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return corpora.numbered(tmp_path_factory.mktemp("passes"), [30, 3, 17, 40])


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """One shard, so that a few thousand rows take only a few reads."""
    return corpora.numbered(tmp_path_factory.mktemp("large"), [700])


def stream(source, epoch=None, state=None, **options):
    rows = TrainingStream(source=source, columns="doc_id", **options)
    if state:
        rows.load_state_dict(json.loads(json.dumps(state)))
    if epoch is not None:
        rows.set_epoch(epoch)
    return rows


def ids(rows, count=None):
    return plain.ids(islice(rows, count))


def read(batches, count=None):
    return [row["doc_id"] for batch in islice(batches, count) for row in batch]


def loader(rows, workers=0, size=5, kind=DataLoader, **how):
    return kind(rows, batch_size=size, num_workers=workers, collate_fn=list, **how)


def prepared(rows, workers=0, stateful=False, size=5):
    return prepare_data_loader(loader(rows, workers, size), use_stateful_dataloader=stateful)


def state_after(rows, count=None):
    ids(rows, count)
    return rows.state_dict()


def test_each_epoch_has_every_row_in_an_order_of_its_own(root):
    rows, orders = stream(root), []
    for epoch in (0, 1, 2, 1):
        rows.set_epoch(epoch)
        orders.append(ids(rows))
    assert orders[0] == ids(stream(root))
    assert orders[1] == orders[3] == ids(pickle.loads(pickle.dumps(rows)))
    assert len(set(map(tuple, orders))) == 3
    shares = [ids(stream(root, 2, rank=rank, world_size=3)) for rank in range(3)]
    for found in (*orders, [one for share in shares for one in share]):
        assert sorted(found) == sorted(plain.ids(plain.rows(root)))


@pytest.mark.parametrize("epoch", [-1, 1.5, None, 2**64])
def test_an_epoch_is_a_whole_number_of_a_sane_size(root, epoch):
    with pytest.raises(UsageError, match="set_epoch"):
        stream(root).set_epoch(epoch)


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_the_epoch_reaches_persistent_workers(root, context):
    rows = stream(root)
    batches = loader(rows, 2, persistent_workers=True, multiprocessing_context=context)
    found = []
    for epoch in range(2):
        rows.set_epoch(epoch)
        found.append(read(batches))
    assert found[0] != found[1] == read(loader(stream(root, 1), 2))


def test_an_epoch_that_a_worker_sets_is_that_workers_alone(root):
    class Twice(IterableDataset):
        def __iter__(self):
            for epoch in (1, 2):
                rows.set_epoch(epoch)
                yield from rows

    rows = stream(root)
    assert sorted(read(loader(Twice(), 2))) == sorted(2 * ids(stream(root)))
    assert ids(rows) == ids(stream(root))


@pytest.mark.parametrize("epoch", [None, 0, 3, 4])
def test_a_checkpoint_continues_in_its_epoch_whichever_is_set(root, epoch):
    state = state_after(stream(root, 3), 20)
    rows = stream(root, epoch, state)
    assert ids(rows) == ids(stream(root, 3))[20:]
    rows.set_epoch(5)
    assert ids(rows) == ids(stream(root, 5))
    shares = [ids(stream(root, epoch, [state], rank=rank, world_size=2)) for rank in range(2)]
    assert sorted(shares[0] + shares[1]) == sorted(ids(stream(root, 3))[20:])


def test_a_checkpoint_between_two_epochs_starts_the_second(root):
    finished = state_after(rows := stream(root, 3))
    assert ids(stream(root, 3, finished)) == []
    assert ids(stream(root, 4, finished)) == ids(stream(root, 4))
    rows.set_epoch(4)
    assert ids(stream(root, state=rows.state_dict())) == ids(stream(root, 4))


def test_a_pass_that_goes_on_after_set_epoch_keeps_its_checkpoint(root):
    ids(running := iter(rows := stream(root)), 5)
    rows.set_epoch(1)
    ids(running, 5)
    assert ids(stream(root, state=rows.state_dict())) == ids(running)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_the_usual_loop(root, workers):
    def stateful(epoch, state=None):
        batches = loader(stream(root, epoch), workers, kind=StatefulDataLoader)
        batches.load_state_dict(state or {})
        return batches

    before = read(running := iter(batches := stateful(3)), 4)
    middle, rest, end = batches.state_dict(), read(running), batches.state_dict()
    resumed = stateful(None, middle)
    assert (read(resumed), read(resumed)) == (rest, before + rest)
    assert read(stateful(4, end)) == read(stateful(4)) != before + rest


@pytest.mark.parametrize("stateful", [False, True])
def test_accelerate_counts_on_from_a_checkpoint_in_the_stream(root, stateful):
    state = state_after(stream(root, 3), 20)
    early = prepared(stream(root, state=state), stateful=stateful)
    late = prepared(rows := stream(root), stateful=stateful)
    rows.load_state_dict(state)
    for batches in (early, late):
        assert [read(batches), read(batches)] == [ids(stream(root, 3))[20:], ids(stream(root, 4))]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_accelerates_stateful_loader_resumes_in_its_epoch(root, workers):
    def order(epoch):
        return read(loader(stream(root, epoch), workers))

    batches = prepared(stream(root), workers, stateful=True)
    assert [read(batches), read(batches)] == [order(0), order(1)]
    end, before, middle = batches.state_dict(), read(batches, 4), batches.state_dict()
    for state, expected in ((end, order(2)), (middle, order(2)[len(before) :])):
        (batches := prepared(stream(root), workers, stateful=True)).load_state_dict(state)
        assert [read(batches), read(batches)] == [expected, order(3)]


@pytest.mark.parametrize(("workers", "stateful"), [(0, False), (0, True), (1, True)])
def test_accelerate_does_not_undo_the_users_epoch(root, workers, stateful):
    batches = prepared(rows := stream(root, epochs=None), workers, stateful)
    for epoch in (5, 6):
        rows.set_epoch(epoch)
        assert read(batches, 4) == ids(stream(root, epoch), 20)


class Around(IterableDataset):
    """A dataset of the user's, which makes two items of each row and has no `set_epoch`."""

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        for row in self.rows:
            yield from (row, row)


def skipping(rows, skipped, dispatch=False, workers=0):
    how = {"dispatch_batches": dispatch, "put_on_device": dispatch, "device": "cpu"}
    batches = DataLoader(rows, 5, num_workers=workers, collate_fn=lambda x: torch.zeros(len(x)))
    return list(skip_first_batches(prepare_data_loader(batches, **how), skipped))


@pytest.mark.parametrize(("dispatch", "workers"), [(False, 0), (True, 0), (False, 1)])
@pytest.mark.parametrize("kind", ["bare", "wrapped", "datasets"])
def test_skipping_more_batches_than_a_pass_has_is_refused(root, kind, dispatch, workers):
    rows, count = datasets_stream(root) if kind == "datasets" else stream(root), 18
    if kind == "wrapped":
        rows, count = Around(rows), 36
    assert skipping(rows, count, dispatch, workers) == []
    with pytest.raises(UsageError, match=f"after {count + 1} batches, but a pass has only {count}"):
        skipping(rows, count + 1, dispatch, workers)


def test_a_loader_that_reads_no_stream_of_ours_may_skip_past_its_end():
    assert skipping(Around(range(5)), 9, workers=1) == []


@pytest.mark.parametrize("workers", [0, 2])
def test_an_epoch_that_is_set_after_the_loaders_first_state_counts(root, workers):
    batches = loader(rows := stream(root), workers, kind=StatefulDataLoader)
    batches.state_dict()
    rows.set_epoch(3)
    assert read(batches) == read(loader(stream(root, 3), workers))
    read(running := iter(batches), 2)
    batches.load_state_dict(batches.state_dict())
    batches.state_dict()
    rest = read(running)
    rows.set_epoch(4)
    assert read(batches) == rest


@pytest.mark.parametrize("workers", [0, 2])
def test_a_look_at_a_resumed_finite_stream_keeps_the_checkpoint(root, workers):
    read(running := iter(batches := loader(stream(root), workers, 2, StatefulDataLoader)), 4)
    state, rest = batches.state_dict(), read(running)
    batches = loader(rows := stream(root, state=state), workers, 2)
    ids(rows, 1)
    assert (read(batches, 1), read(batches)) == (rest[:2], rest)
    assert len(read(batches)) == len(read(batches)) == 90


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [1, None])
@pytest.mark.parametrize("workers", [0, 2])
def test_a_look_at_a_resumed_loader_keeps_the_checkpoint_or_is_refused(root, workers, epochs):
    first, second = (
        loader(stream(root, epochs=epochs), workers, 2, StatefulDataLoader) for _ in "12"
    )
    read(running := iter(first), 4)
    second.load_state_dict(state := first.state_dict())
    read(second, 1)
    if workers:
        with pytest.raises(UsageError, match=r"checkpoint.*load_state_dict again"):
            read(second, 1)
        second.load_state_dict(state)
    assert read(second, 5) == read(running, 5)
    second.dataset.set_epoch(1)
    assert read(second, 5) == read(loader(stream(root, 1, epochs=epochs), workers, 2), 5)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loaders_state_from_the_end_of_a_pass_starts_a_whole_new_one(root, workers):
    first, second = (
        loader(stream(root), workers, 7, StatefulDataLoader, drop_last=True) for _ in "12"
    )
    whole = read(first)
    second.load_state_dict(first.state_dict())
    assert read(second) == read(second) == whole


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loop_over_portions_resumes_within_one_and_goes_on_to_the_next(root, workers):
    def portion(batches, epoch, count):
        batches.dataset.set_epoch(epoch)
        return read(batches, count)

    calm, first, second = (
        loader(stream(root, epochs=None), workers, 2, StatefulDataLoader) for _ in "123"
    )
    before = portion(first, 1, 2)
    second.load_state_dict(first.state_dict())
    assert before + portion(second, 1, 3) == portion(calm, 1, 5)
    assert portion(second, 2, 5) == portion(calm, 2, 5)


def test_one_look_at_a_large_batch_is_no_repeat(large):
    batches = loader(stream(large, epochs=None), 1, 1024)
    assert read(batches, 1) == read(batches, 3)[:1024]
    with pytest.raises(UsageError, match="prefetched"):
        read(batches, 1)


def test_an_endless_stream_starts_again_until_2048_rows_are_taken(large):
    rows = stream(large, epochs=None)
    assert ids(rows, 1000) == ids(rows, 1047)[:1000]
    ids(rows, 1)
    rows.set_epoch(0)
    with pytest.raises(UsageError, match=REPEAT):
        iter(rows)
    rows.set_epoch(1)
    assert ids(rows, 50) != ids(stream(large), 50)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["new workers", "persistent workers", "Accelerate"])
def test_a_repeated_pass_is_refused_through_a_loader(large, way):
    rows = stream(large, epochs=None)
    batches = loader(rows, 1, 100, persistent_workers=way == "persistent workers")
    if way == "Accelerate":
        batches = prepare_data_loader(batches)
    assert read(batches, 1) == read(batches, 21)[:100]
    with pytest.raises(UsageError, match=REPEAT):
        read(batches, 1)
    rows.set_epoch(1)
    assert read(batches, 1) == ids(stream(large, 1), 100)


def test_without_shuffling_another_epoch_is_a_repeat_too(large):
    ids(rows := stream(large, epochs=None, shuffle=False), 2048)
    rows.set_epoch(1)
    with pytest.raises(UsageError, match="shuffle=True"):
        iter(rows)


@pytest.mark.parametrize(
    "options", [{"epochs": 3}, {"epochs": None, "validation": 0.5, "split": "validation"}], ids=str
)
def test_a_finite_stream_and_a_validation_split_may_be_read_again(large, options):
    rows = stream(large, **options)
    assert ids(rows, 2048) == ids(rows, 2048)


def test_a_look_at_a_resumed_endless_stream_keeps_the_checkpoint(large):
    ids(running := iter(rows := stream(large, 2, epochs=None)), 2100)
    state, expected = rows.state_dict(), ids(running, 2048)
    for _ in range(2):  # loading it again goes back on purpose
        rows.load_state_dict(state)
        assert (ids(rows, 1), ids(rows, 2048)) == (expected[:1], expected)
        with pytest.raises(UsageError, match=REPEAT):
            iter(rows)


def test_a_state_that_cannot_reach_persistent_workers_is_refused(root):
    read(batches := loader(rows := stream(root), 1, persistent_workers=True))
    rows.load_state_dict(state_after(stream(root), 20))
    with pytest.raises(UsageError, match="Make a new DataLoader"):
        read(batches)
    assert read(loader(rows, 1)) == ids(stream(root))[20:]


def datasets_stream(source):
    return rp2_utils.load_dataset(source=source, columns="doc_id", streaming=True, split="train")


def test_accelerate_does_not_discard_the_state_of_a_datasets_stream(root):
    read(batches := prepared(datasets_stream(root), stateful=True))
    read(running := iter(batches), 4)
    state, rest = batches.state_dict(), read(running)
    forgetful, careful = (prepared(datasets_stream(root), stateful=True) for _ in range(2))
    forgetful.load_state_dict(state)
    with pytest.raises(UsageError, match=r"set_epoch\(1\)"):
        read(forgetful)
    careful.load_state_dict(state)
    careful.set_epoch(1)
    assert read(careful) == rest
