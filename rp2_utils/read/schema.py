"""The Arrow type of every column. Types are fixed, never inferred."""

from functools import lru_cache

import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS

_TYPES = {
    **dict.fromkeys(("length", "nlines", "original_nlines", "original_length"), pa.int64()),
    **dict.fromkeys((ROW, CLUSTER_SIZE), pa.int64()),
    **dict.fromkeys(("language_score", "perplexity", *DOCUMENT_SIGNALS), pa.float64()),
    **dict.fromkeys(LINE_SIGNALS, pa.list_(pa.float64())),
    "line_ids": pa.list_(pa.int64()),
    "is_duplicate": pa.bool_(),
}


def type_of(column: str) -> pa.DataType:
    return _TYPES.get(column, pa.string())


@lru_cache(maxsize=16)
def schema_of(columns: tuple[str, ...]) -> pa.Schema:
    return pa.schema([(column, type_of(column)) for column in columns])
