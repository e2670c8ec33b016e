import pytest
from hypothesis import given
from hypothesis import strategies as st

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import SHARD_COUNT, Shard


def tags(**options):
    urls = rp2_utils.plan(urls=True, components="documents", **options).urls
    return [url.split("/documents/")[1].removesuffix(".json.gz") for url in urls]


ONE = {"snapshots": ["2023-06"], "languages": ["it"], "partition": "head", "shards": [7]}


@pytest.mark.parametrize(
    "typed",
    [
        {"snapshots": "2023-06"},
        {"snapshots": ["2023-6"]},
        {"snapshots": " CC-MAIN-2023-06 , 2023_06"},
        {"snapshots": "2023-06..2023-06"},
        {"languages": "it"},
        {"languages": ("IT", " Italian", "italiano")},
        {"partition": " HEAD "},
        {"shards": 7},
        {"shards": "0007, 7-7"},
        {"shards": range(7, 8)},
        {"name": "SAMPLE-100b"},
    ],
)
def test_selectors_are_accepted_as_people_type_them(typed):
    assert tags(**ONE | typed) == ["2023-06/0007/it_head"]


@pytest.mark.parametrize(
    "typed", ["2022-49..2023-14", "2022-49:2023-14", "2022-49 to 2023", "2022-49 - 2023-14"]
)
def test_a_range_of_snapshots_includes_both_ends(typed):
    found = [tag[:7] for tag in tags(**ONE | {"snapshots": typed})]
    assert found == ["2022-49", "2023-06", "2023-14"]


def test_an_empty_list_means_all():
    assert len(tags(**ONE | {"languages": []})) == 5
    assert len(tags(**ONE | {"snapshots": ""})) == 84


def test_order_is_language_snapshot_bucket_number_however_it_is_typed():
    found = tags(
        languages="it,de", snapshots="2023-14,2014-15", partition="head-middle", shards="1,0"
    )
    assert found == [
        f"{snapshot}/000{number}/{language}_{bucket}"
        for language in ("de", "it")
        for snapshot in ("2014-15", "2023-14")
        for bucket in ("head", "middle")
        for number in (0, 1)
    ]


@pytest.mark.parametrize(("name", "numbers"), [("10B", 1), ("100B", 10), ("1T", 100)])
def test_selectors_narrow_the_sample_configs(name, numbers):
    assert rp2_utils.plan(name=f"sample-{name}").shards == 84 * 5 * 2 * numbers
    assert (
        rp2_utils.plan(name=f"sample-{name}", languages="fr", snapshots="2023").shards
        == 4 * numbers
    )


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ({"snapshots": "2023-07"}, "That year has 2023-06, 2023-14"),
        ({"snapshots": "2024"}, "from 2014-15 to 2023-14"),
        ({"snapshots": "2023-14..2023-06"}, "backwards"),
        ({"snapshots": "latest"}, "Write 2023-06"),
        ({"languages": "pt"}, "en, de, fr, es, it"),
        ({"partition": "midle"}, "Did you mean 'middle'"),
        ({"shards": "5000"}, "0-4999"),
        ({"shards": [-1]}, "0-4999"),
        ({"shards": range(10**12)}, "0-4999"),
        ({"shards": []}, "no number"),
        ({"dedupe": "maybe"}, "true, false, selection"),
        ({"timeout": 0}, "seconds"),
        ({"retry_for": "nan"}, "seconds"),
        ({"language": "it"}, "Did you mean 'languages'"),
        ({"name": "sample-10B", "partition": "tail"}, "no shard"),
        ({"source": "ftp://host/x"}, "s3://"),
    ],
)
def test_a_bad_value_is_refused_with_the_way_out(typed, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        rp2_utils.export(tmp_path / "out", **{"source": "http://127.0.0.1:9"} | typed)
    assert not (tmp_path / "out").exists()


@given(st.sets(st.integers(0, SHARD_COUNT - 1) | st.integers(4990, 5010), max_size=30))
def test_a_selection_behaves_as_the_sorted_list_of_its_shards(ordinals):
    shards = [Shard.at(ordinal) for ordinal in sorted(ordinals)]
    selection = Selection.of(reversed(shards))
    assert list(selection) == [selection[n] for n in range(len(selection))] == shards
    for ordinal in (*ordinals, *range(4985, 5015)):
        assert (Shard.at(ordinal) in selection) == (ordinal in ordinals)


def test_equal_sets_of_shards_have_one_digest():
    grid = Selection.grid(["it"], ["2023-06"], ["head", "middle"], range(5000))
    assert grid.digest() == Selection.of(grid).digest() != Selection.of(list(grid)[1:]).digest()


@pytest.mark.parametrize(
    "content",
    [
        "2023-06/0001/it_head\n2023-06/0002/it_head",
        "\ufeff# mine\r\n\r\n2023-06/0002/IT_HEAD  # second\r\n  2023-6/1/it_head\r\n",
        "documents/2023-06/0001/it_head.json.gz\nminhash\\2023-06\\0002\\it_head.minhash.parquet\n",
        '"https://h.example/v1/duplicates/2023-06/0001/it_head.duplicates.parquet?x=1",\n'
        "quality_signals/2023-06/0002/it_head.signals.json.gz\r2023-06/0001/it_head\n",
        "2023-06/0001/it_head\n2023-06/0002/it_head\n2023-06/0002/de_head\n",
    ],
)
def test_listings_are_read_as_users_keep_them(content, tmp_path):
    (tmp_path / "list").write_bytes(content.encode())
    found = tags(listing=tmp_path / "list", languages="it")
    assert found == ["2023-06/0001/it_head", "2023-06/0002/it_head"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"My shards\n2023-06/0001/it_head", "line 1: 'my shards'.*start the line with #"),
        (b"2023-06/0001/it_head\n\n2023-07/0001/it_head", "line 3"),
        (b"2023-06/0001/it_head 2023-06/0002/it_head", "line 1"),
        (b"2023-06/0001/it_head,a/2023-06/0002/it_head", "line 1"),
        (b"x" * 10**6, "longer than 4096"),
        ("2023-06/0001/it_head".encode("utf-16"), "Save it as UTF-8"),
        (b"# nothing\n", "no shard"),
    ],
    ids=range(7),
)
def test_a_bad_listing_is_refused_by_its_line(content, message, tmp_path):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(UsageError, match=message):
        tags(listing=tmp_path / "list")
