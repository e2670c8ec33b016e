"""A score among the other steps of a job, and in each kind of job."""

import contextlib
import hashlib
import shutil

import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.classifiers.finding import DEMO_MODEL_FILE
from tests.support import builds, classifiers, plain
from tests.support.corpora import ONLY_PLAIN, PLAIN
from tests.support.interrupts import Killed, killed_at_write
from tests.support.running import export_rows
from tools import made_up


@pytest.fixture(scope="module")
def scores(corpus, model):
    return {
        row["doc_id"]: classifiers.library_score(model, "hq", row["raw_content"])
        for row in plain.rows(corpus)
    }


@pytest.fixture
def options(corpus, model):
    return {"source": corpus, "score": {"quality": f"{model}:hq"}}


@pytest.fixture
def recipe(tmp_path):
    rules = "[rules.quality]\nmin = 0.5\n[rules.word_count]\nmin = 40\n"
    (tmp_path / "good.toml").write_text(rules)
    return tmp_path / "good.toml"


@pytest.mark.slow
def test_every_kind_of_job_gives_the_same_scores(options, scores, scheduler, tmp_path):
    rp2_utils.build(tmp_path / "build", format="parquet", columns="doc_id", **options)
    found = [
        export_rows(tmp_path / "workers", workers=2, **options),
        export_rows(tmp_path / "dask", scheduler=scheduler, **options),
        rp2_utils.load_dataset(split="train", streaming=True, **options),
        rp2_utils.load_dataset(split="train", cache_dir=str(tmp_path / "cache"), **options),
        rp2_utils.TrainingStream(columns="doc_id,quality", **options),
        builds.rows(tmp_path / "build"),
    ]
    for rows in found:
        given = {row["doc_id"]: row["quality"] for row in rows}
        assert len(given) > 100
        assert given == pytest.approx({one: scores[one] for one in given}, abs=1e-4)
    assert plain.files(tmp_path / "workers", "data") == plain.files(tmp_path / "dask", "data")


def test_a_recipe_names_the_score_and_its_other_rules_come_first(options, scores, recipe, tmp_path):
    (long := tmp_path / "long.toml").write_text("[rules.word_count]\nmin = 40\n")
    passing = plain.ids(export_rows(tmp_path / "long", source=options["source"], filter=long))
    report = rp2_utils.export(tmp_path / "out", filter=recipe, **options)
    kept = [one for one in passing if scores[one] >= 0.5]
    assert 0 < len(kept) < len(passing) < len(scores)
    assert plain.ids(plain.exported(tmp_path / "out")) == kept
    assert report.dropped["quality"] == len(passing) - len(kept)
    assert report.computed == {"score quality": len(passing)}
    counted = rp2_utils.stats(filter=recipe, html=tmp_path / "page.html", **options)
    assert counted.recipes["good"].kept.rows == len(kept)
    shown = rp2_utils.show(
        next(one for one in passing if one not in kept), filter=recipe, **options
    )
    assert [rule.rule for rule in shown.fails] == ["quality"]


