import json
import os
import shutil

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import corpora, plain, plain_signals
from tests.support.corpora import NO_SIGNALS, PLAIN, SHARD, TAIL
from tests.support.running import export_rows, rp2, without
from tests.support.server import Server
from tools import made_up

STOP_WORDS, BAD_WORDS = {"to", "at", "."}, {"as", "is it"}


@pytest.fixture(scope="module")
def lists(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lists")
    for name, entries in (("StopWords", STOP_WORDS), ("ldnoobw", BAD_WORDS)):
        (folder / name).mkdir()
        for language in ("en", "de", "es", "IT"):
            (folder / name / f"{language}.txt").write_text("\ufeff" + " \r\n\r\n".join(entries))
    return folder


def defined(document):
    """Its whole map of signals. Those that cannot be computed are null."""
    text, stored = document["raw_content"], made_up.signals(SHARD, 0, document)["quality_signals"]
    fields = {name: spans for name, spans in stored.items() if name.startswith("ccnet_")}
    nulls = {name: [[0, len(text), None]] for name in stored}
    return nulls | fields | plain_signals.signals(text, STOP_WORDS, BAD_WORDS)


@pytest.fixture(scope="module")
def true(corpus, tmp_path_factory):
    """The corpus with signals and minhash as they are defined, less some rows of one shard."""
    root = shutil.copytree(corpus, tmp_path_factory.mktemp("true") / "mirror")
    for shard in map(corpora.Shard.named, plain.tags(root)):
        documents = dict(enumerate(plain.json_lines(root / shard.path("documents"))))
        if shard == SHARD:
            documents = {row: one for row, one in documents.items() if row % 3}
        if shard.tag not in (TAIL, NO_SIGNALS):
            lines = (
                {"id": f"{shard.id_prefix}{row}", "quality_signals": defined(one)}
                for row, one in documents.items()
            )
            made_up.write_lines(root, shard, "quality_signals", lines)
            bands = {row: plain_signals.bands(one["raw_content"]) for row, one in documents.items()}
            made_up.write_minhash(root, shard, bands)
    os.remove(root / corpora.Shard.named(NO_SIGNALS).path("minhash"))
    return root


def close(found, expected):
    flat = [
        [number for spans in one.values() for span in spans for number in span]
        for one in (dict(sorted(found.items())), dict(sorted(expected.items())))
    ]
    return flat[0] == pytest.approx(flat[1], abs=2e-8)


@pytest.mark.parametrize(("mode", "count"), [("all", 190), ("missing", 48)])
def test_every_row_gets_its_signals_and_only_needed_files_are_fetched(
    true, listing, lists, tmp_path, mode, count
):
    with Server(true) as host:
        options = {"source": host.url, "listing": listing, "compute": mode, "word_lists": lists}
        report = rp2_utils.export(tmp_path / "a", workers=2, **options)
        typed = export_rows(tmp_path / "b", layout="typed", columns="default,lines", **options)
    assert bool(host.requests("quality_signals")) == (mode == "missing")
    assert (report.computed, "rows_without_signals" in report.gaps) == ({"signals": count}, False)
    for row, columns, record in zip(
        plain.exported(tmp_path / "a"), typed, plain.records(true), strict=True
    ):
        assert row["quality_signals"].pop("is_duplicate") == record["is_duplicate"]
        assert close(row["quality_signals"], defined(record))
        for name, spans in row["quality_signals"].items():
            scores = [span[2] for span in spans]
            assert columns[name] == (scores if "_lines_" in name[:11] else scores[0])


@pytest.mark.parametrize("recipe", ["gopher", "c4-lines"])
def test_a_folder_of_documents_alone_is_filtered_as_with_stored_signals(
    true, lists, tmp_path, recipe
):
    shutil.copytree(true / "documents", tmp_path / "alone/documents")
    options = {"filter": recipe, "snapshots": "2023-14"}
    expected = export_rows(tmp_path / "stored", source=true, **options)
    options |= {"compute": "all", "word_lists": lists}
    found = export_rows(tmp_path / "out", source=tmp_path / "alone", **options)
    assert [row["raw_content"] for row in found] == [row["raw_content"] for row in expected] != []
    assert {row["quality_signals"]["is_duplicate"] for row in found} == {None}
    assert rp2_utils.stats(source=tmp_path / "alone", **options).rows_kept == len(expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "held", [{}, {"columns": "doc_id,raw_content"}, {"layout": "typed"}], ids=str
)
def test_the_tail_of_an_export_is_filtered_and_near_deduped_by_computing(true, tmp_path, held):
    rp2_utils.export(tmp_path / "pool", source=true, **held)
    options = {"compute": "missing", "partition": "all", "filter": "gopher", "columns": "doc_id"}
    expected = export_rows(tmp_path / "direct", source=true, **options)
    assert export_rows(tmp_path / "out", source=tmp_path / "pool", **options) == expected
    assert any(TAIL in doc_id for doc_id in plain.ids(expected))
    for name, source in (("a", true), ("b", tmp_path / "pool")):
        rp2_utils.near_dedupe(tmp_path / name, source=source, **options)
    assert plain.files(tmp_path / "a", "data") == plain.files(tmp_path / "b", "data")


@pytest.mark.parametrize("mode", ["missing", "all"])
def test_near_dedupe_compares_computed_bands_of_the_unedited_text(true, tmp_path, mode):
    oracle = tmp_path / "oracle"
    for shard in map(corpora.Shard.named, plain.tags(true)):
        documents = enumerate(plain.json_lines(true / shard.path("documents")))
        bands = {row: plain_signals.bands(one["raw_content"]) for row, one in documents}
        made_up.write_minhash(oracle, shard, bands)
    best = plain.survivors(oracle, plain.rows(true), "0.8")
    step = rp2_utils.Edit(lambda row: "the same thirteen words " * 4)
    report = rp2_utils.near_dedupe(
        tmp_path / "out", source=true, compute=mode, partition="all", steps=step
    )
    assert set(plain.ids(plain.exported(tmp_path / "out"))) == set(best.values())
    assert report.computed["minhash"] == {"missing": 48, "all": 190}[mode]


def test_published_bands_that_differ_stop_a_run_only_if_they_would_be_mixed(corpus, tmp_path):
    options = {"source": corpus, "compute": "missing"}  # its minhash is made up
    assert rp2_utils.near_dedupe(tmp_path / "a", **options).ok
    with pytest.raises(UsageError, match='compute="all"'):
        rp2_utils.near_dedupe(tmp_path / "b", partition="all", **options)
    assert rp2_utils.near_dedupe(tmp_path / "b", partition="all", **options | {"compute": "all"}).ok


def test_a_rule_that_cannot_be_computed_is_refused_and_its_cure_works(host, lists, tmp_path):
    options = {"source": host.url, "compute": "missing", **corpora.ONLY_PLAIN}
    with pytest.raises(UsageError, match=r"rule ldnoobw_words .*word_lists"):
        rp2_utils.export(tmp_path / "out", filter="lucie", **options)
    with pytest.raises(UsageError, match="rule ut1_blacklist") as raised:
        rp2_utils.export(tmp_path / "out", filter="lucie", word_lists=lists, **options)
    assert not host.log
    (tmp_path / "mine.toml").write_text("\n".join(str(raised.value).split("`")[1::2]))
    rp2_utils.export(tmp_path / "out", filter=tmp_path / "mine.toml", word_lists=lists, **options)
    with pytest.raises(UsageError, match="rule ut1_blacklist"):  # its nulls are unknown, not clean
        rp2_utils.export(tmp_path / "again", source=tmp_path / "out", filter="lucie")


def test_without_numba_the_error_gives_the_pip_command(tmp_path):
    hidden = without("numba", tmp_path)
    done = rp2("export", tmp_path / "out", "--source=demo", "--compute=all", env=hidden)
    assert (done.returncode, 'pip install "rp2_utils[text]"' in done.stderr) == (2, True)


@pytest.mark.parametrize("source", ["mirror", "export"])
def test_rules_on_a_documents_own_fields_work_on_tail(corpus, tmp_path, source):
    (tmp_path / "r.toml").write_text(
        "rules.perplexity.max = 500\ndomains.block = ['site1.example']"
    )
    if source == "export":
        rp2_utils.export(tmp_path / "pool", source=corpus, layout="typed")
    options = {
        "source": corpus if source == "mirror" else tmp_path / "pool",
        "filter": tmp_path / "r.toml",
    }
    rows = export_rows(tmp_path / "out", partition="tail", layout="typed", **options)
    expected = [
        one["doc_id"]
        for one in plain.records(corpus)
        if TAIL in one["doc_id"]
        and one["perplexity"] <= 500
        and one["source_domain"] != "site1.example"
    ]
    assert (plain.ids(rows), {row["ccnet_perplexity"] for row in rows}) == (expected, {None})
    assert rp2_utils.stats(partition="tail", **options).rows_kept == len(expected) > 0
    # By default, a mirror's tail is left out with a warning, and an export gives all that it holds.
    has_tail = TAIL in json.dumps(export_rows(tmp_path / "default", **options))
    assert has_tail == (options["source"] / "manifest.json").exists()
    assert PLAIN in json.dumps(plain.exported(tmp_path / "default"))


def counted(folder, files):
    """Two signals of one text, under these word lists."""
    made_up.write_corpus(folder / "corpus", {PLAIN: ["The cat and the bad dog of Ernst"]})
    for name, text in files.items():
        for language in ("en", "de", "fr", "es", "it"):
            (file := folder / "lists" / name.replace("LANG", language)).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_text(text)
    columns = ["rps_doc_stop_word_fraction", "rps_doc_ldnoobw_words"]
    options = {"compute": "all", "word_lists": folder / "lists", "layout": "typed"}
    (row,) = export_rows(folder / "out", source=folder / "corpus", columns=columns, **options)
    return [row[name] for name in columns]


@pytest.mark.parametrize(
    "files",
    [
        {"stopwords/LANG.json": '["the","of","Ernst"]', "ldnoobw/LANG": "bad dog\nCat\n"},
        {
            "stopwords/LANG.JSON": '\ufeff[\r\n"the",\r\n"of", "", "Ernst"]',
            "ldnoobw/LANG.txt": "\ufeffMy list\r\n\r\nbad dog \r\n",
        },
    ],
)
def test_word_lists_load_as_their_makers_ship_them_and_keep_their_case(tmp_path, files):
    assert counted(tmp_path, files) == [3 / 8, 1]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("stopwords/LANG.txt", '["the","of"]', r"is JSON.*Rename it to \w\w.json"),
        ("stopwords/LANG", '[\n"the",\n"of"\n]', "is JSON"),
        ("stopwords/LANG.json", "the\nof", "is not JSON"),
        ("stopwords/LANG.json", '{"en": ["the"]}', "not an array of strings"),
        ("stopwords/LANG.json", r'["\ud800"]', "surrogate"),
        ("stopwords/LANG.txt", "words\nTHE\nOF", "in capitals"),
        ("ldnoobw/LANG", "Bad Dog\nCat", "in capitals"),
        ("stopwords/LANG.txt", "the, of", "no entry that a text can match"),
        ("ldnoobw/LANG", '"bad dog"\n"cat"', "no entry that a text can match"),
    ],
)
def test_a_word_list_that_would_count_nothing_is_refused(tmp_path, name, text, message):
    with pytest.raises(UsageError, match=message):
        counted(tmp_path, {name: text})


def test_the_first_line_of_a_word_list_is_an_entry_like_any_other(tmp_path, caplog):
    files = {"stopwords/LANG.txt": "Ernst\nof", "ldnoobw/LANG.txt": "words\ncat"}
    assert counted(tmp_path, files) == [2 / 8, 1]
    assert "word_lists" not in caplog.text


def test_every_computed_score_is_written_as_a_float(tmp_path):
    corpora.one_shard(tmp_path / "in")
    [row, *_] = export_rows(tmp_path / "out", source=tmp_path / "in", compute="all")
    del row["quality_signals"]["is_duplicate"]
    spans = [span for spans in row["quality_signals"].values() for span in spans]
    assert {tuple(map(type, span)) for span in spans} == {(int, int, float), (int, int, type(None))}
