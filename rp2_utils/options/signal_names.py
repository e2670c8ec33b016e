"""Signals as users name them, in recipes and in `bounds`."""

import re
from collections.abc import Mapping

from rp2_utils.corpus.signals import FIELD_SIGNALS, SPELLINGS
from rp2_utils.options.values import share, unknown, words


def signal_named(word: str) -> str:
    """The signal's full name. The `rps_doc_`, `rps_lines_` and `ccnet_` prefixes are optional."""
    if f"ccnet_{(word := word.strip().lower())}" in FIELD_SIGNALS:
        return f"ccnet_{word}"
    if word not in SPELLINGS:
        raise unknown(word, SPELLINGS)
    return SPELLINGS[word]


def quantile_bounds(value: object) -> tuple[tuple[str, float | None, float | None], ...]:
    """Parse "signal=low:high" items, or a mapping of signals to pairs. An end may be left open."""
    if isinstance(value, Mapping):
        value = [
            f"{name}={':'.join('' if end is None else str(end) for end in ends)}"
            for name, ends in value.items()
        ]
    bounds = {}
    for word in words(value):
        match = re.fullmatch(r"(\w+)=(.*?)\.\.(.*)", word)
        if not match or not any(match.group(2, 3)):
            raise ValueError(f"cannot read {word!r}. Write word_count=0.05:0.95, or =:0.95.")
        low, high = (share(end) if end else None for end in match.group(2, 3))
        if low is not None and high is not None and low > high:
            raise ValueError(f"the bounds of {match[1]} run backwards. Put the lower one first.")
        bounds[signal_named(match[1])] = (low, high)
    return tuple((signal, *ends) for signal, ends in bounds.items())
