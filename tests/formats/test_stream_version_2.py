"""What format 2 stored must open in every later release. Never regenerate the files in v2/."""

import itertools
import json
from pathlib import Path

import rp2_utils
from tests.support import plain


def test_a_training_checkpoint_continues_in_the_order_of_its_epoch():
    stored = json.loads((Path(__file__).parent / "v2/training-stream.json").read_text())
    stream = rp2_utils.TrainingStream(source="demo", columns="doc_id", epochs=None)
    stream.load_state_dict(stored["state"])
    assert plain.ids(itertools.islice(stream, 12)) == stored["next"]
