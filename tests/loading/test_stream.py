import gc
import itertools
import json
import os
import threading
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rp2_utils import TrainingStream, UsageError
from tests.support import corpora, faults, plain
from tests.support.running import python, wait_until, without
from tests.support.server import Server

SIZES = [300, 3, 17, 1, 40, 9, 25]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return corpora.numbered(tmp_path_factory.mktemp("train"), SIZES, ["en", "it"])


def stream(source, shards=7, **options):
    selectors = {"snapshots": "2023-06", "partition": "head", "shards": range(shards)}
    return TrainingStream(
        source=source, columns="doc_id", **selectors | {"languages": "en"} | options
    )


def take(rows, count=None):
    """Some ids, and the state after them as it comes back from JSON."""
    found = plain.ids(itertools.islice(rows, count))
    return found, json.loads(json.dumps(rows.state_dict()))


def all_ids(shards=7):
    return [
        f"2023-06/{n:04d}/en_head.json.gz/{row}" for n in range(shards) for row in range(SIZES[n])
    ]


def test_unshuffled_it_gives_the_rows_of_the_reader_in_order(corpus):
    rows = TrainingStream(source=corpus, dedupe=True, shuffle=False, epochs=2)
    assert plain.parsed(rows) == 2 * plain.rows(corpus, dedupe=True)


def test_shuffling_is_seeded_differs_by_epoch_and_mixes_shards(root):
    options = {"languages": "en,it", "epochs": 2}
    found, half = plain.ids(stream(root, **options)), 2 * sum(SIZES)
    assert found == plain.ids(stream(root, **options)) != plain.ids(stream(root, seed=1, **options))
    assert sorted(found[:half]) == sorted(found[half:]) == sorted(set(found))
    assert found[:half] != found[half:]
    assert len({one.split(".")[0] for one in found[:40]}) >= 4
    rows = [int(one.rpartition("/")[2]) for one in found[:half] if "0000/en" in one]
    assert 0.4 < sum(a < b for a, b in itertools.pairwise(rows)) / len(rows) < 0.6


LEGS = st.lists(
    st.tuples(st.integers(1, 9), st.lists(st.integers(0, 150), min_size=9, max_size=9)), max_size=3
)


@pytest.mark.slow
@settings(max_examples=70)
@given(
    st.integers(1, 7), st.integers(0, 99), st.booleans(), st.integers(1, 3), LEGS, st.integers(1, 9)
)
def test_no_row_is_lost_or_repeated_whatever_the_ranks_and_stops(
    root, shards, seed, shuffle, epochs, legs, last
):
    seen, states = [], None
    for world, stops in [*legs, (last, [None] * last)]:
        earlier, states = states, []
        for rank in range(world):
            rows = stream(
                root, shards, seed=seed, shuffle=shuffle, epochs=epochs, rank=rank, world_size=world
            )
            if earlier:
                rows.load_state_dict(earlier)
            found, state = take(rows, stops[rank])
            seen += found
            states.append(state)
    assert Counter(seen) == Counter(all_ids(shards) * epochs)


@settings(max_examples=25)
@given(
    st.integers(0, 99),
    st.integers(1, 3),
    st.booleans(),
    st.lists(st.integers(0, 250), min_size=2, max_size=4),
)
def test_resuming_any_number_of_times_repeats_the_undisturbed_sequence(
    root, seed, world, weighted, stops
):
    options = {"seed": seed, "epochs": None, "rank": world - 1, "world_size": world}
    options |= {"weights": {"en": 1, "it": 2}, "languages": None} if weighted else {}
    seen, state = [], None
    for stop in stops:
        rows = stream(root, **options)
        if state:
            rows.load_state_dict(state)
        found, state = take(rows, stop)
        seen += found
        assert len(json.dumps(state)) < 1000
    assert seen == take(stream(root, **options), sum(stops))[0]


def test_no_rank_fetches_a_shard_that_it_does_not_use_or_has_finished(root):
    def fetched():
        return sorted(one.path.removeprefix("/documents/") for one in host.log)

    def shards_of(found):
        return sorted({one.rpartition("/")[0] for one in found})

    for rank in range(3):
        with Server(root) as host:
            found = plain.ids(stream(host.url, rank=rank, world_size=3))
            assert fetched() == shards_of(found)
    for stop in (1, 60, 200, sum(SIZES)):
        state = take(stream(root), stop)[1]
        with Server(root) as host:
            (rows := stream(host.url)).load_state_dict(state)
            found = plain.ids(rows)
            assert (fetched(), len(found)) == (shards_of(found), sum(SIZES) - stop)


def test_with_fewer_shards_than_ranks_the_rows_are_split_also_after_a_change(root):
    assert [len(list(stream(root, 1, rank=n, world_size=4))) for n in range(4)] == [75] * 4
    seen, state = take(stream(root, 1), 100)
    for rank in range(4):
        (rows := stream(root, 1, rank=rank, world_size=4)).load_state_dict([state])
        share = plain.ids(rows)
        assert len(share) == 50
        seen += share
    assert sorted(seen) == sorted(all_ids(1))


