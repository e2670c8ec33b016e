"""Work from before a correction is done again only if the correction changes its rows."""

import pytest

import rp2_utils
from tests.support import faults
from tests.support.corpora import ONLY_PLAIN, SHARD, one_shard
from tests.support.running import recipe_named_in
from tests.support.server import Server
from tests.support.stored import as_records_of_edition_1
from tools.made_up import write_lines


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
def test_a_shard_is_done_again_only_if_a_correction_changes_its_rows(
    tmp_path, options, bad_lines, is_reused
):
    root, out = tmp_path / "in", tmp_path / "out"
    documents, _ = one_shard(root, 300 if bad_lines else 3, words=5)
    write_lines(root, SHARD, "documents", [*documents, *[b"not JSON"] * bad_lines])
    (listing := tmp_path / "tags.txt").write_text(SHARD.tag)
    with Server(root) as host:
        options = options | {"source": host.url, "listing": listing}
        rp2_utils.export(out, **options)
        as_records_of_edition_1(out)
        host.reset()
        rp2_utils.export(out, **options)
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
    records = as_records_of_edition_1(out)
    records[0].write_text(records[0].read_text().replace('lines": 2', 'lines": 50'))
    with Server(root) as host, pytest.raises(rp2_utils.TransferError):
        host.policy = lambda *_: faults.status(503)
        rp2_utils.export(out, source=host.url, retry_for=0, **ONLY_PLAIN)
    assert not rp2_utils.verify(out, workers=1).ok
