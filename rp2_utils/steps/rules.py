"""A recipe's rules, evaluated a column at a time."""

from collections.abc import Sequence

import numpy as np

from rp2_utils.filters.recipe import Rule
from rp2_utils.read.arrays import Floats, Mask
from rp2_utils.read.scores import ColumnScores, LineScores, Scores
from rp2_utils.storage.damage import Damage


def value_of(rule: Rule, scores: Scores | ColumnScores) -> Floats:
    if rule.aggregate:
        values = scores.of_lines(rule.signal).aggregate(rule.aggregate)
    else:
        values = scores.of_documents(rule.signal)
    if rule.per:
        divisors = scores.of_documents(rule.per)
        values = values / np.where(divisors == 0, np.nan, divisors)
    return values


def passes(rule: Rule, values: Floats) -> Mask:
    null = np.isnan(values)
    if rule.null == "require":
        return null
    low = -np.inf if rule.min is None else rule.min
    high = np.inf if rule.max is None else rule.max
    return (values >= low) & (values <= high) | (null & (rule.null == "keep"))


def kept_lines(rules: Sequence[Rule], scores: Scores | ColumnScores) -> LineScores:
    """1 for each line that passes every line rule, and 0 for the others."""
    signals = [scores.of_lines(rule.signal) for rule in rules]
    # An empty text has no lines, though one signal gives it a null span.
    counts = np.min([np.diff(signal.offsets) for signal in signals], axis=0)
    offsets = np.concatenate([[0], np.cumsum(counts)])
    keep = np.ones(offsets[-1], bool)
    for rule, signal in zip(rules, signals, strict=True):
        lengths = np.diff(signal.offsets)
        if ((lengths != counts) & (counts > 0)).any():
            raise Damage(
                "its line signals differ in their number of lines", scores.path, final=True
            )
        keep &= passes(rule, signal.scores[np.repeat(counts > 0, lengths)])
    return LineScores(keep.astype(float), offsets, counts > 0)
