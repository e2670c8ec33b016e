"""Work whose lists the third release matched. Never regenerate lists_v2/."""

import json
import shutil
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import UsageError
from rp2_utils.steps.entries import Entries
from rp2_utils.steps.recipe_files import load_recipe
from rp2_utils.stored.migrations import _earlier_digest
from tests.support import plain

STORED = Path(__file__).with_name("lists_v2")
OPTIONS = {"source": "demo", "languages": "it"}
COLUMNS = {"layout": "typed", "columns": "doc_id,source_domain"}
# Both recipes block www.site1.example, which did not name the pages of site1.example then.
WWW, TITLED = STORED / "www.toml", STORED / "titled.toml"


@pytest.mark.parametrize(
    ("text", "recorded", "is_kept"),
    [
        ("a.example\n*.B.example\n.xxx\n2023-06/0000/en_head.json.gz/7", "cf49b2f188051e0a", True),
        ("münchen.de\na.example", "a03697c4f09935e9", True),
        ("straße.example\nwww.a.example", "3505450dc74e1ee8", False),
        (
            "straße.example\nwww.a.example\nb.example\nhttps://www.c.example/%7ea/?b\nd.example/é*",
            "e4c6f7ced5b4c5d0",
            False,
        ),
    ],
)
def test_a_list_keeps_its_digest_unless_its_matches_have_changed(tmp_path, text, recorded, is_kept):
    (tmp_path / "list").write_text(text)
    entries = Entries.in_file(tmp_path / "list")
    assert (_earlier_digest(entries.parsed()), entries.digest() == recorded) == (recorded, is_kept)


@pytest.mark.parametrize(
    ("text", "recorded", "is_kept"),
    [
        ("a.example\n*.B.example\n.xxx", "24bc02ac10c7e9fd", True),
        ("https://a.example/\nb.example#x", "5232241e7bf8dbd6", True),
        ("\n".join(f"s{n}.example" for n in range(150_000)), "40beb3df0e35b140", True),
        ("münchen.de\na.example", "98152bece001306e", False),
    ],
    ids=range(4),
)
def test_a_recipe_keeps_its_digest_unless_its_matches_have_changed(
    tmp_path, text, recorded, is_kept
):
    (tmp_path / "list").write_text(text)
    (tmp_path / "mine.toml").write_text("domains.block_file = 'list'")
    recipe = load_recipe(str(tmp_path / "mine.toml"))
    assert (recipe.describe([]).block == recorded) == is_kept


def test_an_export_does_its_shards_again_once(tmp_path):
    out = shutil.copytree(STORED / "export", tmp_path / "out")
    before = plain.exported(out)
    left = [row for row in before if row["source_domain"] != "site1.example"]
    assert rp2_utils.export(out, filter=WWW, **OPTIONS, **COLUMNS).shards_reused == 0
    assert plain.exported(out) == left != before
    assert rp2_utils.export(out, filter=WWW, **OPTIONS, **COLUMNS).shards_reused == 3


def test_a_finished_build_stays_intact_though_its_list_is_now_refused(tmp_path, caplog):
    out = shutil.copytree(STORED / "build", tmp_path / "out")
    before = plain.files(out)
    assert rp2_utils.build(out, filter=TITLED, **OPTIONS, **COLUMNS).rows["train"] == {"it": 14}
    assert plain.files(out) == before
    assert "matched fewer pages" in caplog.text
    with pytest.raises(UsageError, match="differs in filter"):
        rp2_utils.build(out, filter=WWW, **OPTIONS, **COLUMNS)
    with pytest.raises(UsageError, match="If it is a title"):
        rp2_utils.build(tmp_path / "new", filter=TITLED, **OPTIONS, **COLUMNS)


def test_a_checkpoint_is_refused_with_the_cause():
    stream = rp2_utils.TrainingStream(filter=WWW, **OPTIONS)
    with pytest.raises(UsageError, match="lists now match more pages"):
        stream.load_state_dict(json.loads((STORED / "training-stream.json").read_text()))


@pytest.mark.parametrize("edition", [None, 2])
def test_an_export_does_its_shards_again_whatever_its_records_say(tmp_path, edition):
    """The first records had no identity, and 0.1 kept a list's digest when it did them again."""
    out = shutil.copytree(STORED / "export", tmp_path / "out")
    for path in out.glob(".rp2/exported/*/*/*.json"):
        stored = json.loads(path.read_text())
        for record in stored["shards"].values():
            record.update({"edition": edition} if edition else {"identity": None})
        path.write_text(json.dumps(stored))
    rp2_utils.export(out, filter=WWW, **OPTIONS, **COLUMNS)
    assert "site1.example" not in {row["source_domain"] for row in plain.exported(out)}
