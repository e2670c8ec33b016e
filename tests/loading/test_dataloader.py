import itertools
import json
import os
import sys
from collections import Counter
from contextlib import contextmanager

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import rp2_utils
from rp2_utils import CorruptFileError, TrainingStream, UsageError
from tests.support import corpora, plain
from tests.support.isolation import ROOT
from tests.support.running import free_port, started, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def loader(source, workers, context=None, earlier=None, **options):
    stream = TrainingStream(source=source, columns="doc_id", **options)
    if earlier:
        stream.load_state_dict(earlier)
    return StatefulDataLoader(
        stream, batch_size=3, num_workers=workers, multiprocessing_context=context
    )


def ids(batches, count=None):
    return [one for batch in itertools.islice(batches, count) for one in batch["doc_id"]]


@pytest.mark.parametrize(("workers", "context"), [(0, None), (3, "fork"), (2, "spawn")])
def test_a_stateful_loader_resumes_twice_to_the_undisturbed_sequence(corpus, workers, context):
    expected, found, state = ids(loader(corpus, workers, epochs=2)), [], None
    for count in (7, 90, None):
        # Spawning is slow, and the middle leg both loads a state and saves one.
        batches = loader(corpus, workers, context if count == 90 else None, epochs=2)
        if state:
            batches.load_state_dict(state)
        found += ids(batches, count)
        state = batches.state_dict()
    assert found == expected
    assert Counter(found) == Counter(2 * plain.ids(plain.rows(corpus)))


@pytest.mark.parametrize(
    "layouts",
    [[(4, 2), (3, 1), (2, 3)], [(1, 0), (3, 4), (1, 2)], [(4, 0), (3, 0), (3, 2)]],
    ids=str,
)
def test_an_elastic_resume_yields_exactly_the_rows_not_yet_seen(corpus, layouts):
    seen, states = [], None
    for leg, (world, workers) in enumerate(layouts):
        earlier, states = states, []
        for rank in range(world):
            batches = loader(corpus, workers, earlier=earlier, rank=rank, world_size=world)
            seen += ids(batches, None if leg == 2 else 2 + 3 * rank)
            states.append(batches.state_dict())
    assert sorted(seen) == sorted(plain.ids(plain.rows(corpus)))


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_the_parent_does_not_pass_off_position_zero_as_progress(corpus, context):
    stream = TrainingStream(source=corpus)
    assert stream.state_dict()["yielded"] == 0
    next(iter(DataLoader(stream, batch_size=None, num_workers=1, multiprocessing_context=context)))
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        stream.state_dict()


def test_a_loader_state_between_snapshots_is_refused(corpus):
    stream = TrainingStream(source=corpus, columns="doc_id")
    batches = StatefulDataLoader(stream, num_workers=1, snapshot_every_n_steps=5)
    ids(batches, 7)
    with pytest.raises(UsageError, match="snapshot_every_n_steps"):
        stream.load_state_dict([batches.state_dict()])


@pytest.mark.parametrize("way", ["TrainingStream", "load_dataset"])
def test_a_workers_error_reaches_the_trainer_with_its_class_and_text(mirror, way):
    path = corpora.SHARD.path("documents")
    os.truncate(mirror / path, 900)
    how = {"streaming": True, "split": "train"} if way == "load_dataset" else {}
    rows = getattr(rp2_utils, way)(source=mirror, **how)
    with pytest.raises(CorruptFileError, match=f"{path}: a truncated gzip file"):
        list(DataLoader(rows, batch_size=None, num_workers=2))


@pytest.mark.slow
def test_a_shuffled_datasets_stream_gives_every_worker_a_share(tmp_path):
    from torch.utils.data import get_worker_info

    root = corpora.numbered(tmp_path, [5] * 8)
    rows = rp2_utils.load_dataset(source=root, streaming=True, split="train").shuffle(seed=0)
    rows = rows.map(lambda _: {"worker": get_worker_info().id})
    found = list(DataLoader(rows, batch_size=None, num_workers=2))
    assert Counter(row["worker"] for row in found) == {0: 20, 1: 20}
    assert sorted(plain.ids(found)) == sorted(plain.ids(plain.rows(root)))


@pytest.mark.slow
def test_the_example_loop_is_killed_and_resumes_to_the_same_batches_and_losses(s3, tmp_path):
    @contextmanager
    def run(folder, steps):
        """Two ranks, with the variables that torchrun would give them. It is slow to start."""
        words = [sys.executable, ROOT / "examples/train_bytes.py", folder, "--steps", steps]
        words += ["--source", s3.options["source"]]
        env = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        env |= {"WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        with (
            started(words, env=env | {"RANK": "0"}, stderr=None) as first,
            started(words, env=env | {"RANK": "1"}, stderr=None) as second,
        ):
            yield first, second

    def log(folder, rank):
        lines = map(json.loads, (folder / f"rank{rank}.jsonl").read_text().splitlines())
        return {line["step"]: line for line in lines}

    killed, calm = tmp_path / "killed", tmp_path / "calm"
    with run(killed, 10**6):
        wait_until((killed / "checkpoint.pt").exists, 120)  # and leaving the block kills them
    steps = max(log(killed, 0)) + 30
    with run(killed, steps) as again, run(calm, steps) as undisturbed:
        assert [rank.wait(180) for rank in (*again, *undisturbed)] == [0] * 4
    for rank in range(2):
        assert log(killed, rank) == log(calm, rank)
    assert (killed / "rank0.jsonl").read_text().count('"step": 1,') == 1
    assert log(calm, 0)[steps]["loss"] < log(calm, 0)[1]["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_only_the_first_pass_after_an_elastic_resume_starts_from_the_checkpoint(corpus, context):
    seen = ids(first := loader(corpus, 0), 10)
    stream = TrainingStream(source=corpus, columns="doc_id")
    stream.load_state_dict([first.state_dict()])
    batches = DataLoader(stream, batch_size=3, num_workers=2, multiprocessing_context=context)
    expected = sorted(plain.ids(plain.rows(corpus)))
    assert (sorted(seen + ids(batches)), sorted(ids(batches))) == (expected, expected)


@pytest.mark.parametrize("way", ["TrainingStream", "load_dataset"])
def test_a_stream_warns_of_nulls_and_reports_what_its_workers_dropped(
    corpus, way, tmp_path, caplog
):
    options = {"source": corpus, "layout": "typed", "dedupe": True, "filter": "c4"}
    how = {"streaming": True, "split": "train"} if way == "load_dataset" else {}
    rows = getattr(rp2_utils, way)(**options, **how)
    assert "collate_fn=list" in caplog.text
    count = sum(map(len, DataLoader(rows, batch_size=5, num_workers=2, collate_fn=list)))
    report = rp2_utils.report_of(rows) if how else rows.report()
    expected = rp2_utils.export(tmp_path, **options)
    assert (report.rows_kept, report.dropped, report.gaps) == (
        count,
        expected.dropped,
        expected.gaps,
    )
