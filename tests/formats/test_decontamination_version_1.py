"""Work under the second release's decontamination and word lists must continue as it began.

Never regenerate decontamination_v1/. That release missed the text with a curly apostrophe and the
rows after the open quote, split the field names at the space, and read only stopwords/es.txt.
"""

import json
import pickle
import shutil
from pathlib import Path

import pytest

import rp2_utils
from rp2_utils import UsageError
from tests.support import plain
from tests.support.running import export_rows

STORED = Path(__file__).with_name("decontamination_v1")
OPTIONS = {
    "source": "demo",
    "languages": "es,it",
    "compute": "all",
    "word_lists": STORED / "lists",
    "decontaminate": STORED / "questions.tsv",
    "decontaminate_fields": "question answer",
    "layout": "typed",
    "columns": "doc_id,rps_doc_stop_word_fraction",
}
EXPECTED = json.loads((STORED / "expected.json").read_text())


def test_an_unfinished_export_gets_the_rows_that_it_would_have_and_a_fresh_one_fewer(
    tmp_path, caplog
):
    out = shutil.copytree(STORED / "unfinished-export", tmp_path / "out")
    assert rp2_utils.export(out, workers=2, **OPTIONS).shards_reused == EXPECTED["shards_done"]
    assert plain.exported(out) == EXPECTED["exported"]
    assert "begun by an earlier release, and keeps its decontamination" in caplog.text
    caplog.clear()
    fresh = export_rows(tmp_path / "fresh", **OPTIONS)
    assert "earlier release" not in caplog.text
    assert set() < set(plain.ids(fresh)) < set(plain.ids(EXPECTED["exported"]))
    assert None not in {row["rps_doc_stop_word_fraction"] for row in fresh}


def test_an_unfinished_export_is_not_continued_against_other_texts(tmp_path):
    out = shutil.copytree(STORED / "unfinished-export", tmp_path / "out")
    (other := tmp_path / "questions.tsv").write_text(f"question\tanswer\n{'word ' * 9}\tno")
    with pytest.raises(UsageError, match="differs in decontaminate"):
        rp2_utils.export(out, **OPTIONS | {"decontaminate": other})


def test_a_checkpoint_continues_with_the_rows_that_it_would_have(caplog):
    stream = rp2_utils.TrainingStream(seed=3, **OPTIONS)
    stream = pickle.loads(pickle.dumps(stream))  # as for a spawned worker
    stream.load_state_dict(EXPECTED["state"])
    assert list(stream) == EXPECTED["rest"]
    assert "keeps its decontamination" in caplog.text
