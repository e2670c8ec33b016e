"""Work from before a correction is done again only if the correction changes its rows."""

import pytest

import rp2_utils
from tests.support import faults
from tests.support.corpora import ONLY_PLAIN, SHARD, one_shard
from tests.support.running import recipe_named_in
from tests.support.server import Server
from tools.made_up import write_lines


def as_before_the_corrections(paths):
    for path in paths:
        stored = path.read_text()
        assert ', "edition": 2' in stored
        path.write_text(stored.replace(', "edition": 2', ""))


@pytest.mark.parametrize(
    ("options", "bad_lines", "is_reused"),
    [
        ({}, 2, True),
        ({}, 3, False),
        ({"mask": "emails"}, 0, False),
        ({"mask": "emails", "layout": "typed"}, 0, False),
        ({"mask": "emails", "layout": "typed", "columns": "doc_id,digest,length"}, 0, True),
        ({"compute": "all"}, 0, False),
        ({"compute": "missing"}, 0, True),
    ],
)
def test_an_export_and_a_cached_dataset_agree_on_what_is_reused(
    tmp_path, options, bad_lines, is_reused
):
    root, out, cache = tmp_path / "in", tmp_path / "out", tmp_path / "cache"
    documents, _ = one_shard(root, 300 if bad_lines else 3, words=5)
    write_lines(root, SHARD, "documents", [*documents, *[b"not JSON"] * bad_lines])
    (listing := tmp_path / "tags.txt").write_text(SHARD.tag)
    with Server(root) as host:
        options = options | {"source": host.url, "listing": listing}
        for job, records in (
            (lambda: rp2_utils.export(out, **options), "out/.rp2/exported/*/*/*.json"),
            (lambda: rp2_utils.load_dataset(cache_dir=cache, **options), "**/rp2-receipt.json"),
        ):
            job()
            as_before_the_corrections(tmp_path.glob(records))
            host.reset()
            job()
            assert (not host.log) == is_reused


def test_an_export_with_gophers_earlier_bound_is_refused_with_the_recipe_that_continues_it(
    corpus, tmp_path, out
):
    (earlier := tmp_path / "a.toml").write_text(
        'extends = "gopher"\nrules.frac_no_alph_words.max = 0.2'
    )
    first = rp2_utils.export(out, source=corpus, filter=earlier, languages="it")
    with pytest.raises(rp2_utils.UsageError, match="differs in filter") as refusal:
        rp2_utils.export(out, source=corpus, filter="gopher")
    report = rp2_utils.export(out, source=corpus, filter=recipe_named_in(refusal.value, tmp_path))
    assert report.shards > report.shards_reused == first.shards
    with pytest.raises(rp2_utils.UsageError, match=r"another DEST\.$"):
        rp2_utils.export(out, source=corpus, filter="lucie")


def test_a_new_build_with_the_earlier_bound_is_not_taken_for_one_with_todays(corpus, tmp_path, out):
    recipe = tmp_path / "mine.toml"
    recipe.write_text('extends = "gopher"\nrules.frac_no_alph_words.max = 0.2')
    rp2_utils.build(out, source=corpus, filter=recipe, rows=5)
    recipe.write_text('extends = "gopher"')
    with pytest.raises(rp2_utils.UsageError, match="differs in filter"):
        rp2_utils.build(out, source=corpus, filter=recipe, rows=5)


def test_an_export_of_a_file_that_is_now_refused_stops_saying_that_it_is_complete(tmp_path, out):
    documents, _ = one_shard(root := tmp_path / "in")
    write_lines(root, SHARD, "documents", [*documents, b"", b""])
    rp2_utils.export(out, source=root)
    as_before_the_corrections(records := list(out.glob(".rp2/exported/*/*/*.json")))
    records[0].write_text(records[0].read_text().replace('lines": 2', 'lines": 50'))
    with Server(root) as host, pytest.raises(rp2_utils.TransferError):
        host.policy = lambda *_: faults.status(503)
        rp2_utils.export(out, source=host.url, retry_for=0, **ONLY_PLAIN)
    assert not rp2_utils.verify(out, workers=1).ok
