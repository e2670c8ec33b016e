"""From options to the shards that they select, computed or listed."""

import io
import logging
from collections.abc import Iterator
from dataclasses import replace

from rp2_utils.corpus.listing import parse_listing, read_listing
from rp2_utils.corpus.options import PARTITIONS, Options
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import (
    COMPONENTS,
    LANGUAGES,
    PUBLIC_HOST,
    SNAPSHOTS,
    Shard,
    shard_of_file,
)
from rp2_utils.errors import MissingFileError, TransferError, UsageError
from rp2_utils.transfer.asked import asked_of
from rp2_utils.transfer.fetch import fetch_bytes
from rp2_utils.transfer.locate import source_of
from rp2_utils.transfer.source import Source, Store

log = logging.getLogger("rp2_utils")


def without_tail(options: Options, job: str) -> Options:
    """For a job that needs signals or minhash files."""
    if options.partition is None:
        log.warning("Tail shards have documents only, so %s uses partition head_middle.", job)
        return replace(options, partition="head_middle")
    if "tail" in PARTITIONS[options.partition]:
        raise UsageError(
            f"{job} cannot use partition {options.partition}: tail shards have no quality signals "
            'or minhash files. Pass partition="head_middle" (--partition head_middle).'
        )
    return options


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
            shards, where = read_listing(options.listing), f"the listing {options.listing}"
        if options.name == "sample":
            sample = _sample(options, token)
            shards = iter(sample) if shards is None else filter(sample.__contains__, shards)
        selection = Selection.of(filter(wanted, shards or ()))
    elif isinstance(source, Store) and options.name == "default" and not options.shards:
        selection, where = Selection.of(filter(wanted, _held(source, options))), source.label
    else:
        languages, snapshots = options.languages or LANGUAGES, options.snapshots or SNAPSHOTS
        selection = Selection.grid(languages, snapshots, options.buckets, options.numbers)

    hint = source.hint() if source and where == source.label and not selection else ""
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
    return selection


def _held(store: Store, options: Options) -> Iterator[Shard]:
    for component in COMPONENTS:
        for snapshot in options.snapshots or ("",):
            paths = store.walk(f"{component}/{snapshot}".rstrip("/"))
            yield from filter(None, map(shard_of_file, paths))
    for asked in asked_of(store):
        yield from asked.selection


def _sample(options: Options, token: str | bool | None) -> Selection:
    hub, name = source_of(replace(options, source=None), token), "sample_listings.txt"
    try:
        return Selection.of(parse_listing(io.BytesIO(fetch_bytes(hub, name)), name))
    except (MissingFileError, UsageError) as error:
        cure = "Check HF_ENDPOINT, or use sample-10B."
        raise TransferError(
            f"the Hub gave no usable list of the sample ({error}). {cure}"
        ) from None
