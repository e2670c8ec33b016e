"""What format 1 stored must open in every later release. Never regenerate the files in v1/."""

import itertools
import json
import shutil
from pathlib import Path

import pytest

import rp2_utils
from tests.support import plain

V1 = Path(__file__).with_name("v1")
OPTIONS = {"source": "demo", "dedupe": True, "filter": "c4", "columns": "doc_id"}


def test_an_export_verifies_and_a_rerun_reuses_it(tmp_path):
    out = shutil.copytree(V1 / "export", tmp_path / "out")
    assert rp2_utils.verify(out, workers=1).files_intact == 2
    assert rp2_utils.export(out, languages="es", **OPTIONS).shards_reused == 2


def test_a_mirror_remembers_what_was_asked_for(tmp_path):
    with pytest.raises(rp2_utils.MissingFileError, match="2023-06/0000/es_head"):
        rp2_utils.export(tmp_path, source=V1 / "mirror")
    assert len(rp2_utils.verify(V1 / "mirror", workers=1).absent) == 2


def test_a_training_checkpoint_continues_in_the_same_order():
    stored = json.loads((V1 / "training-stream.json").read_text())
    how = {"seed": 3, "epochs": None, "weights": {"en": 2, "it": 1}, "rank": 1, "world_size": 2}
    stream = rp2_utils.TrainingStream(**how, **OPTIONS)
    stream.load_state_dict(stored["state"])
    assert plain.ids(itertools.islice(stream, 12)) == stored["next"]


def test_a_datasets_stream_continues_at_the_same_row():
    stored = json.loads((V1 / "datasets-stream.json").read_text())
    stream = rp2_utils.load_dataset(streaming=True, split="train", **OPTIONS)
    stream.load_state_dict(stream.state_dict() | {"examples_iterable": stored["state"]})
    assert plain.ids(itertools.islice(stream, 12)) == stored["next"]
