"""The notice that a job is about to fetch a great deal."""

from collections.abc import Callable
from functools import partial

from rp2_utils.corpus.estimates import Counts, counts_of
from rp2_utils.options.flags import flag_of
from rp2_utils.options.parsed import Options
from rp2_utils.read.reader import Reader
from rp2_utils.reports import advise
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import Source

LARGE_FETCH_BYTES = 100e9
_NARROWING = ("snapshots", "languages", "shards", "partition", "components")


def is_large_fetch(source: Source, size: float) -> bool:
    return size > LARGE_FETCH_BYTES and not isinstance(source, Folder)


def tell_of_fetch(source: Source, size: float, options: Options | None, note: str = "") -> None:
    """Say so if `size` bytes are a large fetch. With no `options`, nothing can narrow the job."""
    if is_large_fetch(source, size):
        who = "This rank" if options and (options.world_size or 1) > 1 else "This job"
        advise(
            "%s is about to fetch an estimated %s from %s%s.%s",
            *(who, _in_words(size), source.label, note, _ways_to_narrow(options)),
        )


def tell_of_reading(
    reader: Reader,
    counts: Counts | None = None,
    done: Callable[[], Counts] = Counts,
    note: str = "",
    fewest: Counts | None = None,
) -> None:
    """For these shards, or all that are selected. Only a large job looks at what is `done`.

    A build that must make up for what it drops gives `counts` for the case that it keeps a tenth,
    and `fewest` for the case that it keeps all.
    """
    counts = counts_of(reader.selection) if counts is None else counts
    size_of = partial(reader.origin.estimated_bytes, needs=reader.needs)
    if is_large_fetch(reader.source, size_of(counts)):
        finished = done()
        if fewest is not None and fewest != counts:
            least = _in_words(size_of(fewest - finished))
            note = f" if it keeps a tenth of what it reads, and {least} if it keeps all"
        tell_of_fetch(reader.source, size_of(counts - finished), reader.options, note)


def tell_of_stream(reader: Reader) -> None:
    """A stream may be left after a few rows, so only the cost of all of it is known."""
    size = reader.origin.estimated_bytes(counts_of(reader.selection), reader.needs)
    if is_large_fetch(reader.source, size) and not reader.options.rank:
        advise(
            "This stream fetches shards only as it is read. Each whole pass, by all ranks "
            "together, would fetch an estimated %s from %s.%s",
            *(_in_words(size), reader.source.label, _ways_to_narrow(reader.options)),
        )


def _in_words(size: float) -> str:
    return f"{size / 1e12:,.1f} TB" if size >= 1e12 else f"{size / 1e9:.0f} GB"


def _ways_to_narrow(options: Options | None) -> str:
    if not options:
        return ""
    budget = "rows" if options.rows or not options.tokenizer else "tokens"
    if not (names := [name for name in (budget, *_NARROWING) if name in options.accepted]):
        return ""
    *first, last = names
    flags = ", ".join(map(flag_of, names))
    return f" To fetch less, narrow it with {', '.join(first)} or {last} ({flags})."
