import math
from pydoc_data.topics import topics

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import plain
from tests.support.corpora import NO_SIGNALS, SHARD, one_shard
from tests.support.running import export_rows
from tools import made_up

INF = math.inf
# The published recipes, written out apart from the TOML files.
BASIC = {
    "rps_doc_word_count": (50, 100_000),
    "rps_doc_mean_word_length": (3, 10),
    "rps_doc_symbol_to_word_ratio": (-INF, 0.1),
    "bullets": (-INF, 0.9),
    "rps_doc_frac_chars_top_2gram": (-INF, 0.2),
}
GOPHER = BASIC | {
    "rps_doc_frac_lines_end_with_ellipsis": (-INF, 0.3),
    "rps_doc_frac_no_alph_words": (-INF, 0.4),
    "rps_doc_frac_chars_top_3gram": (-INF, 0.18),
    "rps_doc_frac_chars_top_4gram": (-INF, 0.16),
    **{f"rps_doc_frac_chars_dupe_{n}grams": (-INF, (20 - n) / 100) for n in range(5, 11)},
}
C4 = {
    "rps_doc_num_sentences": (3, INF),
    "rps_doc_ldnoobw_words": (0, 0),
    "rps_doc_lorem_ipsum": (0, 0),
}
LUCIE = (
    GOPHER
    | C4
    | {
        "rps_doc_frac_no_alph_words": (-INF, 0.3),
        "ccnet_perplexity": (10, 1000),
        "ccnet_language_score": (0.65, INF),
        "rps_doc_curly_bracket": (0, 0),
        "rps_doc_ut1_blacklist": None,
    }
)
TABLE = {"gopher-basic": BASIC, "gopher": GOPHER, "c4": C4, "lucie": LUCIE}
TABLE["redpajama-v1"] = {"rps_doc_ml_wikiref_score": (0.25, INF)}


def passes(signals, name, bounds):
    if name == "bullets":
        flags = [span[2] for span in signals["rps_lines_start_with_bulletpoint"]]
        value = sum(flags) / signals["ccnet_nlines"][0][2] if flags else None
    else:
        value = signals[name][0][2]
    return (
        value is None if bounds is None else value is not None and bounds[0] <= value <= bounds[1]
    )


def kept_by(recipe, root):
    return [
        one["doc_id"]
        for one in plain.records(root)
        if one["signals"] and all(passes(one["signals"], *rule) for rule in TABLE[recipe].items())
    ]


@pytest.fixture(scope="module")
def on_the_bounds(tmp_path_factory):
    """A good document, then one for each value on, just inside and just outside each bound."""
    root = tmp_path_factory.mktemp("bounds")
    [document], [line] = one_shard(root, 1, 120)
    good = line["quality_signals"] | {"ccnet_nlines": [[0, 1, 10.0]]}
    good |= {name: [[0, 1, 0.8]] for name in ("ccnet_language_score", "rps_doc_ml_wikiref_score")}
    changes = [{}]
    for name, bounds in [rule for table in TABLE.values() for rule in table.items()]:
        ends = [end for end in bounds or (0,) if abs(end) < INF]
        values = [None, *(near for end in ends for near in (end, end - 1e-8, end + 1e-8))]
        changes += [{name: [[0, 1, value]]} for value in values if name != "bullets"]
    for bullets in (8, 9, 10):
        flags = [[n, n + 1, float(n < bullets)] for n in range(10)]
        changes.append({"rps_lines_start_with_bulletpoint": flags})
    lines = [
        line | {"id": f"{SHARD.id_prefix}{row}", "quality_signals": good | change}
        for row, change in enumerate(changes)
    ]
    made_up.write_lines(root, SHARD, "documents", [document] * len(lines))
    made_up.write_lines(root, SHARD, "quality_signals", lines)
    return root


@pytest.mark.parametrize("recipe", TABLE)
@pytest.mark.parametrize("columns", ["doc_id", "default"])
def test_each_recipe_keeps_what_its_table_keeps_on_every_bound(
    on_the_bounds, recipe, columns, tmp_path
):
    found = plain.ids(export_rows(tmp_path, source=on_the_bounds, filter=recipe, columns=columns))
    assert found == kept_by(recipe, on_the_bounds)
    assert f"{SHARD.id_prefix}0" in found


