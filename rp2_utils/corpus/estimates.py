"""Estimates of a selection's size, from the totals that Together published for the corpus.

They use the corpus's averages, and a single snapshot can be far from those.
"""

from collections import Counter
from collections.abc import Iterable

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import (
    DOCUMENTS,
    DUPLICATES,
    MINHASH,
    NUMBERS,
    SIGNALS,
    SNAPSHOTS,
    Shard,
)

# Billions of documents and trillions of tokens, in head and middle together.
_RAW = {"en": (24.5, 37.0), "de": (2.7, 4.1), "fr": (2.2, 3.7), "es": (2.3, 3.9), "it": (1.2, 1.9)}
_DEDUPED = {
    "en": (14.5, 20.5),
    "de": (1.9, 3.0),
    "fr": (1.6, 2.7),
    "es": (1.8, 2.8),
    "it": (0.9, 1.5),
}
# The same for tail (Weber et al. 2024). We divide it among the languages as head and middle are.
_TAIL = (80.5, 73.0)
_DOCUMENT_COUNT, _TOKEN_COUNT = 0, 1  # the places in each of the pairs above
LISTED_AS_DUPLICATES = 1 - (
    sum(row[_DOCUMENT_COUNT] for row in _DEDUPED.values())
    / sum(row[_DOCUMENT_COUNT] for row in _RAW.values())
)
_BYTES = {DOCUMENTS: 170e12, SIGNALS: 28e12, DUPLICATES: 260e9, MINHASH: 62e12}
# A rule of thumb, and no published figure.
_TEXT_BYTES_A_TOKEN = 4
_SHARDS_PER_BUCKET = len(SNAPSHOTS) * NUMBERS

# Numbers of shards, by language and by whether they are tail.
Counts = Counter[tuple[str, bool]]


def counts_of(selection: Selection, rank: int = 0, world_size: int = 1) -> Counts:
    """How many shards there are, or how many a rank has that takes every `world_size`th."""
    counts: Counts = Counter()
    position = 0
    for first, length in selection.runs:
        shard, own = Shard.at(first), range((rank - position) % world_size, length, world_size)
        counts[shard.language, shard.is_tail] += len(own)
        position += length
    return counts


def example_of(language: str, is_tail: bool) -> Shard:
    """A shard that has the same components as all others of its kind."""
    return Shard(language, SNAPSHOTS[0], "tail" if is_tail else "head", 0)


def text_bytes(counts: Counts, deduped: bool) -> float:
    return _TEXT_BYTES_A_TOKEN * documents_and_tokens(counts, deduped)[1]


def documents_and_tokens(counts: Counts, deduped: bool) -> tuple[float, float]:
    table = _DEDUPED if deduped else _RAW
    return 1e9 * _total(counts, _DOCUMENT_COUNT, table), 1e12 * _total(counts, _TOKEN_COUNT, table)


def bytes_of(component: str, counts: Counts) -> float:
    """The size of these shards' files of one component.

    Text and signals grow with the number of tokens, and the other files with that of documents.
    """
    column = _TOKEN_COUNT if component in (DOCUMENTS, SIGNALS) else _DOCUMENT_COUNT
    whole = sum(row[column] for row in _RAW.values())
    if component == DOCUMENTS:
        whole += _TAIL[column]
    return _BYTES.get(component, 0) * _total(counts, column, _RAW) / whole


def bytes_of_files(components: Iterable[str], counts: Counts) -> float:
    """The size of those files of these components that such shards have."""
    return sum(
        bytes_of(name, Counts({kind: count}))
        for name in components
        for kind, count in counts.items()
        if example_of(*kind).has(name)
    )


def _total(counts: Counts, column: int, table: dict[str, tuple[float, float]]) -> float:
    raw = sum(row[column] for row in _RAW.values())
    return sum(
        count / _SHARDS_PER_BUCKET * _TAIL[column] * _RAW[language][column] / raw
        if tail
        else count / (2 * _SHARDS_PER_BUCKET) * table[language][column]
        for (language, tail), count in counts.items()
    )
