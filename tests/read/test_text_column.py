"""`text` is `raw_content` under another name, unless a user's step made a column of that name."""

import shutil

import pytest

import rp2_utils
from rp2_utils import Annotate, Edit, Keep, UsageError
from tests.support import builds, corpora, plain
from tests.support.running import export_rows
from tools import made_up

FIRST = f"{corpora.PLAIN}.json.gz/0"
SHOUT = Annotate(lambda row: row["raw_content"].upper()[:40], name="text", type="string")


def renamed(rows):
    return [{key.replace("raw_content", "text"): one for key, one in row.items()} for row in rows]


def two_exports(corpus, folder, columns):
    """They have no signals, and differ only in the name of the text."""
    options = {"snapshots": "2023-06,2023-14", "languages": "en", "partition": "head_middle"}
    for name in ("text", "raw_content"):
        chosen = {"layout": "typed", "columns": f"{columns},{name}"}
        rp2_utils.export(folder / name, source=corpus, **options, **chosen)
    return folder / "text", folder / "raw_content"


@pytest.fixture(scope="module")
def pools(corpus, tmp_path_factory):
    return two_exports(corpus, tmp_path_factory.mktemp("pools"), "doc_id,url,digest")


@pytest.mark.parametrize(
    "options", [{}, {"layout": "typed", "format": "jsonl"}, {"dedupe": "selection"}], ids=str
)
def test_it_is_the_text_after_line_rules_edits_and_masks(options, tmp_path, out):
    page = "Write to ann@example.org about the old mill\nMenu\nIt stands by the river"
    made_up.write_corpus(tmp_path / "mirror", {corpora.PLAIN: [page]})
    (recipe := tmp_path / "lines.toml").write_text(
        '[lines]\nshort = { signal = "rps_lines_num_words", min = 2 }\n'
    )
    steps = [
        Keep(lambda row: "Menu" not in row["text"], columns=["text"]),
        Edit(lambda row: row["text"].replace("old", "new"), columns=["text"]),
    ]
    options |= {"source": tmp_path / "mirror", "filter": recipe, "steps": steps, "mask": "emails"}
    [row] = export_rows(out, columns="text,raw_content", **options)
    assert row["text"] == row["raw_content"]
    assert row["text"].endswith(" about the new mill\nIt stands by the river")
    assert "ann@" not in row["text"]
    assert export_rows(tmp_path / "alone", columns="text", **options) == [{"text": row["text"]}]


def test_every_way_to_rows_offers_it(corpus, tmp_path):
    wanted = [row["raw_content"] for row in plain.rows_of(corpus, corpora.PLAIN)]
    options = {"source": corpus, "columns": "text", **corpora.ONLY_PLAIN}
    cached = rp2_utils.load_dataset(split="train", cache_dir=str(tmp_path / "cache"), **options)
    streamed = rp2_utils.load_dataset(split="train", streaming=True, **options)
    assert list(cached) == list(streamed) == [{"text": one} for one in wanted]
    assert sorted(row["text"] for row in rp2_utils.TrainingStream(**options)) == sorted(wanted)
    for name in ("parquet", "jsonl"):
        rp2_utils.build(tmp_path / name, format=name, **options)
        assert sorted(row["text"] for row in builds.rows(tmp_path / name)) == sorted(wanted)


