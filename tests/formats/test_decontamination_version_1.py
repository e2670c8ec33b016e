"""Work under the second release's decontamination and word lists is done again by today's rules.

Never regenerate decontamination_v1/. That release missed the text with a curly apostrophe and the
rows after the open quote, split the field names at the space, and read only stopwords/es.txt.
"""

import json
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


def test_an_unfinished_export_ends_with_the_rows_of_a_fresh_one(tmp_path, caplog):
    out = shutil.copytree(STORED / "unfinished-export", tmp_path / "out")
    assert rp2_utils.export(out, workers=2, **OPTIONS).shards_reused == 0
    assert "4 shard(s) that an earlier release wrote are done again" in caplog.text
    fresh = export_rows(tmp_path / "fresh", **OPTIONS)
    assert plain.exported(out) == fresh
    assert set() < set(plain.ids(fresh)) < set(plain.ids(EXPECTED["exported"]))
    assert None not in {row["rps_doc_stop_word_fraction"] for row in fresh}
    assert rp2_utils.export(out, **OPTIONS).shards_reused == 5


def test_an_unfinished_export_is_not_continued_against_other_test_sets(tmp_path):
    out = shutil.copytree(STORED / "unfinished-export", tmp_path / "out")
    (other := tmp_path / "other.tsv").write_text(f"question\tanswer\n{'word ' * 9}\tno")
    with pytest.raises(UsageError, match="differs in decontaminate"):
        rp2_utils.export(out, **OPTIONS | {"decontaminate": other})


def test_a_checkpoint_is_refused_since_other_rows_are_kept_and_the_stream_starts_afresh(tmp_path):
    stream = rp2_utils.TrainingStream(seed=3, **OPTIONS)
    with pytest.raises(UsageError, match=r"test sets now match more.*start afresh"):
        stream.load_state_dict(EXPECTED["state"])
    assert sorted(plain.ids(stream)) == sorted(plain.ids(export_rows(tmp_path, **OPTIONS)))
