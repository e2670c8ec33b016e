"""Document ids, as the signals, duplicates and minhash files give them."""

import re
from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from rp2_utils.corpus.shard import DOCUMENTS, Shard
from rp2_utils.read.arrays import Ints
from rp2_utils.storage.damage import Damage

_NUMBER = r"(?:0|[1-9][0-9]{0,8})"


@lru_cache(maxsize=16)
def _pattern(prefix: str) -> re.Pattern[str]:
    return re.compile(rf"(?:{re.escape(prefix)}{_NUMBER}\n)*+")


@cache
def _numerals() -> list[str]:
    return [f"{row}\n" for row in range(40_000)]


def rows_of(ids: Sequence[str], shard: Shard, path: str) -> Ints:
    """The row numbers in the ids, which must all be this shard's."""
    prefix = shard.id_prefix
    text = "\n".join([*ids, ""])
    # Nearly always the rows simply follow one another.
    if (last := text[-12:-1].rpartition("/")[2]).isdecimal():
        start, stop = int(last) + 1 - len(ids), int(last) + 1
        numerals = _numerals()[max(start, 0) : stop]
        if len(numerals) == len(ids) and text == prefix + prefix.join(numerals):
            return np.arange(start, stop)
    if text.count("\n") != len(ids) or not _pattern(prefix).fullmatch(text):
        wrong = next(
            one for one in ids if "\n" in one or not _pattern(prefix).fullmatch(f"{one}\n")
        )
        raise Damage(f"holds an id of another shard ({wrong[:80]!r})", path)
    return np.fromstring(text.replace(prefix, ""), np.int64, sep="\n")


def disagreement(shard: Shard, component: str, cause: str, final: bool = False) -> Damage:
    """Either of the two files may be the wrong one."""
    documents = shard.path(DOCUMENTS)
    return Damage(
        f"does not match {documents}: {cause}", shard.path(component), documents, final=final
    )


def check_within(last_row: int, lines: int | None, shard: Shard, component: str) -> None:
    """`lines` is the length of the documents file, or None if that was not read."""
    if lines is not None and last_row >= lines:
        cause = f"the id of row {last_row} is past the last document, row {lines - 1}"
        raise disagreement(shard, component, cause)