@pytest.mark.parametrize(
    "options",
    [
        {"dedupe": "selection"},
        {"mask": "emails,ips", "steps": [Edit(lambda row: row["raw_content"][:90] + " a@b.org")]},
        pytest.param(
            {"compute": "all", "columns": "default,word_count", "filter": "gopher-basic"},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["dedupe", "steps", "compute"],
)
def test_an_export_that_has_it_gives_the_same_rows(options, pools, tmp_path):
    ours, usual = (export_rows(tmp_path / one.name, source=one, **options) for one in pools)
    assert ours == renamed(usual) != plain.exported(pools[0])
    assert ours


def test_either_name_can_be_had_from_either_export(pools, tmp_path):
    wanted = [dict.fromkeys(("text", "raw_content"), r["text"]) for r in plain.exported(pools[0])]
    for pool in pools:
        assert export_rows(tmp_path / pool.name, source=pool, columns="text,raw_content") == wanted


def test_it_is_built_measured_and_shown_alike(pools, tmp_path):
    for pool in pools:
        rp2_utils.build(tmp_path / pool.name, source=pool, tokenizer="bytes", validation=0.1)
    ours, usual = (plain.files(tmp_path / pool.name, "train", "ids") for pool in pools)
    assert ours and ours == usual
    ours, usual = (rp2_utils.stats(source=pool, tokenizer="bytes") for pool in pools)
    assert ours == usual
    ours, usual = (rp2_utils.show(FIRST, source=pool) for pool in pools)
    assert ours.text and ours == usual


@pytest.mark.slow
def test_it_is_scored_and_near_deduped_alike(pools, tmp_path):
    texts = [row["text"] for row in plain.exported(pools[0])]
    for pool in pools:
        options = {"source": pool, "compute": "all", "score": {"quality": "demo:hq"}}
        rp2_utils.near_dedupe(tmp_path / pool.name, **options)
    ours, usual = (plain.exported(tmp_path / pool.name) for pool in pools)
    assert ours == renamed(usual)
    assert len(ours) < len(texts) and len({row["quality"] for row in ours}) > 1


def test_a_list_takes_the_copies_of_a_text_from_one_without_digests(corpus, tmp_path):
    pools = two_exports(corpus, tmp_path, "doc_id,url")
    rows = plain.exported(pools[0])
    texts = [row["text"] for row in rows]
    copies = [row for row in rows if row["text"] == max(texts, key=texts.count)]
    digest = next(one for one in plain.rows(corpus) if one["doc_id"] == copies[0]["doc_id"])
    assert len(copies) > 1
    for name, entry in {"url": copies[0]["url"], "digest": digest["meta"]["digest"]}.items():
        (listed := tmp_path / f"{name}.txt").write_text(entry)
        left = export_rows(tmp_path / name, source=pools[0], exclude=listed)
        assert left == [row for row in rows if row not in copies]
        ours, usual = (rp2_utils.find(listed, source=pool) for pool in pools)
        assert ours.documents == usual.documents
        assert ours.documents


def test_a_steps_own_text_column_stays_its_own(corpus, tmp_path, out):
    seen = Annotate(lambda row: row["text"], name="seen", type="string", columns=["text"])
    options = {"source": corpus, "columns": "doc_id,raw_content,text,seen"} | corpora.ONLY_PLAIN
    for row in export_rows(out, steps=[SHOUT, seen], **options):
        assert row["text"] == row["seen"] == row["raw_content"].upper()[:40]
    again = Annotate(lambda row: row["text"], name="again", type="string", columns=["text"])
    for row in export_rows(tmp_path / "child", source=out, steps=[again]):
        assert row["text"] == row["again"] == row["raw_content"].upper()[:40]
    # Before that step, the name means the document's text.
    for row in export_rows(tmp_path / "before", steps=[seen, SHOUT], **options):
        assert row["seen"] == row["raw_content"]


def test_a_steps_own_text_column_never_stands_in_for_the_text(corpus, pools, tmp_path, out):
    options = {"columns": "doc_id,text", "steps": [SHOUT], **corpora.ONLY_PLAIN}
    rows = export_rows(out, source=corpus, **options)
    child = tmp_path / "child"
    assert export_rows(child, source=out) == rows
    for source in (out, child):
        with pytest.raises(UsageError, match=r"does not hold raw_content.* made by a step"):
            rp2_utils.build(tmp_path / "build", source=source, tokenizer="bytes")
        shown = rp2_utils.show(FIRST, source=source)
        assert (shown.text, shown.fields["text"]) == (None, rows[0]["text"])
    shutil.rmtree(child)
    with pytest.raises(UsageError, match="'text' is taken"):
        rp2_utils.export(child, source=pools[0], steps=[SHOUT])
