"""Lists and other containers as the results of users' steps."""

from collections import deque

import numpy as np
import pyarrow as pa
import pytest

import rp2_utils
from rp2_utils import Annotate, Keep, StepError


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


@pytest.mark.parametrize(
    "make",
    [lambda: range(2), {1: 0, 2: 1}.values, lambda: deque([0, 1]), lambda: iter([0, 1])],
    ids=["range", "values", "deque", "iterator"],
)
def test_any_iterable_of_items_fills_a_list_column(make):
    rows = rows_under(Annotate(lambda row: make(), name="n", type="list:int64"))
    assert {tuple(row["n"]) for row in rows} == {(0, 1)}


@pytest.mark.parametrize(
    "make",
    [lambda: b"ab", lambda: 3, lambda: iter([1.5]), lambda: iter([2**70]), lambda: map(len, [1])],
    ids=["bytes", "number", "fraction", "too large", "failing"],
)
def test_what_a_list_column_cannot_hold_is_an_error(make):
    with pytest.raises(StepError, match="not of type list:int64"):
        rows_under(Annotate(lambda row: make(), name="n", type="list:int64"))
