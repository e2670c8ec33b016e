import os

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rp2_utils
from rp2_utils.exports.dedupe import fingerprints
from tests.support import corpora, plain
from tests.support.running import export_rows
from tools import made_up


@pytest.mark.parametrize("workers", [1, 3])
def test_one_copy_of_each_digest_is_kept_newest_first_tail_included(
    host, corpus, listing, tmp_path, workers
):
    options = {"source": host.url, "listing": listing, "dedupe": "selection", "workers": workers}
    report, rows = rp2_utils.export(tmp_path, **options), plain.rows(corpus)
    assert plain.exported(tmp_path) == plain.first_copies(rows)
    assert report.dropped == {"duplicate": len(rows) - len(plain.first_copies(rows))}
    assert sum(row["meta"]["partition"] == "tail" for row in plain.first_copies(rows)) < 20
    assert not list(tmp_path.glob(".rp2/work*"))
    assert rp2_utils.export(tmp_path, **options).shards_reused == 11
    assert len(host.log) == len({one.path for one in host.log})


def test_old_snapshots_keep_what_the_published_listing_would_lose(corpus, tmp_path):
    options = {"source": corpus, "snapshots": "2018-05"}
    rows = plain.rows_of(corpus, "2018-05")
    unlisted = [row for row in rows if not row["quality_signals"]["is_duplicate"]]
    assert export_rows(tmp_path / "a", dedupe=True, **options) == unlisted != rows
    assert export_rows(tmp_path / "b", dedupe="selection", **options) == rows


def test_the_filter_comes_first_so_a_good_copy_is_never_lost(tmp_path):
    texts = {"2023-14/0000/en_head": ["same"], corpora.PLAIN: ["other", "same", "same"]}
    made_up.write_corpus(tmp_path / "in", texts)
    (tmp_path / "r.toml").write_text("domains.block = ['site0.example']")
    rows = export_rows(
        tmp_path / "out", source=tmp_path / "in", dedupe="selection", filter=tmp_path / "r.toml"
    )
    assert plain.ids(rows) == [f"{corpora.PLAIN}.json.gz/1"]


def test_a_skipped_shard_beats_no_copy_until_it_is_had(mirror, corpus, tmp_path):
    newest, out = "2023-14/0000/en_head", tmp_path / "out"
    os.truncate(mirror / f"documents/{newest}.json.gz", 50)
    assert not rp2_utils.export(out, source=mirror, dedupe="selection", on_error="skip").ok
    assert plain.exported(out) == plain.first_copies(
        [r for r in plain.rows(corpus) if newest not in r["doc_id"]]
    )
    assert export_rows(out, source=corpus, dedupe="selection") == plain.first_copies(
        plain.rows(corpus)
    )


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from([0, 1, 128]), max_size=9).map(bytes), st.integers(0, 2))
    )
)
def test_fingerprints_are_equal_exactly_where_value_and_group_are(pairs):
    def of(some):
        values = pa.array([b"skipped", *(value for value, _ in some)], pa.binary())[1:]
        return list(map(tuple, fingerprints(values, np.array([group for _, group in some])).T))

    found = of(pairs)
    assert len(set(found)) == len(set(pairs))
    assert found == [of([pair])[0] for pair in pairs]


def test_ranks_are_refused_before_any_transfer(host, out):
    with pytest.raises(rp2_utils.UsageError, match=r"ranks work apart.*--scheduler"):
        rp2_utils.export(out, source=host.url, dedupe="selection", rank=0, world_size=2)
    assert not host.log