def test_weights_set_the_mix_and_each_language_repeats(root):
    rows = stream(root, weights={"English": 1, "it": 3}, languages=None, epochs=None)
    found = take(rows, 4000)[0]
    english = [one for one in found if "/en_" in one]
    assert len(english) == pytest.approx(1000, abs=100)
    assert (
        sorted(english[: sum(SIZES)])
        == sorted(english[sum(SIZES) : 2 * sum(SIZES)])
        == sorted(all_ids())
    )


@pytest.mark.slow
def test_faults_do_not_change_the_sequence(root):
    with Server(root) as host:
        host.policy = policy = faults.at_random(seed=2, share=0.4)
        options = {"epochs": 2, "dedupe": True, "languages": "en,it"}
        assert plain.ids(stream(host.url, **options)) == plain.ids(stream(root, **options))
    assert policy.count > 15


def test_going_on_after_an_error_loses_no_row(root):
    with Server(root) as host:
        host.inject("0002/en", faults.status(403))
        rows, found, errors = iter(stream(host.url)), [], []
        while len(found) < sum(SIZES):
            try:
                found.append(next(rows))
            except Exception as error:
                errors.append(type(error).__name__)
                assert len(errors) < 2
    assert (errors, found) == (["AccessError"], list(stream(root)))


def test_the_whole_corpus_starts_with_five_shards_and_dropping_it_cleans_up(corpus):
    def open_temporaries():
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum(link.endswith("(deleted)") for link in links)

    data = (corpus / corpora.SHARD.path("documents")).read_bytes()
    gc.collect()
    others = set(threading.enumerate())
    with Server(corpus) as host:
        host.policy = lambda *_: faults.changing(status=200, body=data)
        whole = TrainingStream(source=host.url, columns="doc_id")
        before, rows = open_temporaries(), iter(whole)
        assert len({next(rows)["doc_id"][:7] for _ in range(20)}) == 4
        wait_until(lambda: len(host.log) == 5 and open_temporaries() == before + 5)
        del rows
        wait_until(lambda: not {one for one in threading.enumerate() if one.name == "rp2"} - others)
        wait_until(lambda: open_temporaries() <= before)
        assert len(host.log) == 5


@pytest.mark.parametrize(
    ("other", "named"),
    [({"seed": 1}, "seed"), ({"shards": 6}, "shards"), ({"dedupe": True}, "dedupe")],
)
def test_a_checkpoint_of_another_stream_is_refused(root, other, named):
    with pytest.raises(UsageError, match=f"differs in {named}"):
        stream(root, **other).load_state_dict(take(stream(root), 5)[1])


def test_states_that_do_not_add_up_are_refused(root):
    states = [take(stream(root, rank=n, world_size=3), 5)[1] for n in range(3)]
    rows = stream(root, rank=0, world_size=2)
    for bad, message in [
        ([*states, states[0]], "repeat a rank"),
        (states[0] | {"format_version": 3}, "Upgrade"),
        (states[0] | {"epoch": -1}, "damaged"),
        ([states[0], states[1] | {"epoch": 1}], "different runs or epochs"),
        (states[0] | {"work": 1}, "damaged"),
        ({}, "no state"),
    ]:
        with pytest.raises(UsageError, match=message):
            rows.load_state_dict(bad)
    rows.load_state_dict(states[:2])
    with pytest.raises(UsageError, match="all ranks' states"):
        iter(rows)


def test_a_shard_that_changed_since_the_checkpoint_is_refused(root, tmp_path):
    state = take(stream(root, 1), 5)[1]
    (rows := stream(corpora.numbered(tmp_path, [200]), 1)).load_state_dict(state)
    with pytest.raises(UsageError, match="had 300 at the checkpoint"):
        list(rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dedupe": "selection"}, "rp2 export"),
        ({"weights": {"en": 1}}, "epochs=None"),
        ({"weights": {"en": -1}, "epochs": None}, "above 0"),
        ({"weights": {"it": 1}, "epochs": None}, "weights and languages differ"),
        ({"rank": 2, "world_size": 2}, "below world_size"),
        ({"epochs": 0}, "at least 1"),
    ],
)
def test_bad_arguments_are_refused(root, options, message):
    with pytest.raises(UsageError, match=message):
        stream(root, **options)


def test_an_endless_stream_with_no_rows_says_so_and_does_not_spin(root):
    with pytest.raises(UsageError, match="would never end"):
        next(iter(stream(root, 2, filter="gopher", epochs=None)))


def test_it_runs_without_torch_and_takes_its_rank_from_the_environment(root, tmp_path):
    env = without("torch", tmp_path) | {"RANK": "1", "WORLD_SIZE": "2"}
    code = """import rp2_utils, sys
print(*(row["doc_id"] for row in rp2_utils.TrainingStream(source=sys.argv[1])))"""
    expected = plain.ids(TrainingStream(source=root, rank=1, world_size=2))
    assert python(code, root, env=env).split() == expected
