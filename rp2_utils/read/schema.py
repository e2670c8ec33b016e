"""The Arrow type of every column. Types are fixed, never inferred."""

from collections.abc import Iterable, Mapping

import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.shard import COMPONENT_COLUMNS

_TYPE_NAMES = {
    **dict.fromkeys(("length", "nlines", "original_nlines", "original_length"), "int64"),
    **dict.fromkeys((ROW, CLUSTER_SIZE), "int64"),
    **dict.fromkeys(("language_score", "perplexity"), "float64"),
    "line_ids": "list:int64",
    **COMPONENT_COLUMNS,
}


def type_named(name: str) -> pa.DataType:
    """Raises ValueError for a name that Arrow does not know."""
    item = pa.type_for_alias(name.removeprefix("list:"))
    return pa.list_(item) if name.startswith("list:") else item


def type_of(column: str) -> pa.DataType:
    return type_named(_TYPE_NAMES.get(column, "string"))


def schema_of(columns: Iterable[str], added: Mapping[str, str] | None = None) -> pa.Schema:
    """`added` has the type names of columns that are not the corpus's own."""
    added = added or {}
    return pa.schema(
        [(name, type_named(added[name]) if name in added else type_of(name)) for name in columns]
    )
