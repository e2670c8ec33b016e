"""`TokenDataset` on several parts, against a plain reading of each."""

import pickle
import random
import shutil
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import rp2_utils
from rp2_utils import CorruptFileError, TokenDataset, UsageError
from rp2_utils.blends.order import Order
from tests.support import builds, clouds, corpora, faults, plain
from tools import made_up

LENGTH = 16


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Builds of en, de and it, each half the size of the last, and some that do not fit them."""
    rng, root = random.Random(0), tmp_path_factory.mktemp("parts")
    sizes = {"en": 160, "de": 80, "it": 40}
    texts = {
        f"2023-06/0000/{name}_head": [corpora.text(rng, rng.randint(1, 12)) for _ in range(size)]
        for name, size in sizes.items()
    }
    made_up.write_corpus(root / "in", texts)
    options = {"source": root / "in", "tokenizer": "bytes", "validation": 0.2, "file_size": "2kB"}
    for name, own in {
        "en": {"languages": "en"},
        "de": {"languages": "de", "format": "nanotron"},
        "it": {"languages": "it"},
        "val": {"split": "validation", "rows": 9},
        "leaky": {"languages": "it", "validation": 0.1},
    }.items():
        rp2_utils.build(root / name, **options | own)
    return root


def plain_items(dest, split="train", length=LENGTH):
    """Each item's tokens, and the document of each token."""
    tokens = [(token, row) for row in builds.rows(dest, split) for token in row["input_ids"]]
    windows = (tokens[n * length :][:length] for n in range(len(tokens) // length))
    return [tuple(zip(*window, strict=True)) for window in windows]


def tokens_of(dataset):
    return [tuple(item["input_ids"].tolist()) for item in dataset]


@given(st.lists(st.integers(1, 10**6) | st.integers(1, 5), min_size=1, max_size=40))
@example([20] + [1] * 20)
@example([1, 1, 1, 2, 3, 5, 8, 13, 21, 34, 55, 89])
def test_every_prefix_has_the_shares_to_within_two_items(weights):
    order, seen = Order(list(map(Fraction, weights))), [0] * len(weights)
    for item in range(150):
        part, earlier = order.locate(item)
        assert earlier == seen[part]
        seen[part] += 1
        assert all(
            abs(n - (item + 1) * w / sum(weights)) < 2 for n, w in zip(seen, weights, strict=True)
        )
    assert order.counts(150) == seen
    assert order.longest_within(seen) == 150


def test_items_are_the_parts_own_in_stored_order_and_then_in_seeded_ones(made, tmp_path):
    weights = {made / "en": 50, made / "de": 12.5, made / "it": "37.5%"}
    blend = TokenDataset(weights, LENGTH, max_epochs=3)
    found = {str(part): [] for part in weights}
    for number, tokens in enumerate(tokens_of(blend)):
        found[blend.documents(number)[0]["part"]].append(tokens)
    for part, share in zip(weights, (0.5, 0.125, 0.375), strict=True):
        own, given = [tokens for tokens, _ in plain_items(part)], found[str(part)]
        assert abs(len(given) - share * len(blend)) < 2
        epochs = [given[start : start + len(own)] for start in range(0, len(given), len(own))]
        assert epochs[0] == own[: len(given)]
        assert all(not Counter(epoch) - Counter(own) for epoch in epochs)
    assert len(given) == 3 * len(own) and len(set(map(tuple, epochs))) == 3
    moved = {shutil.copytree(part, tmp_path / part.name): w for part, w in weights.items()}
    assert tokens_of(TokenDataset(moved, LENGTH, max_epochs=3)) == tokens_of(blend)
    assert tokens_of(TokenDataset(moved, LENGTH, max_epochs=3, seed=1)) != tokens_of(blend)
    assert tokens_of(TokenDataset(moved, LENGTH, tokens="1k")) == tokens_of(blend)[:62]


def test_a_blends_order_never_changes():
    """Trainers resume by item numbers."""
    order = Order([Fraction(5), Fraction(3), Fraction(1), Fraction(1)])
    assert [order.locate(item)[0] for item in range(10)] == [0, 1, 0, 2, 0, 1, 0, 3, 0, 1]


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_list_of_parts_has_every_item_once(made, split):
    parts = [made / "en", made / "de", made / "it"]
    expected = [tokens for part in parts for tokens, _ in plain_items(part, split)]
    assert sorted(tokens_of(TokenDataset(parts, LENGTH, split))) == sorted(expected)


@pytest.mark.parametrize("split", ["train", "validation"])
def test_a_part_of_a_list_that_is_shorter_than_an_item_is_left_out(made, split, caplog):
    en, it = made / "en", made / "it"
    length = len(plain_items(it, split, 1)) + 1
    expected = [tokens for tokens, _ in plain_items(en, split, length)]
    assert tokens_of(TokenDataset([it, en], length, split)) == expected
    assert f"{it} has {length - 1:,} tokens, too few for one item" in caplog.text
    assert list(rp2_utils.inspect([it, en], seq_len=length, split=split).parts) == [str(en)]
    with pytest.raises(UsageError, match="Lower seq_len, or build"):
        TokenDataset([it, en], 10**6, split)


def test_a_part_with_a_weight_that_is_shorter_than_an_item_is_refused(made):
    length = len(plain_items(made / "it", length=1)) + 1
    with pytest.raises(UsageError, match=r"/it has .* too few .* leave that part out"):
        TokenDataset({made / "en": 9, made / "it": 1}, length)


def test_a_validation_build_is_the_only_one_validated_on_and_is_not_trained_on(made):
    parts = {made / "en": 1, made / "it": 1, made / "val": None}
    held_out = TokenDataset(parts, LENGTH, "validation", tokens="1T")
    assert tokens_of(held_out) == [tokens for tokens, _ in plain_items(made / "val", "validation")]
    alone = TokenDataset({made / "en": 1, made / "it": 1}, LENGTH)
    assert tokens_of(TokenDataset(parts, LENGTH)) == tokens_of(alone)


@pytest.mark.parametrize("name", ["en", "de"])
@pytest.mark.parametrize("length", [5, 1500])
def test_an_items_documents_are_those_of_its_tokens(made, name, length):
    dataset = TokenDataset(made / name, length)
    for number, (_, rows) in enumerate(plain_items(made / name, length=length)):
        found = dataset.documents(number)
        assert [one["start"] for one in found] == [0, *(one["stop"] for one in found[:-1])]
        each = [
            (one["doc_id"], one["url"]) for one in found for _ in range(one["start"], one["stop"])
        ]
        assert each == [(row["doc_id"], row["url"]) for row in rows]
    with pytest.raises(IndexError, match=f"item {len(dataset):,} is past the end"):
        dataset.documents(len(dataset))


def test_what_cannot_be_blended_is_refused_with_the_cause(made, tmp_path):
    en, it, copy = made / "en", made / "it", shutil.copytree(made / "en", tmp_path / "copy")
    with pytest.raises(UsageError, match="too few"):
        rp2_utils.build(tmp_path / "unfinished", source="demo", tokenizer="bytes", tokens="1M")
    needed = -(-100 * 500 // len(plain_items(it))) / 100
    for parts, options, message in [
        ({en: 1, it: 0}, {}, "weight of .*it is 0"),
        ({en: 1, it: -1}, {}, "above 0"),
        ({en: 1, it: None}, {}, "it has no weight"),
        ({en: 1, made / "val": 1}, {}, "takes no weight"),
        (made / "val", {}, "only a validation split"),
        ([en, copy], {}, "hold the same tokens"),
        (en / "validation", {}, "inside the build"),
        (en / "train/00000", {}, "inside the build"),
        ([], {}, "none is given"),
        ([en, tmp_path / "unfinished"], {}, "not finished"),
        ([en, tmp_path / "absent"], {}, "absent has no build"),
        ({en: 1, it: 1}, {"tokens": 1000 * LENGTH, "max_epochs": 2}, f"{needed:g} epochs of .*it"),
        ([en, made / "leaky"], {"split": "validation"}, "leaky holds out 10% and .*en 20%"),
        ([made / "val", made / "leaky"], {"split": "validation"}, "may train on its validation"),
    ]:
        with pytest.raises(UsageError, match=message):
            TokenDataset(parts, LENGTH, **options)


def test_a_bucket_is_read_by_ranges_under_workers_through_faults(made, bucket):
    from torch.utils.data import DataLoader

    address = bucket.options["source"].replace("v1", "parts")
    for name in ("en", "de"):
        clouds.upload(bucket.put, made / name, f"parts/{name}")
    how = {"reset_positions": True, "tokens": 640, "anonymous": "anonymous" in bucket.options}
    remote = TokenDataset({f"{address}/en": 3, f"{address}/de": 1}, 32, **how)
    local = TokenDataset({made / "en": 3, made / "de": 1}, 32, **how)
    bucket.server.reset()
    page = faults.changing(status=200, headers={}, body=b"<html>Sign in</html>")
    for fault in (faults.status(503), faults.halfway("reset"), faults.halfway("close"), page):
        bucket.server.inject("en/train/00000.bin", fault)
    for number, item in enumerate(DataLoader(remote, batch_size=None, num_workers=2)):
        assert {key: one.tolist() for key, one in item.items()} == {
            key: one.tolist() for key, one in local[number].items()
        }
    assert number == 19
    reads = [one for one in bucket.server.requests(".bin") if "prefix=" not in one.path]
    spans = [one.headers["range"].removeprefix("bytes=").split("-") for one in reads]
    assert {int(last) + 1 - int(first) for first, last in spans} <= set(range(2, 65))
    copy = pickle.loads(pickle.dumps(remote))
    assert [one["url"] for one in copy.documents(7)] == [one["url"] for one in local.documents(7)]

    data = plain.files(made / "en")["train/00000.bin"]
    bucket.put("parts/en/train/00000.bin", data[::-1])
    for dataset in (remote, copy):  # the copy has read that file, and the other has not
        with pytest.raises(CorruptFileError, match=r"00000\.bin: it has changed"):
            dataset[0]


def test_the_order_in_which_parts_are_named_does_not_matter(made):
    parts = {made / "en": 2, made / "de": 1, made / "it": 1}
    assert tokens_of(TokenDataset(dict(reversed(parts.items())), 64)) == tokens_of(
        TokenDataset(parts, 64)
    )


def test_a_flipped_bit_in_the_ids_is_an_error_or_changes_nothing(made, tmp_path):
    path = shutil.copytree(made / "it", tmp_path / "it") / "ids/train/00000.parquet"
    data, right, refused = path.read_bytes(), TokenDataset(made / "it", 500).documents(0), 0
    for place in range(40, 400, 9):
        path.write_bytes(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :])
        try:
            found = TokenDataset(tmp_path / "it", 500).documents(0)
            assert [one["url"] for one in found] == [one["url"] for one in right]
        except CorruptFileError:
            refused += 1
    assert refused > 20
