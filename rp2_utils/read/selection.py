"""From the selectors to the shards that they name: computed, listed, or found in a mirror."""

import io
import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rp2_utils.cache_folder import cache_folder
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.published_duplicates import loss_to_unselected_copies
from rp2_utils.corpus.selection import Selection, parse_listing, read_listing
from rp2_utils.corpus.shard import (
    DOCUMENTS,
    LANGUAGES,
    PUBLIC_HOST,
    SIGNALS,
    SNAPSHOTS,
    Shard,
)
from rp2_utils.corpus.signals import FIELD_SIGNALS, LIST_SIGNALS, NOT_COMPUTED
from rp2_utils.errors import (
    AccessError,
    MissingFileError,
    StorageError,
    TransferError,
    UsageError,
    without_secrets,
)
from rp2_utils.options.declared import PARTITIONS
from rp2_utils.options.groups import Network
from rp2_utils.options.parsed import Options
from rp2_utils.read.holdings import FEW_NUMBERS, Holdings, holds_tail, missing_selectors
from rp2_utils.reports import tell
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import locate, scheme_of, source_of
from rp2_utils.storage.manifests import has_manifest
from rp2_utils.storage.source import Source, Store

SAMPLE_LIST = "sample_listings.txt"
GROWING_BY_LISTING = (
    "To add to a pool whose finished snapshots have left the source, name all its shards and the "
    "new ones with --listing."
)
log = logging.getLogger("rp2_utils")


def listed_shards(listing: str, network: Network) -> Iterator[Shard]:
    if not scheme_of(listing):
        yield from read_listing(Path(listing))
        return
    address, mark, query = listing.partition("?")
    folder, _, name = address.rpartition("/")
    source = locate(f"{folder}{mark}{query}", network)
    try:
        file = local_copy(source, name)
    except MissingFileError as error:
        raise UsageError(f"listing {error}. Check the URL.") from None
    with file:
        file.seek(0)
        yield from parse_listing(file, f"{source.label}/{name}")


def sample_shards(options: Options, source: Source | None, token: str | bool | None) -> Selection:
    """From the source's own copy of the list, or else from our cache, or else from the Hub."""
    if source and options.source:
        with suppress(MissingFileError):
            return _parsed(fetch_bytes(source, SAMPLE_LIST))
    with suppress(MissingFileError, UsageError):
        return _parsed(fetch_bytes(_cache(), SAMPLE_LIST))
    try:
        data = fetch_bytes(
            source_of(replace(options, source=None).chosen_source, token), SAMPLE_LIST
        )
        selection = _parsed(data)
    except (MissingFileError, UsageError) as error:
        cure = "Check HF_ENDPOINT, or use sample-10B."
        raise TransferError(
            f"the Hub gave no usable list of the sample ({error}). {cure}"
        ) from None
    with suppress(StorageError):  # without a cache, the next run asks the Hub again
        put_bytes(_cache(), SAMPLE_LIST, data)
    return selection


def forget_sample_list() -> None:
    _cache().delete(SAMPLE_LIST)


def _cache() -> Folder:
    return Folder.without_records(cache_folder())


def _parsed(data: bytes) -> Selection:
    if not (selection := Selection.of(parse_listing(io.BytesIO(data), SAMPLE_LIST))):
        raise UsageError(f"{SAMPLE_LIST} names no shard. Fetch it again from the Hub.")
    return selection


@dataclass(frozen=True)
class Demands:
    """What a job needs of its shards, which decides whether it can take those of tail."""

    job: str = "a filter"
    # A component that the job cannot do without.
    component: str | None = None
    # The signals that its recipes judge. None if it has no recipe.
    signals: frozenset[str] | None = None
    default_partition: str | None = None
    # The token for the Hub, where the list of the sample may have to be fetched.
    token: str | bool | None = None

    def has_rules_that_tail_cannot_serve(self, options: Options) -> bool:
        """Tail has only the signals that are fields of its documents, and those computed."""
        return not (options.compute or (self.signals or set()) <= FIELD_SIGNALS.keys())


def compute_cure(mode: str, signals: Collection[str], options: Options) -> str:
    """What to pass so that these signals are computed. Empty if one of them cannot be."""
    if any(name in NOT_COMPUTED for name in signals):
        return ""
    cure = f'pass compute="{mode}" (--compute {mode})'
    needs_lists = any(name in LIST_SIGNALS for name in signals) and not options.word_lists
    if needs_lists and "word_lists" in options.accepted:
        cure += " with word_lists=FOLDER (--word-lists)"
    return cure


