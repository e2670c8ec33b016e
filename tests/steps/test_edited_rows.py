"""An edited row keeps the values of its signals, and loses their offsets."""

import pytest

import rp2_utils
from rp2_utils import CorruptFileError, Edit, Keep
from tests.support import plain
from tests.support.corpora import PLAIN, SHARD, one_shard
from tests.support.running import export_rows
from tools.made_up import write_corpus, write_lines

TEXTS = [
    "One whole sentence. And a second one.\nHere is the third.",
    "A menu\nWrite to a@b.example today. Or do not. As you like.\nNothing more to say.",
]
EDITS = {
    "line rules": {"filter": "c4-lines"},
    "a mask": {"mask": "emails"},
    "an edit of equal length": {
        "steps": [
            Keep(
                lambda row: bool(row["quality_signals"]), name="reads", columns=["quality_signals"]
            ),
            Edit(lambda row: row["raw_content"].replace("menu", "MENU"), name="shouts"),
        ]
    },
}


def without_offsets(signals):
    return {
        name: [[None, None, span[2]] for span in spans] if isinstance(spans, list) else spans
        for name, spans in signals.items()
    }


@pytest.mark.parametrize("edit", EDITS)
def test_offsets_are_null_in_edited_rows_alone_and_rules_still_see_the_values(tmp_path, edit):
    write_corpus(root := tmp_path / "in", {PLAIN: TEXTS})
    whole, edited = export_rows(tmp_path / "out", source=root, **EDITS[edit])
    assert whole == plain.rows(root)[0]
    assert edited["quality_signals"] == without_offsets(plain.rows(root)[1]["quality_signals"])

    recipe = tmp_path / "long.toml"
    recipe.write_text('[rules.num_words]\naggregate = "sum"\nmin = 12')
    report = rp2_utils.export(tmp_path / "again", source=tmp_path / "out", filter=recipe)
    assert (plain.exported(tmp_path / "again"), report.gaps) == ([edited], {})


def test_line_rules_refuse_a_signals_file_whose_lines_have_no_offsets(tmp_path):
    _, signals = one_shard(tmp_path / "in")
    signals[2]["quality_signals"] = without_offsets(signals[2]["quality_signals"])
    write_lines(tmp_path / "in", SHARD, "quality_signals", signals)
    with pytest.raises(CorruptFileError, match="no start or no end"):
        rp2_utils.export(tmp_path / "out", source=tmp_path / "in", filter="c4-lines")