def test_stats_write_a_bound_on_a_score(options, scores, tmp_path):
    options |= ONLY_PLAIN
    rp2_utils.stats(bounds="quality=50%:", write_recipe=tmp_path / "top.toml", **options)
    kept = plain.ids(export_rows(tmp_path / "out", filter=tmp_path / "top.toml", **options))
    ranked = sorted((one for one in scores if PLAIN in one), key=scores.get)
    assert set(kept) == set(ranked[len(ranked) // 2 :])


def test_the_text_is_scored_after_line_rules_and_before_masks(model, tmp_path):
    stays = "Write to me@example.org about the river. It is a long one. It runs to the sea."
    made_up.write_corpus(tmp_path / "in", {PLAIN: [f"{stays}\nMenu"]})
    options = {"source": tmp_path / "in", "filter": "c4-lines", "mask": "email"}
    [row] = export_rows(tmp_path / "out", score=f"q={model}:hq", **options)
    assert "me@example.org" not in row["raw_content"]
    assert row["q"] == pytest.approx(classifiers.library_score(model, "hq", stays), abs=2e-5)


def test_a_job_knows_its_model_by_the_bytes(model, labelled, out, tmp_path):
    selection = {"source": "demo", "languages": "en"}
    rows = export_rows(out, score=f"q={model}:hq", **selection)
    moved = shutil.copy(model, tmp_path / "moved.bin")
    assert export_rows(out, score=f"q={moved}:hq", **selection) == rows
    assert "q=q.bin:hq" in (told := str(builds.manifest(out)["lineage"]))
    assert hashlib.sha256(model.read_bytes()).hexdigest() in told
    assert "under the fastText classifier" in (out / "README.md").read_text()
    classifiers.train(moved, labelled, epoch=1)
    for other in (f"q={moved}:hq", f"q={model}:cc", ()):
        with pytest.raises(
            UsageError, match=r"score, so its rows would change.* q was hq of the model"
        ):
            rp2_utils.export(out, score=other, **selection)
    with pytest.raises(UsageError, match="q is already a column"):
        rp2_utils.export(tmp_path / "again", source=out, score=f"q={model}:hq")


@pytest.mark.slow
def test_a_kill_at_any_write_gives_the_same_bytes(options, tmp_path, monkeypatch):
    options |= ONLY_PLAIN
    rp2_utils.export(tmp_path / "calm", **options)
    for write in range(100):
        monkeypatch.setenv("RP2_CACHE", str(tmp_path / f"cache-{write}"))
        out, report = tmp_path / str(write), None
        with contextlib.suppress(Killed), killed_at_write(write):
            report = rp2_utils.export(out, **options)
        rp2_utils.export(out, **options)
        assert plain.files(out) == plain.files(tmp_path / "calm")
        if report:
            break
    assert report and write > 5


def test_stats_and_show_judge_the_score_of_the_text_that_line_rules_leave(tmp_path):
    labelled = [("hq", "good words."), ("cc", "menu")] * 50
    model = classifiers.train(tmp_path / "model.bin", labelled)
    made_up.write_corpus(tmp_path / "in", {PLAIN: ["good words." + "\nmenu" * 30, "menu."]})
    rules = "[rules.q]\nmin = 0.5\n[lines]\nending_with_terminal_punctution_mark = { min = 1 }\n"
    (recipe := tmp_path / "mine.toml").write_text(rules)
    options = {"source": tmp_path / "in", "filter": recipe, "score": f"q={model}:hq"}
    [row] = export_rows(tmp_path / "out", **options)
    shown = rp2_utils.show(row["doc_id"], **options)
    assert (shown.fields["q"], "q" in [one.rule for one in shown.fails]) == (row["q"], False)
    counted = rp2_utils.stats(html=tmp_path / "page.html", **options).recipes["mine"]
    assert list(counted.removed)[-1] == "q"
    assert "1 fail it" in (tmp_path / "page.html").read_text()
    with pytest.raises(UsageError, match="line rules change the scores in q"):
        rp2_utils.stats(bounds="q=50%:", write_recipe=tmp_path / "top.toml", **options)


def test_a_build_of_tokens_refuses_a_score_that_nothing_uses(options, out):
    with pytest.raises(UsageError, match="nothing uses quality"):
        rp2_utils.build(out, tokenizer="bytes", **options)


def test_quantiles_of_copies_follow_a_rule_on_the_jobs_own_score(options, recipe, tmp_path):
    selection = {"source": options.pop("source"), "languages": "en", "partition": "head_middle"}
    rp2_utils.export(tmp_path / "plain", **selection)
    rp2_utils.export(tmp_path / "scored", **selection, **options)
    how = {"filter": recipe, "copies": {"length": "50%:1"}}
    now = rp2_utils.build(tmp_path / "now", source=tmp_path / "plain", **how, **options)
    earlier = rp2_utils.build(tmp_path / "earlier", source=tmp_path / "scored", **how)
    assert now.copy_bounds == earlier.copy_bounds


def test_the_demo_model_scores_any_text_and_is_called_a_toy(corpus, tmp_path, caplog):
    rows = export_rows(tmp_path / "pool", source=corpus, score={"quality": "demo:hq"})
    assert "demo is a toy" in caplog.text
    expected = [classifiers.library_score(DEMO_MODEL_FILE, "hq", r["raw_content"]) for r in rows]
    assert [row["quality"] for row in rows] == pytest.approx(expected, abs=0.001)
    assert len(set(expected)) > len(rows) / 2
    assert "--score quality=demo:hq" in (tmp_path / "pool/README.md").read_text()


def test_a_file_called_demo_is_used_in_place_of_the_toy(options, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model, "demo")
    named = options | {"score": {"quality": "demo:hq"}}
    assert export_rows(tmp_path / "a", **named) == export_rows(tmp_path / "b", **options)
