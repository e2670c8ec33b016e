import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.steps.recipe_files import load_recipe

CLEAN = (
    'extends = "c4"\n[rules.word_count]\nmin = 5\nnull = "keep"\n[rules.word_count.it]\nmin = 9\n'
)


def load(tmp_path, text):
    (tmp_path / "mine.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(str(tmp_path / "mine.toml"))


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.upper(),
        CLEAN.replace("word_count", "rps_doc_word_count").replace(".it]", ".Italian]"),
    ],
)
def test_a_recipe_means_the_same_however_it_was_saved(text, tmp_path):
    assert load(tmp_path, text) == load(tmp_path, CLEAN)


def test_a_child_changes_rules_in_place_adds_to_them_and_can_turn_them_off(tmp_path):
    text = """extends = "gopher-basic"
    rules.num_sentences = { min = 2 }
    rules.word_count = { min = 10, de = { max = 99 } }
    rules.mean_word_length.de.enabled = false
    rules.bullet_lines.enabled = false"""
    rules = load(tmp_path, text).rules
    ends = [("symbol_to_word_ratio", None, 0.1), ("frac_chars_top_2gram", None, 0.2)]
    ends.append(("num_sentences", 2, None))
    found = {name: [(r.name, r.min, r.max) for r in rules[name]] for name in ("en", "de")}
    assert found["en"] == [("word_count", 10, 100_000), ("mean_word_length", 3, 10), *ends]
    assert found["de"] == [("word_count", 10, 99), *ends]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[rules.word_cuont]\nmin = 1", "Did you mean 'word_count'"),
        ("[rules.a]\nsignal = 'ccnet_perplexty'\nmin = 1", "Did you mean 'ccnet_perplexity'"),
        ("[rules.word_count]\nminimum = 1", "Did you mean 'min'"),
        ("[rule.word_count]\nmin = 1", "Did you mean 'rules'"),
        ("[rules.word_count]\nmin = '__import__(1)'", "not a number"),
        ("[rules.word_count]\nmin = nan", "not a number"),
        ("[rules.word_count]\nmin = 9\nmax = 1", "above max"),
        ("[rules.word_count]", "nothing is asked"),
        ("[rules.word_count]\nmin = 1\nMIN = 2", "letter case"),
        ("[rules.word_count.pt]\nmin = 1", "en, de, fr, es, it"),
        ("[rules.num_words]\nmin = 1", "Add an aggregate"),
        ("[rules.word_count]\nmin = 1\naggregate = 'sum'", "Remove the aggregate"),
        ("[lines.word_count]\nmin = 1", "a line rule takes"),
        ("[rules.duplicate]\nsignal = 'word_count'\nmin = 1", "is taken"),
        ("rules.word_count = 5", "must be a table"),
        ("extends = 'mine.toml'", "loops"),
        ("extends = 'gofer'", "Did you mean 'gopher'"),
        ("format_version = 2", "Upgrade"),
        ("", "no rule"),
        ("My recipe\n[rules.word_count]\nmin = 1", "not valid TOML.*line 1"),
        ("a = " + "[" * 5000, "not valid TOML"),
        ("#" * (2 << 20), "larger than 1 MiB"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("domains.block_file = '/dev/null'", "names nothing"),
        ("domains.allow = []", "allow list is empty"),
        ("domains.block = ['a b']", "in block, 'a b' is no domain"),
        ("domains.allow = ['2023-06/0000/en_head.json.gz/7']", "document's id.*--exclude"),
        (f"domains.block = ['sha1:{'A' * 32}']", "document's digest.*--exclude"),
        ("domains.block_file = 'absent.txt'", "absent.txt"),
    ],
    ids=lambda value: repr(value[:30]),
)
def test_a_faulty_recipe_is_refused_with_the_cause(text, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        load(tmp_path, text)


def test_every_shipped_recipe_prints_as_a_file_that_means_the_same(tmp_path):
    names = rp2_utils.recipes().recipes
    assert set(names) == {"gopher-basic", "gopher", "c4", "c4-lines", "redpajama-v1", "lucie"}
    for name in names:
        assert load(tmp_path, rp2_utils.recipes(name).text).rules == load_recipe(name).rules
