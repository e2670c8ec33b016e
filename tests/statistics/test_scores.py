"""A numeric column of an export, in rules, in stats and in bounds."""

import zlib

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import plain
from tests.support.running import export_rows, rp2


def score(row):
    """Crowded just under 1, as a classifier's often are."""
    return 1 - zlib.crc32(row["doc_id"].encode()) / 2**32 / 100


@pytest.fixture(scope="module")
def scored(corpus, tmp_path_factory):
    dest = tmp_path_factory.mktemp("scored")
    steps = [
        rp2_utils.Annotate(score, name="Score", type="float32"),
        rp2_utils.Annotate(lambda row: len(row["raw_content"]) % 3 or None, name="n", type="int64"),
    ]
    rp2_utils.export(dest, source=corpus, columns="doc_id,raw_content,score,n", steps=steps)
    return dest


@pytest.mark.parametrize("top", [30, 10])
def test_the_top_share_of_each_language_takes_no_code(scored, tmp_path, out, top):
    recipe, page = tmp_path / "top.toml", tmp_path / "page.html"
    words = ["--bounds", f"score={100 - top}%:", "--write-recipe", recipe, "--html", page]
    done = rp2("stats", "--source", scored, *words)
    assert (done.returncode, "Score" in done.stdout, "Score" in page.read_text()) == (0, True, True)
    kept = export_rows(out, source=scored, filter=recipe)
    for language in ("en", "de", "es", "it"):
        rows = [row for row in plain.exported(scored) if f"/{language}_" in row["doc_id"]]
        ranked = sorted(rows, key=lambda row: -row["Score"])
        expected = ranked[: len(rows) * top // 100 + 1]
        assert sorted(plain.ids(row for row in kept if row in rows)) == sorted(plain.ids(expected))
    assert rp2_utils.stats(source=scored, filter=recipe).rows_kept == len(kept)


@pytest.mark.parametrize(("null", "values"), [("drop", {2}), ("keep", {2, None})])
def test_a_rule_on_a_column_treats_null_as_one_on_a_signal_does(
    scored, tmp_path, out, null, values
):
    (recipe := tmp_path / "r.toml").write_text(f'[rules.n]\nmin = 2\nnull = "{null}"')
    expected = [row for row in plain.exported(scored) if row["n"] in values]
    assert export_rows(out, source=scored, filter=recipe) == expected
    options = {"source": scored, "filter": recipe, "tokenizer": "bytes"}
    report = rp2_utils.build(tmp_path / "built", **options)
    assert report.rows_kept == len(expected)
    assert rp2_utils.build(tmp_path / "built", **options) == report
    failing = next(row for row in plain.exported(scored) if row["n"] == 1)
    [fail] = rp2_utils.show(failing["doc_id"], source=scored, filter=recipe).fails
    assert (fail.rule, fail.value) == ("n", 1)


def test_ties_are_warned_of_and_an_unknown_name_is_refused(scored, corpus, tmp_path, out, caplog):
    recipe = tmp_path / "r.toml"
    rp2_utils.stats(source=scored, bounds="n=90%:", write_recipe=recipe)
    assert "and not 10%: many documents tie" in caplog.text
    with pytest.raises(UsageError, match="in --score, or its export is the source"):
        rp2_utils.export(out, source=corpus, filter=recipe)
    with pytest.raises(UsageError, match=r"bounds: 'scroe' is not known\. Did you mean 'score'"):
        rp2_utils.stats(source=scored, bounds="scroe=90%:", write_recipe=recipe)


def test_a_float32_on_its_bound_passes(corpus, tmp_path, out):
    step = rp2_utils.Annotate(lambda row: 0.7, name="s", type="float32")
    report = rp2_utils.export(tmp_path / "in", source=corpus, languages="de", steps=step)
    (tmp_path / "r.toml").write_text("[rules.s]\nmin = 0.7\nmax = 0.7")
    again = rp2_utils.export(out, source=tmp_path / "in", filter=tmp_path / "r.toml")
    assert again.rows_written == report.rows_written


def test_bounds_are_at_the_quantiles_of_what_is_not_excluded(scored, tmp_path, out):
    options = {"source": scored, "languages": "en"}
    ranked = sorted(export_rows(tmp_path / "en", **options), key=lambda row: -row["Score"])
    (tmp_path / "best").write_text("\n".join(plain.ids(ranked[:-20])))
    gone = {row["raw_content"] for row in ranked[:-20]}
    left = [row for row in ranked if row["raw_content"] not in gone]
    options["exclude"] = tmp_path / "best"
    rp2_utils.stats(bounds="score=75%:", write_recipe=tmp_path / "r.toml", **options)
    kept = export_rows(out, filter=tmp_path / "r.toml", **options)
    bound = left[len(left) // 4]["Score"]
    assert sorted(plain.ids(kept)) == sorted(plain.ids(r for r in left if r["Score"] >= bound))


def test_a_name_that_is_both_a_column_and_a_signal_is_refused_in_a_rule_of_the_users(tmp_path):
    scored, recipe = tmp_path / "scored", tmp_path / "mine.toml"
    step = rp2_utils.Annotate(lambda row: 0.0, name="word_count", type="float64")
    rp2_utils.export(scored, source="demo", languages="it", steps=[step])
    recipe.write_text("rules.word_count.min = 50")
    with pytest.raises(rp2_utils.UsageError, match="both a column of the source and short for"):
        rp2_utils.stats(source=scored, filter=recipe)
    recipe.write_text("rules.rps_doc_word_count.min = 50")
    for one in (recipe, "gopher-basic"):
        expected = rp2_utils.stats(source="demo", languages="it", filter=one).rows_kept
        assert rp2_utils.stats(source=scored, filter=one).rows_kept == expected > 0