def tail_refusal(
    subject: str, options: Options, demands: Demands, has_others: bool, has_text: bool = True
) -> UsageError:
    """`has_others` says whether any shard is left without those of tail."""
    cures = [compute_cure("missing", demands.signals or (), options)] if has_text else []
    if has_others and "partition" in options.accepted:
        cures.append('pass partition="head_middle" (--partition head_middle)')
    cure = ", or ".join(filter(None, cures)) or "leave out the filter"
    return UsageError(f"{subject} have no quality signals or minhash files. To go on, {cure}.")


def select_in_host_layout(
    options: Options, source: Source | None, demands: Demands
) -> tuple[Options, Selection]:
    """The options with the partition that applies, and their shards. Tail is left out by default
    where the job needs files that it lacks.
    """
    options = replace(options, partition=options.partition or demands.default_partition)
    if demands.component or demands.signals is not None:
        is_for_rules = demands.signals is not None and demands.component in (None, SIGNALS)
        if options.partition is None:
            options = replace(options, partition="head_middle")
            selection, has_tail = _select(options, source, demands.token)
            if has_tail():
                notice = "Tail shards have documents only, so %s uses partition head_middle."
                log.warning(notice, demands.job)
            return options, selection
        if "tail" in PARTITIONS[options.partition] and (
            demands.has_rules_that_tail_cannot_serve(options)
            if is_for_rules
            else not options.compute
        ):
            subject = f"{demands.job} cannot use partition {options.partition}: tail shards"
            raise tail_refusal(subject, options, demands, _has_head_or_middle(options, source))
    return options, select(options, source, demands.token)


def _has_head_or_middle(options: Options, source: Source | None) -> bool:
    if options.name == "sample":  # it has, and to ask would fetch its list
        return True
    try:
        select(replace(options, partition="head_middle"), source)
    except UsageError:
        return False
    return True


def tell_of_published_dedupe(options: Options, selection: Selection) -> None:
    # The demo's lists were made from the demo alone, so its newest snapshot has their other copies.
    is_demo = (options.source or "").lower() == "demo"
    if options.dedupe is not True or (is_demo and SNAPSHOTS[-1] in selection.count_by("snapshot")):
        return
    if loss := loss_to_unselected_copies(selection):
        tell("%s", loss)


def refuse_export(source: Source | None, job: str) -> None:
    if source and has_manifest(source):
        raise UsageError(
            f"{source.label} is an export, and {job} needs the host's own files. "
            "Give the source that the export was made from."
        )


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
    return _select(options, source, token)[0]


def select_to_verify(options: Options, mirror: Source) -> Selection:
    """Every number of a range is expected, which is how to find shards that are wholly absent."""
    options = replace(options, in_ranges=options.in_ranges.difference(options.shards))
    if options.listing or options.name == "sample" or not isinstance(mirror, Store):
        return select(options, mirror)
    if _names_numbers(options):
        return _grid_in_store(options, mirror, _holdings_for(options, mirror))
    holdings = Holdings(mirror, options)  # its misnamed files are for the report, not a refusal
    if not holdings.unread:
        hint = "" if holdings.selection else mirror.hint()
        check_matched(holdings.selection, options, mirror.label, hint)
    return holdings.selection


def _select(
    options: Options, source: Source | None, token: str | bool | None
) -> tuple[Selection, Callable[[], bool]]:
    """The selection, and a test of whether partition "all" would give it tail shards."""
    any_partition, where = replace(options, partition="all"), f"config {options.name}"
    if options.listing or options.name == "sample":
        found = _named_shards(any_partition, source, token)
        if options.listing:
            where = f"the listing {without_secrets(options.listing)}"
    elif not isinstance(source, Store):
        found = grid_of(any_partition)
    elif (holdings := _holdings_for(any_partition, source)) and _takes_holdings(options):
        found, where = holdings.for_job(options), source.label
    else:
        if isinstance(source, Folder) and len(options.numbers) <= FEW_NUMBERS:
            (holdings or Holdings(source, options)).for_job(options)  # it refuses misnamed files
        return _grid_in_store(options, source, holdings), partial(holds_tail, source, options)
    selection = found.in_buckets(options.buckets)
    hint = source.hint() if source and where == source.label and not selection else ""
    if options.within and selection and source and where == source.label:
        hint = f" {GROWING_BY_LISTING}"
    check_matched(selection, options, where, hint)
    if source and where == source.label:
        selection = _checked_numbers(selection, options, where)
    return selection, lambda: "tail" in found.count_by("bucket")


