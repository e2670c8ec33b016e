"""`rp2 withdraw`: stop expecting files that a download was asked for and never got."""

import logging
from collections import defaultdict
from itertools import chain

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import COMPONENTS, DOCUMENTS, Shard, shard_of_file
from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.selection import select
from rp2_utils.reports import WithdrawReport
from rp2_utils.run.ranks import RankShare
from rp2_utils.storage.download_requests import (
    DownloadRequest,
    download_requests,
    save_withdrawn,
    withdrawn_shards,
)
from rp2_utils.storage.locate import store_at

log = logging.getLogger("rp2_utils")


def withdraw(target: object, options: Options) -> WithdrawReport:
    store, index = store_at(target, options), Index.in_force()
    if not download_requests(store):
        raise UsageError(f"{store.label} has no record of a download. Give the DEST of one.")
    selection, withdrawn = select(options, None), set[str]()

    def absent(shard: Shard, request: DownloadRequest) -> set[str]:
        named = [name for name in request.components if name in (options.components or COMPONENTS)]
        expected = index.expected(shard, named) if shard in selection else []
        return {name for name in expected if not store.holds(shard.path(name))}

    with RankShare().claim(store) as mirror:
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
