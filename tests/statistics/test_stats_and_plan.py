import math
from html.parser import HTMLParser

import numpy as np
import pytest

import rp2_utils
from rp2_utils.statistics.sketches import Sketch
from tests.support import corpora, plain
from tests.support.running import export_rows, rp2
from tools import made_up


def scores(corpus, language, name):
    records = (
        one for one in plain.records(corpus) if one["signals"] and one["language"] == language
    )
    return [one["signals"][name][0][2] for one in records]


def test_quantiles_come_from_the_signals_alone(host, corpus, listing):
    report = rp2_utils.stats(source=host.url, listing=listing, quantiles="0,10%,0.5,1", workers=2)
    assert host.requests("quality_signals") == host.log
    for language in ("en", "it"):
        for name in ("rps_doc_word_count", "rps_doc_mean_word_length", "rps_doc_ml_wikiref_score"):
            values, found = scores(corpus, language, name), report.signals[language][name]
            present = sorted(value for value in values if value is not None)
            assert (found["count"], found["nulls"]) == (len(present), values.count(None))
            for share, value in found["quantiles"].items():
                exact = (
                    present[max(0, math.ceil(float(share) * len(present)) - 1)] if present else None
                )
                assert value == (exact and pytest.approx(exact, rel=5e-4))


def test_a_sketch_stays_small_and_close():
    values = np.random.default_rng(0).normal(0, 500, 1_000_000)
    sketch = Sketch.of(values[:300]) + Sketch.of(values[300:])
    assert len(sketch.values) < 70_000
    for share in (0.001, 0.3, 0.99):
        assert sketch.quantile(share) == pytest.approx(np.quantile(values, share), rel=1e-3)


def test_stats_count_the_drops_that_an_export_makes(corpus, tmp_path):
    options = {"source": corpus, "snapshots": "2023", "filter": "lucie", "dedupe": True}
    report, exported = rp2_utils.stats(**options), rp2_utils.export(tmp_path, **options)
    assert (report.dropped, report.rows_kept) == (exported.dropped, exported.rows_written)
    rule = report.rules["en"]["num_sentences"]
    assert rule["fails"] > rule["drops"]


def test_a_written_recipe_cuts_each_language_at_its_own_quantiles(corpus, tmp_path):
    words = [
        "--bounds",
        "ccnet_perplexity=20%:0.9,num_words=0:",
        "--write-recipe",
        tmp_path / "r.toml",
    ]
    assert rp2("stats", "--source", corpus, *words).returncode == 0
    options = {"filter": tmp_path / "r.toml", "layout": "typed", "columns": "language,perplexity"}
    rows = export_rows(tmp_path / "out", source=corpus, **options)
    for language in ("es", "de"):
        kept = sorted(row["perplexity"] for row in rows if row["language"] == language)
        assert kept == sorted(scores(corpus, language, "ccnet_perplexity"))[3:18]


def test_corpus_text_stays_text_in_the_report(tmp_path):
    hostile = '</pre><script>alert(1)</script><img src="x" onerror="y">'
    made_up.write_corpus(tmp_path / "in", {corpora.PLAIN: [hostile, hostile + " one. two. three."]})
    rp2_utils.stats(source=tmp_path / "in", filter="c4", html=tmp_path / "page.html", samples=2)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed((tmp_path / "page.html").read_text())
    assert not {"script", "img", "link"} & set(tags)
    assert tags.count("svg") > 30
    inside, outside = texts.index("Just inside"), texts.index("Just outside")
    assert (texts[inside + 2], texts[outside + 2]) == (hostile + " one. two. three.", hostile)


def test_a_plan_of_the_whole_corpus_matches_the_published_totals():
    report = rp2_utils.plan()
    assert report.shards == 6_300_000
    assert report.listed == {"documents": 8, "quality_signals": 74, "duplicates": 324}
    assert report.estimated_bytes == pytest.approx(198.26e12, rel=0.001)
    deduped = rp2_utils.plan(partition="head_middle", dedupe=True)
    assert deduped.estimated_documents == pytest.approx(20.8e9, rel=0.01)
    assert deduped.estimated_tokens == pytest.approx(30.4e12, rel=0.01)
    assert "Estimates" in rp2("plan").stdout


def test_a_plans_urls_are_what_a_download_requests(host, listing, tmp_path):
    urls = rp2("plan", "--urls", "--source", host.url, "--listing", listing).stdout.split()
    report = rp2_utils.plan(source=host.url, listing=listing)
    assert not host.log
    rp2_utils.download(tmp_path, source=host.url, listing=listing)
    assert urls == [host.url + one.path for one in host.log]
    assert sum(report.files.values()) == len(urls)


@pytest.mark.parametrize("name", ["unigram_entropy", "ml_palm_score", "uppercase_letter_fraction"])
def test_bounds_at_the_least_and_greatest_value_drop_nothing(corpus, tmp_path, name):
    options = {"source": corpus, "snapshots": "2023-14"}
    rp2_utils.stats(bounds=f"{name}=0:1", write_recipe=tmp_path / "r.toml", **options)
    assert rp2_utils.export(tmp_path / "out", filter=tmp_path / "r.toml", **options).dropped == {}


def test_a_written_recipe_refuses_a_language_that_it_has_no_bounds_for(corpus, tmp_path, out):
    recipe, child = tmp_path / "spanish.toml", tmp_path / "child.toml"
    rp2_utils.stats(source=corpus, languages="es", bounds="word_count=50%:", write_recipe=recipe)
    child.write_text('extends = "spanish.toml"')
    (earlier := tmp_path / "earlier.toml").write_text(
        'description = "Bounds at quantiles of es; other languages have none"\n'
        "rules.word_count.es.min = 60"
    )
    for one in (recipe, child, earlier):
        for languages in ("es,en", None):
            with pytest.raises(rp2_utils.UsageError, match=r"is for es alone: en\b"):
                rp2_utils.export(out, source=corpus, languages=languages, filter=one)
    assert not out.exists()
    assert rp2_utils.export(tmp_path / "es", source=corpus, languages="es", filter=child).dropped

    child.write_text('languages = "es,en"\nextends = "spanish.toml"')
    options = {"source": corpus, "languages": "es,en", "filter": child, "rows": 5}
    built = rp2_utils.build(out, **options)
    child.write_text('extends = "spanish.toml"')
    assert rp2_utils.build(out, **options) == built  # a finished build is not refused