def _named_shards(options: Options, source: Source | None, token: str | bool | None) -> Selection:
    """Those that the listing and the sample's own list name, and that the selectors allow."""
    shards = listed_shards(options.listing, options.network) if options.listing else None
    if options.name == "sample":
        sample = sample_shards(options, source, token)
        shards = iter(sample) if shards is None else filter(sample.__contains__, shards)
    return Selection.of(filter(options.selector(), shards or ()))


def _names_numbers(options: Options) -> bool:
    return bool(options.shards) or options.name != "default"


def _takes_holdings(options: Options) -> bool:
    """Whether a mirror gives what it has. Numbers that are all named singly must all be there."""
    return not _names_numbers(options) or not options.in_ranges.isdisjoint(options.shards)


def _holdings_for(options: Options, store: Store) -> Holdings | None:
    """None if the selection does not depend on them."""
    if not _names_numbers(options):
        return Holdings(store, options)
    with suppress(AccessError):  # a bucket may allow reading, and no listing
        return Holdings(store, options) if options.in_ranges else None
    return None


def _grid_in_store(options: Options, store: Store, holdings: Holdings | None) -> Selection:
    """The named numbers of every selected snapshot, but for those of a range that it lacks."""
    narrowed = options
    if holdings and (held := holdings.selection.count_by("snapshot")):
        lacking = options.in_ranges - held.keys()
        snapshots = tuple(name for name in options.snapshots if name not in lacking)
        narrowed = replace(options, snapshots=snapshots)
    _check_grid(store, narrowed)
    selection = grid_of(narrowed)
    check_matched(selection, options, store.label if selection else f"config {options.name}")
    return selection


def _checked_numbers(selection: Selection, options: Options, where: str) -> Selection:
    """Refuse a number that was named singly and is not there, and tell what a range lacks."""
    if not options.shards:
        return selection
    held = {number for first, length in selection.runs for number in _numbers_in(first, length)}
    if unmatched := sorted(set(options.numbers) - held - options.in_ranges):
        raise UsageError(
            f"{where} has no shard of number {unmatched[0]} that the other selectors allow. "
            "Change the selectors, or the source."
        )
    asked = selection.with_numbers(options.numbers)
    # A mirror has nothing of a shard whose documents the host lacks, and is no less whole for that.
    listed = Index.in_force().gaps(asked, DOCUMENTS)
    if lacking := len(asked) - len(selection) - sum(one not in selection for one in listed):
        example = next(one for one in asked if one not in selection and one not in listed)
        tell(
            "%s lacks %d of the %d shards in the range of numbers, such as %s. They are left out.",
            *(where, lacking, len(asked), example.tag),
        )
        return selection
    return asked


def _numbers_in(first: int, length: int) -> range:
    return range(start := Shard.at(first).number, start + length)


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
    """Refuse a snapshot or language that the user named, and that gives no shard.

    A range needs only some of its snapshots.
    """
    for coordinate, named in (("snapshot", options.snapshots), ("language", options.languages)):
        found = selection.count_by(coordinate)
        unmatched = [name for name in named if name not in (*found, *options.in_ranges)]
        if unmatched and (selection or not options.in_ranges):  # or else a range may be the cause
            raise UsageError(
                f"{where} has no shard of {coordinate} {', '.join(unmatched)} that the other "
                f"selectors allow.{hint} Change the selectors, or the source."
            )
    if not selection:
        raise UsageError(
            f"{where} has no shard that the selectors allow.{hint} Change them, or the source."
        )
    if len(held := selection.count_by("snapshot")) < len(options.snapshots):
        shown = sorted(held)
        tell(
            "%s has %d of the %d snapshots in the range: %s. The others are left out.",
            *(where, len(held), len(options.snapshots)),
            ", ".join(shown if len(shown) <= 6 else [*shown[:3], "...", *shown[-2:]]),
        )
