"""The names of the columns in the two layouts, upstream and typed."""

from collections.abc import Collection

from rp2_utils.corpus.shard import COMPONENT_COLUMNS
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS

DOCUMENT_FIELDS = (
    "raw_content",
    "url",
    "title",
    "source_domain",
    "date_download",
    "digest",
    "length",
    "nlines",
    "cc_segment",
    "original_nlines",
    "original_length",
    "line_ids",
    "language",
    "language_score",
    "perplexity",
    "bucket",
)
UPSTREAM = ("raw_content", "doc_id", "meta", "quality_signals")
TYPED = ("doc_id", *DOCUMENT_FIELDS, *DOCUMENT_SIGNALS, "is_duplicate")
# `raw_content` under the name that trainers look for, in either layout. A user's step may give a
# column of its own this name. The name then means that column, and never the document's text.
TEXT_ALIAS = "text"
# Every other column that a user can ask of a mirror.
ALL_COLUMNS = tuple(
    name for name in dict.fromkeys([*TYPED, *COMPONENT_COLUMNS, "meta"]) if not name.startswith("_")
)
# These always have a value. The others can be null.
NEVER_NULL = (*UPSTREAM, TEXT_ALIAS, "url", "digest")
# The document's fields that `meta` holds.
META_FIELDS = ("url", "language", "source_domain", "date_download", "digest")
TEXT, CLUSTER_SIZE, INPUT_IDS = "raw_content", "cluster_size", "input_ids"
# For the package's own use: a document's row number in its shard.
ROW = "_row"
# Also for its own use: the URL and digest that a token build lists beside a document's id.
LISTED_URL, LISTED_DIGEST = "_url", "_digest"
# The URL before any mask, to match rows by. Any source with `url` offers it. No output holds it.
REAL_URL = "_real_url"


def text_column(columns: Collection[str], added: Collection[str]) -> str | None:
    """The one of `columns` that has the documents' text, if any. Steps made the `added` ones."""
    names = (name for name in (TEXT, TEXT_ALIAS) if name in columns and name not in added)
    return next(names, None)
