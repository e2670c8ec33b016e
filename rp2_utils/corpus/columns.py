"""The columns of each layout."""

from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS, SPELLINGS
from rp2_utils.corpus.values import unknown
from rp2_utils.errors import UsageError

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
CLUSTER_SIZE = "cluster_size"
# For the package's own use: a document's row number in its shard.
ROW = "_row"


def choose_columns(layout: str, asked: tuple[str, ...], extra: tuple[str, ...]) -> tuple[str, ...]:
    """The columns in the order asked. `extra` are those that only this job can add."""
    default = UPSTREAM if layout == "upstream" else TYPED
    groups = {"default": default, "lines": LINE_SIGNALS}
    typed = (*TYPED, *LINE_SIGNALS, "meta", "quality_signals", *extra)
    valid = (*UPSTREAM, *extra) if layout == "upstream" else typed
    chosen = [
        column
        for word in asked or ("default",)
        for column in groups.get(word, (SPELLINGS.get(word, word),))
    ]
    for column in chosen:
        if column not in typed:
            raise UsageError(f"columns: {unknown(column, valid)}")
        if column not in valid:
            raise UsageError(
                f"columns: {column} is not in the upstream layout ({', '.join(UPSTREAM)}). "
                'Pass layout="typed" (--layout typed).'
            )
    return tuple(dict.fromkeys(chosen))
