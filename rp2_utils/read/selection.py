"""From the selectors to the shards that they name: computed, listed, or found in a mirror."""

import io
import logging
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rp2_utils.corpus.selection import Selection, parse_listing, read_listing
from rp2_utils.corpus.shard import (
    COMPONENTS,
    DOCUMENTS,
    LANGUAGES,
    PUBLIC_HOST,
    SIGNALS,
    SNAPSHOTS,
    Shard,
    shard_of_file,
)
from rp2_utils.corpus.signals import FIELD_SIGNALS, LIST_SIGNALS, NOT_COMPUTED
from rp2_utils.corpus.versions import cache_folder
from rp2_utils.errors import (
    AccessError,
    MissingFileError,
    StorageError,
    TransferError,
    UsageError,
    without_secrets,
)
from rp2_utils.options.declared import PARTITIONS
from rp2_utils.options.parsed import Options
from rp2_utils.storage.damage import local_copy
from rp2_utils.storage.download_requests import download_requests, withdrawn_shards
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import locate, scheme_of, source_of
from rp2_utils.storage.manifests import has_manifest
from rp2_utils.storage.source import Source, Store

SAMPLE_LIST = "sample_listings.txt"


def listed_shards(listing: str, options: Options) -> Iterator[Shard]:
    if not scheme_of(listing):
        yield from read_listing(Path(listing))
        return
    address, mark, query = listing.partition("?")
    folder, _, name = address.rpartition("/")
    source = locate(f"{folder}{mark}{query}", options)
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
        data = fetch_bytes(source_of(replace(options, source=None), token), SAMPLE_LIST)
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
    return replace(Folder.at(cache_folder()), temporary=".")


def _parsed(data: bytes) -> Selection:
    if not (selection := Selection.of(parse_listing(io.BytesIO(data), SAMPLE_LIST))):
        raise UsageError(f"{SAMPLE_LIST} names no shard. Fetch it again from the Hub.")
    return selection


log = logging.getLogger("rp2_utils")
_LIKE_A_SHARD = re.compile(r"(?:^|/)(?!\.)[^/]*?[a-z]{2}[_-](?:head|middle|tail)(?=[^/]*$)")
_EXAMPLES = 5


class Holdings:
    """The selected shards of which a store has any file, or which a download was asked for.

    A shard whose documents were withdrawn is left out, whichever of its other files came.
    """

    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options = store, options
        # Each file that looks like a shard's but has another name, with the right name if known.
        self.unread: dict[str, str | None] = {}
        self.selection = Selection.of(filter(options.selector(), self._shards()))

    def _shards(self) -> Iterator[Shard]:
        withdrawn = withdrawn_shards(self._store)
        for component in COMPONENTS:
            for snapshot in self._options.snapshots or ("",):
                for path in self._store.walk(f"{component}/{snapshot}".rstrip("/")):
                    if (shard := shard_of_file(path)) is None:
                        self._note_stray(component, path)
                    elif component == DOCUMENTS or shard not in withdrawn:
                        yield shard
        for request in download_requests(self._store).values():
            yield from (shard for shard in request.selection if shard not in withdrawn)

    def _note_stray(self, component: str, path: str) -> None:
        if match := _LIKE_A_SHARD.search(path.lower()):
            meant = Shard.named(path.lower()[: match.end()])
            if meant is None or self._options.selector()(meant):
                self.unread[path] = meant.path(component) if meant else None

    def warn_of_unread(self) -> None:
        if paths := list(self.unread):
            log.warning(
                "%s has %d file(s) that look like shards, but are not named as on the host, and "
                "are not read: %s. Restore their names and compression. `rp2 verify` lists all.",
                *(self._store.label, len(paths), ", ".join(paths[:_EXAMPLES])),
            )


def missing_selectors(store: Store, options: Options) -> str:
    """The flags that would narrow a computed selection to what the store has, if any are lacking.

    Only the first selected number of each snapshot is looked at, since a full listing can be long.
    """
    if options.snapshots and options.languages and options.partition:
        return ""
    number = min(options.numbers, default=0)
    try:
        shards = [
            shard
            for snapshot in options.snapshots or SNAPSHOTS
            for path in store.walk(f"{DOCUMENTS}/{snapshot}/{number:04d}")
            if (shard := shard_of_file(path)) and options.selector()(shard)
        ]
    except AccessError:  # a bucket may allow reading, and no listing
        return ""
    snapshots = [name for name in SNAPSHOTS if any(one.snapshot == name for one in shards)]
    languages = [name for name in LANGUAGES if any(one.language == name for one in shards)]
    buckets = {shard.bucket for shard in shards}
    flags = []
    if not options.snapshots and 0 < len(snapshots) < len(SNAPSHOTS):
        flags.append(f"--snapshots {','.join(snapshots)}")
    if not options.languages and 0 < len(languages) < len(LANGUAGES):
        flags.append(f"--languages {','.join(languages)}")
    if not options.partition and buckets < set(options.buckets):
        flags += [f"--partition {name}" for name, of in PARTITIONS.items() if set(of) == buckets]
    return " ".join(flags)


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
            log.warning(
                "Tail shards have documents only, so %s uses partition head_middle.", demands.job
            )
            options = replace(options, partition="head_middle")
        elif "tail" in PARTITIONS[options.partition] and (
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
