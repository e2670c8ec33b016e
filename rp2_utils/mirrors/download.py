"""`rp2 download` copies a selection into a folder, and `rp2 withdraw` takes a request back."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from rp2_utils.corpus.estimates import Counts, bytes_of_files, counts_of
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import COMPONENTS, DEFAULT_COMPONENTS, DOCUMENTS, Shard, shard_of_file
from rp2_utils.dest.place import Holds, open_place
from rp2_utils.dest.ranks import RankShare
from rp2_utils.errors import UsageError
from rp2_utils.mirrors.update import ShardFiles, update_mirror
from rp2_utils.options.parsed import Options
from rp2_utils.read.large_fetch import is_large_fetch, tell_of_fetch
from rp2_utils.read.selection import (
    SAMPLE_LIST,
    refuse_export,
    refuse_whole_corpus,
    sample_shards,
    select,
)
from rp2_utils.reports import DownloadReport, WithdrawReport, warn_of_failures
from rp2_utils.storage.download_requests import (
    DownloadRequest,
    download_requests,
    save_withdrawn,
    withdrawn_shards,
)
from rp2_utils.storage.fetch import put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import source_of, store_at
from rp2_utils.storage.source import Source
from rp2_utils.timing import timed

log = logging.getLogger("rp2_utils")


@timed
def download(dest: object, options: Options) -> DownloadReport:
    """Fetch the selected files that the mirror lacks, and record what was asked for."""
    refuse_whole_corpus(options)
    mirror = store_at(dest, options.network)
    if not isinstance(mirror, Folder):
        raise UsageError(
            f"{mirror.label}: download writes to a folder. Give one, then sync it to the bucket."
        )
    if open_place(mirror).holds in (Holds.EXPORT, Holds.BUILD):
        raise UsageError(
            f"{mirror.label} holds an export or a build, so it cannot be a mirror too. "
            "Give another DEST."
        )
    refuse_export(source := source_of(options.chosen_source), "download")
    selection, index, share = (
        select(options, source),
        Index.in_force(),
        RankShare.of(options.running),
    )
    components = options.components or DEFAULT_COMPONENTS
    expected = listed = 0

    def wanted() -> Iterator[ShardFiles]:
        nonlocal expected, listed
        for shard in share.shards(selection):
            names = index.expected(shard, components, source.holds)
            lost = {name for name in components if index.presumes_lost(shard, name)}
            expected += len(names)
            listed += len({*index.listed(shard, components), *lost} - set(names))
            yield shard, names

    count, shards = share.count(selection), wanted()
    with share.lock(mirror) as mirror:
        DownloadRequest(selection, components).save(mirror)
        if options.name == "sample":  # so that the mirror loads without the Hub
            tags = "".join(f"{shard.tag}\n" for shard in sample_shards(options, source, None))
            put_bytes(mirror, SAMPLE_LIST, tags.encode())
        _tell_of_download(source, mirror, selection, options)
        update = update_mirror(source, mirror, shards, count, options)
    for _ in shards:  # finish the counts, if a failing source left some shards untried
        pass
    warn_of_failures("Not fetched:", failed := sorted(update.failed.values()))
    return DownloadReport(
        dest=mirror.label,
        shards=count,
        files_fetched=update.files_fetched,
        files_present=update.files_present,
        files_listed=listed,
        bytes_fetched=update.bytes_fetched,
        failed=failed,
        files_untried=expected - update.files_fetched - update.files_present - len(failed),
    )


def _tell_of_download(
    source: Source, mirror: Folder, selection: Selection, options: Options
) -> None:
    """Only a download that may be large looks at what the mirror holds already."""
    share = RankShare.of(options.running)
    own = counts_of(selection, share.rank, share.world_size)
    components = options.components or DEFAULT_COMPONENTS

    def present(component: str) -> Counts:
        folders = (f"{component}/{snapshot}" for snapshot in selection.count_by("snapshot"))
        shards = (shard_of_file(path) for folder in folders for path in mirror.walk(folder))
        ours = (one for one in shards if one and one in selection and share.has(one, selection))
        return Counts((shard.language, shard.is_tail) for shard in ours)

    if is_large_fetch(source, bytes_of_files(components, own)):
        size = sum(bytes_of_files([name], own - present(name)) for name in components)
        tell_of_fetch(source, size, options)


def withdraw(target: object, options: Options) -> WithdrawReport:
    """Take the selected files that are absent out of the mirror's records of downloads.

    Jobs then stop expecting them. None of the corpus's files is deleted.
    """
    store, index = store_at(target, options.network), Index.in_force()
    if not download_requests(store):
        raise UsageError(f"{store.label} has no record of a download. Give the DEST of one.")
    selection, withdrawn = select(options, None), set[str]()

    def absent(shard: Shard, request: DownloadRequest) -> set[str]:
        named = [name for name in request.components if name in (options.components or COMPONENTS)]
        expected = index.expected(shard, named) if shard in selection else []
        return {name for name in expected if not store.holds(shard.path(name))}

    with RankShare().lock(store) as mirror:
        requests = download_requests(mirror)
        without_documents = (
            shard
            for request in requests.values()
            for shard in request.selection
            if DOCUMENTS in absent(shard, request)
        )
        save_withdrawn(mirror, Selection.of(chain(withdrawn_shards(mirror), without_documents)))
        for path, request in requests.items():
            still_wanted: defaultdict[tuple[str, ...], list[Shard]] = defaultdict(list)
            for shard in request.selection:
                gone = absent(shard, request)
                withdrawn.update(map(shard.path, gone))
                left = tuple(name for name in request.components if name not in gone)
                if not gone or index.expected(shard, left):
                    still_wanted[left].append(shard)
            # The new records come first, so that a kill in between loses no request.
            kept = [
                DownloadRequest(Selection.of(shards), components).save(mirror)
                for components, shards in still_wanted.items()
            ]
            if path not in kept:
                mirror.delete(path)
    shards = filter(None, map(shard_of_file, sorted(withdrawn)))
    if partial := [shard for shard in set(shards) if store.holds(shard.path(DOCUMENTS))]:
        log.warning(
            "%d shard(s), such as %s, keep their documents. A job that needs their other files "
            'still stops there, unless you pass on_error="skip" (--on-error skip).',
            *(len(partial), min(shard.tag for shard in partial)),
        )
    return WithdrawReport(store.label, sorted(withdrawn))
