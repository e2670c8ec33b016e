import json
from collections import Counter

import pytest

import rp2_utils
from rp2_utils.statistics import sketches
from tests.support import corpora, plain
from tests.support.running import export_rows, rp2
from tools import made_up

RECIPES = ["gopher", "c4-lines", "lucie"]
WITH_SIGNALS = {"snapshots": "2023", "partition": "head_middle", "dedupe": True}


def characters(rows):
    return sum(len(row["raw_content"]) for row in rows)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["mirror", "tokens", "upstream export", "typed export"])
def test_the_figures_equal_those_of_real_exports(corpus, tmp_path, source):
    options = {"source": corpus, **WITH_SIGNALS}
    if "export" in source:
        layout = {"layout": "typed", "columns": "default,lines"} if "typed" in source else {}
        rp2_utils.export(tmp_path / "pool", source=corpus, snapshots="2023", **layout)
        options["source"] = tmp_path / "pool"
    report = rp2_utils.stats(
        filter=RECIPES, tokenizer="bytes" if source == "tokens" else None, **options
    )
    everything = export_rows(tmp_path / "all", source=corpus, **WITH_SIGNALS | {"dedupe": False})
    assert (report.total.rows, report.total.characters) == (len(everything), characters(everything))
    assert report.domains == Counter(row["meta"]["source_domain"] for row in everything)
    for name, found in report.recipes.items():
        exported = rp2_utils.export(tmp_path / name, source=corpus, filter=name, **WITH_SIGNALS)
        rows = plain.exported(tmp_path / name)
        assert (found.kept.rows, found.kept.characters) == (len(rows), characters(rows))
        assert found.kept.rows_percent == pytest.approx(100 * len(rows) / len(everything), abs=1e-3)
        assert {why: one.rows for why, one in found.removed.items() if one.rows} == exported.dropped
        assert found.domains == Counter(row["meta"]["source_domain"] for row in rows)
        tokens = sum(len(row["raw_content"].encode()) + 1 for row in rows)
        assert found.kept.tokens == (tokens if source == "tokens" else None)


@pytest.mark.parametrize("tokenizer", [None, "bytes"])
def test_each_line_rule_has_its_own_count_of_characters(tmp_path, tokenizer):
    stays = "It is one. It is two. It is three."
    texts = [f"Menu\n{stays}\nToo short.\nTurn on JavaScript now.", f"{stays}\nEnd\n"]
    made_up.write_corpus(tmp_path, {corpora.PLAIN: texts})
    found = rp2_utils.stats(source=tmp_path, filter="c4-lines", tokenizer=tokenizer).recipes[
        "c4-lines"
    ]
    assert {why: one.characters for why, one in found.removed.items() if one.characters} == {
        "lines.ending_with_terminal_punctution_mark": len("Menu\nEnd\n"),
        "lines.num_words": len("Too short.\n"),
        "lines.javascript_counts": len("\nTurn on JavaScript now."),
    }


def test_several_recipes_take_one_pass_over_the_signals(host, listing):
    words = [
        "stats",
        "--source",
        host.url,
        "--listing",
        listing,
        *(f"--filter={one}" for one in RECIPES),
    ]
    assert list(json.loads(rp2(*words, "--json").stdout)["recipes"]) == RECIPES
    assert len(host.requests("quality_signals")) == len(host.log) == 8
    assert [line.split()[0] for line in rp2(*words).stdout.splitlines()[2:5]] == RECIPES


def test_the_top_domains_take_bounded_memory():
    top = sketches.TopDomains()
    for block in range(30):
        top.add([*(f"{block}-{n}" for n in range(5000)), *["common"] * 50])
        assert len(top.counts) <= 2 * sketches.CAPACITY
    assert 1500 - 30 * 5050 / sketches.CAPACITY <= top.top()["common"] == max(top.top().values())


def test_the_page_shows_documents_that_each_rule_drops(tmp_path):
    good = "One is here. Two is here. Three is here."
    made_up.write_corpus(tmp_path / "in", {corpora.PLAIN: [good, "Brief.", f"{good} <b>Mine</b>"]})
    step = rp2_utils.Keep(lambda row: "Mine" not in row["raw_content"], name="<i>")
    rp2_utils.stats(
        source=tmp_path / "in", filter="c4", steps=step, html=tmp_path / "p.html", samples=1
    )
    page = (tmp_path / "p.html").read_text()
    for rule, text in (("num_sentences", "Brief."), ("&lt;i&gt;", "&lt;b&gt;Mine")):
        assert text in page.partition(f"Documents that {rule} drops")[2].partition("</details>")[0]
    assert ("<i>" in page, 'class="shade"' in page) == (False, True)
