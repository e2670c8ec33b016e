"""Whether a shard's signals are those of its documents. They repeat each one's URL and length."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import SIGNALS, Shard
from rp2_utils.read import arrays, compiled
from rp2_utils.read.arrays import Floats, Ints
from rp2_utils.read.documents import Documents, disagreement
from rp2_utils.read.json_lines import JsonValues
from rp2_utils.read.scores import JsonScores
from rp2_utils.read.signals import strings_in

_URL, _LENGTH = "url", "ccnet_length"
# The fields of the signals that are compared.
COMPARED = (_URL, _LENGTH)


def check_agreement(rows: Ints, documents: Documents, signals: JsonValues, shard: Shard) -> None:
    """`DocumentFacts.check`, spared for the rows that the compiled path finds to agree."""
    if written := documents.as_json(("url", "length")):
        places = np.flatnonzero(~compiled.agreeing(written, signals.only(COMPARED)))
        if not len(places):
            return
        rows, documents, signals = rows[places], documents.take(places), signals[places]
    DocumentFacts.of(rows, documents).check(signals, shard)


@dataclass(frozen=True)
class DocumentFacts:
    """What the signals repeat of some documents."""

    rows: Ints
    urls: pa.Array
    lengths: Floats  # from the field `length`, and NaN where that is null
    # Counts the characters of the texts at some places. That is slow, and seldom needed.
    count_characters: Callable[[Ints], Ints]

    @classmethod
    def of(cls, rows: Ints, documents: Documents) -> Self:
        def count_characters(places: Ints) -> Ints:
            return arrays.character_counts(documents.take(places).column(TEXT))

        lengths = arrays.as_floats(documents.column("length"), np.int64)
        return cls(rows, documents.column("url"), lengths, count_characters)

    def take(self, places: Ints) -> "DocumentFacts":
        return DocumentFacts(
            self.rows[places],
            self.urls.take(arrays.numbers(places)),
            self.lengths[places],
            lambda chosen: self.count_characters(places[chosen]),
        )

    def check(self, signals: JsonValues, shard: Shard) -> None:
        """Raises Damage. `signals` has a row for each document, and a null says nothing of it."""
        if (place := self._with_other_url(signals)) is not None:
            raise disagreement(shard, SIGNALS, f"row {self.rows[place]} has another URL")
        if (place := self._with_other_length(signals)) is not None:
            raise disagreement(shard, SIGNALS, f"row {self.rows[place]} has another length")

    def _with_other_url(self, signals: JsonValues) -> int | None:
        """The query is left out of it, since a copy's owner may have cleaned or marked that."""
        if (urls := strings_in(signals, _URL)).equals(self.urls):
            return None
        pairs = enumerate(zip(self.urls.to_pylist(), urls.to_pylist(), strict=True))
        for place, (own, other) in pairs:
            if other is not None and own.partition("?")[0] != other.partition("?")[0]:
                return place
        return None

    def _with_other_length(self, signals: JsonValues) -> int | None:
        scores = JsonScores(np.ones(len(signals), bool), "", signals)
        lengths = scores.of_documents(_LENGTH)
        if not len(places := np.flatnonzero(~np.isnan(lengths) & (lengths != self.lengths))):
            return None
        # The field may be wrong or absent, where the signals still span the text itself.
        spanned = scores.of_documents(_LENGTH, "end")[places]
        wrong = places[spanned != self.count_characters(places)]
        return int(wrong[0]) if len(wrong) else None
