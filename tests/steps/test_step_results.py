"""Lists and other containers as the results of users' steps."""

import numpy as np
import pyarrow as pa
import pytest

import rp2_utils
from rp2_utils import Keep, StepError


def rows_under(step):
    return list(rp2_utils.TrainingStream(source="demo", languages="it", steps=step))


@pytest.mark.parametrize(
    "step",
    [
        Keep(lambda rows: [[False]] * len(rows), batched=True),
        Keep(lambda rows: pa.array([[False]] * len(rows)), batched=True),
        Keep(lambda row: [np.False_]),
        Keep(lambda row: [[False]]),
        Keep(lambda row: pa.array([False])),
        Keep(lambda row: [{"label": "spam"}]),
        Keep(lambda row: b"False"),
        Keep(lambda row: ValueError("spam")),
    ],
    ids=range(8),
)
def test_a_wrapped_verdict_does_not_pass_for_true(step):
    with pytest.raises(StepError, match="not true or false"):
        rows_under(step)


@pytest.mark.parametrize("found", [["a"], ["False"], [("a", "")], [0], b"a"], ids=repr)
def test_a_list_of_findings_is_true(found):
    assert rows_under(Keep(lambda row: found))
