"""From options to the shards that they select, computed or listed."""

import logging
from collections.abc import Iterator

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import LANGUAGES, PUBLIC_HOST, SNAPSHOTS, Shard
from rp2_utils.errors import UsageError, without_secrets
from rp2_utils.options.parsed import Options
from rp2_utils.selecting.held import Holdings, missing_selectors
from rp2_utils.selecting.listings import listed_shards, sample_shards
from rp2_utils.storage.source import Source, Store

log = logging.getLogger("rp2_utils")


def refuse_whole_corpus(options: Options) -> None:
    narrowed = any((options.snapshots, options.languages, options.shards, options.listing))
    narrowed = narrowed or options.name != "default" or options.partition not in (None, "all")
    if (options.source or PUBLIC_HOST).rstrip("/") == PUBLIC_HOST and not (narrowed or options.all):
        raise UsageError(
            "with no selector this is the whole corpus: 6.3 million shards, about 200 TB. Narrow "
            "it with --snapshots, --languages or --shards (`rp2 plan` shows sizes), or pass --all."
        )


def select(options: Options, source: Source | None, token: str | bool | None = None) -> Selection:
    """With no source, or one that cannot be listed, the selection is computed."""
    wanted, where = options.selector(), f"config {options.name}"
    if options.listing or options.name == "sample":
        shards: Iterator[Shard] | None = None
        if options.listing:
            shards = listed_shards(options.listing, options)
            where = f"the listing {without_secrets(options.listing)}"
        if options.name == "sample":
            sample = sample_shards(options, source, token)
            shards = iter(sample) if shards is None else filter(sample.__contains__, shards)
        selection = Selection.of(filter(wanted, shards or ()))
    elif isinstance(source, Store) and options.name == "default" and not options.shards:
        holdings = Holdings(source, options)
        selection, where = holdings.selection, source.label
        holdings.warn_of_unread()
    else:
        selection = grid_of(options)
        if isinstance(source, Store):
            _check_grid(source, options)
    hint = source.hint() if source and where == source.label and not selection else ""
    check_matched(selection, options, where, hint)
    return selection


def grid_of(options: Options) -> Selection:
    languages, snapshots = options.languages or LANGUAGES, options.snapshots or SNAPSHOTS
    return Selection.grid(languages, snapshots, options.buckets, options.numbers)


def _check_grid(store: Store, options: Options) -> None:
    if not (selectors := missing_selectors(store, options)):
        return
    cause = (
        f"shard numbers apply to every snapshot, language and partition that is not narrowed, and "
        f"{store.label} holds only some. Add {selectors}"
    )
    if options.on_error != "skip":
        raise UsageError(f"{cause}.")
    log.warning("%s, or the rest will be reported as skipped.", cause)


def check_matched(selection: Selection, options: Options, where: str, hint: str = "") -> None:
    """Refuse a snapshot or language that the user named, and that gives no shard."""
    for coordinate, named in (("snapshot", options.snapshots), ("language", options.languages)):
        found = selection.count_by(coordinate)
        if unmatched := [name for name in named if name not in found]:
            raise UsageError(
                f"{where} has no shard of {coordinate} {', '.join(unmatched)} that the other "
                f"selectors allow.{hint} Change the selectors, or the source."
            )
    if not selection:
        raise UsageError(
            f"{where} has no shard that the selectors allow.{hint} Change them, or the source."
        )