def test_gophers_bound_on_words_without_letters_agrees_with_the_papers_rule(tmp_path):
    """On the pages of Python's language reference: people wrote them, with much punctuation."""
    texts = list(topics.values())
    documents = [made_up.document(SHARD, *pair) for pair in enumerate(texts)]
    made_up.write_lines(tmp_path, SHARD, "documents", documents)
    others = [name for name in GOPHER if name not in ("rps_doc_frac_no_alph_words", "bullets")]
    (recipe := tmp_path / "letters.toml").write_text(
        'extends = "gopher"\n'
        + "".join(f"rules.{name}.enabled = false\n" for name in [*others, "bullet_lines"])
    )
    options = {"source": tmp_path, "compute": "all", "filter": recipe, "columns": "raw_content"}
    kept = {row["raw_content"] for row in export_rows(tmp_path / "out", **options)}

    def passes_in_the_paper(text):
        words = text.split()
        return sum(any(map(str.isalpha, word)) for word in words) >= 0.8 * len(words)

    assert not all(map(passes_in_the_paper, texts))
    assert sum((text in kept) != passes_in_the_paper(text) for text in texts) <= 0.02 * len(texts)


def test_each_dropped_row_is_counted_once_under_the_first_rule_that_it_fails(
    corpus, tmp_path, caplog
):
    report = rp2_utils.export(tmp_path, source=corpus, filter="gopher-basic", dedupe=True)
    expected = {}
    for one in plain.records(corpus):
        if one["is_duplicate"] is not None:
            reasons = ["duplicate"] * one["is_duplicate"] + ["no_signals"] * (not one["signals"])
            reasons = reasons or [n for n, b in BASIC.items() if not passes(one["signals"], n, b)]
            for reason in reasons[:1]:
                reason = reason.removeprefix("rps_doc_")
                expected[reason] = expected.get(reason, 0) + 1
    assert report.dropped == expected
    assert (
        report.rows_read - sum(expected.values())
        == report.rows_written
        == len(plain.exported(tmp_path))
    )
    assert "uses partition head_middle" in caplog.text


def filtered(corpus, tmp_path, text):
    (tmp_path / "mine.toml").write_text(text)
    return plain.ids(export_rows(tmp_path / "out", source=corpus, filter=tmp_path / "mine.toml"))


def test_overrides_by_language_and_the_treatment_of_null(corpus, tmp_path):
    text = """rules.word_count = { min = 70, it = { min = 100 }, de = { enabled = false } }
    rules.ml_wikiref_score = { min = 0.5, null = "keep" }"""
    expected = []
    for one in filter(lambda one: one["signals"], plain.records(corpus)):
        words, score = (
            one["signals"][f"rps_doc_{n}"][0][2] for n in ("word_count", "ml_wikiref_score")
        )
        if words >= {"it": 100, "de": 0}.get(one["language"], 70) and (
            score is None or score >= 0.5
        ):
            expected.append(one["doc_id"])
    assert filtered(corpus, tmp_path, text) == expected


def test_domain_lists_cover_subdomains_and_need_no_signals(corpus, tmp_path):
    (tmp_path / "block.txt").write_bytes(
        "\ufeff# mine\r\nSITE1.example\r\n\r\nite2.example\r\n".encode()
    )
    found = filtered(corpus, tmp_path, "[domains]\nallow = ['example']\nblock_file = 'block.txt'")
    records = (one for one in plain.records(corpus) if one["bucket"] != "tail")
    assert found == [one["doc_id"] for one in records if one["source_domain"] != "site1.example"]
    assert any(doc_id.startswith(NO_SIGNALS) for doc_id in found)


def test_line_rules_remove_lines_and_drop_a_document_that_has_none_left(tmp_path):
    texts = [
        "Menu\nThe first 😀 line stays.\nToo short.\n"
        "Turn on JavaScript now.\nThe second one stays!\nEnd",
        "One whole line here. Two whole. Three whole.\n",
        "One.\nTwo.\nThree.",
    ]
    made_up.write_corpus(tmp_path / "in", {SHARD.tag: texts})
    report = rp2_utils.export(tmp_path / "out", source=tmp_path / "in", filter="c4-lines")
    found = [row["raw_content"] for row in plain.exported(tmp_path / "out")]
    assert found == ["The first 😀 line stays.\nThe second one stays!", texts[1]]
    assert report.dropped == {"no_lines_left": 1}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"filter": "gopher", "partition": "tail"}, "tail shards have no quality signals"),
        ({"filter": "gopher", "partition": "all"}, "head_middle"),
        ({"filter": "redpajama-v1", "languages": "en,de"}, "null for every document in 'de'"),
        ({"filter": "redpajama-v1"}, 'languages="en"'),
        ({"columns": "url"}, "--layout typed"),
        ({"columns": "titel", "layout": "typed"}, "Did you mean 'title'"),
    ],
)
def test_what_cannot_apply_is_refused_before_any_transfer(host, tmp_path, options, message):
    with pytest.raises(UsageError, match=message):
        rp2_utils.export(tmp_path, source=host.url, **options)
    assert not host.log
