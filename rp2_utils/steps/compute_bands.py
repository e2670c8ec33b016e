"""`compute`, for near-dedupe: minhash bands for the rows that have none."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import BANDS, Shard, bands_column
from rp2_utils.read import arrays
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.selecting.scope import Scope

# The gap under which a published signature counts if computing it gives another.
DIFFERENT = "published_minhash_differs"
# Of each batch.
_ROWS_COMPARED = 2


class ComputeBands(Step):
    """The last step, so that it works only on rows that are kept. It uses their unedited text."""

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {}  # the step that computes signals gives the option's

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        for similarity in BANDS:
            if (name := bands_column(similarity)) in rows.needed:
                rows = rows.with_column(name, _completed(rows, name, similarity, tally))
        return rows


def _completed(rows: Rows, name: str, similarity: str, tally: Tally) -> pa.Array:
    from rp2_utils.text.minhash import bands_of, signatures_of
    from rp2_utils.text.words import words_of

    def computed(places: arrays.Ints) -> pa.Array:
        texts = rows.original_text().take(arrays.numbers(places))
        return bands_of(*signatures_of(words_of(texts)), similarity)

    published = (
        rows.column(name) if name in rows.built else pa.nulls(len(rows), pa.list_(pa.binary()))
    )
    is_published = arrays.is_valid(published)
    is_signed = is_published & (np.diff(arrays.as_numpy(published.offsets, np.int32)) > 0)
    if len(compared := np.flatnonzero(is_signed)[:_ROWS_COMPARED]):
        pairs = zip(computed(compared), published.take(arrays.numbers(compared)), strict=True)
        tally.gaps[DIFFERENT] += sum(ours.as_py() != theirs.as_py() for ours, theirs in pairs)
    if not len(lacking := np.flatnonzero(~is_published)):
        return published
    tally.details["computed"]["minhash"] += len(lacking)
    places = np.where(is_published, np.arange(len(rows)), len(rows) + np.cumsum(~is_published) - 1)
    return pa.concat_arrays([published, computed(lacking)]).take(arrays.numbers(places))


def steps_for(scope: Scope) -> Iterator[Step]:
    if scope.options.compute:
        yield ComputeBands()
