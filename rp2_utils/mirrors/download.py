"""`rp2 download`: copy a selection into a folder, in the host's own layout."""

from collections.abc import Iterator

from rp2_utils.corpus.shard import DEFAULT_COMPONENTS
from rp2_utils.errors import UsageError
from rp2_utils.mirrors.update import ShardFiles, update_mirror
from rp2_utils.options.parsed import Options
from rp2_utils.read.selection import SAMPLE_LIST, refuse_whole_corpus, sample_shards
from rp2_utils.reports import DownloadReport
from rp2_utils.run.failures import warn_of_failures
from rp2_utils.run.ranks import RankShare
from rp2_utils.steps.scope import Scope
from rp2_utils.storage.download_requests import DownloadRequest
from rp2_utils.storage.fetch import put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import store_at
from rp2_utils.storage.manifests import holds_our_manifest


def download(dest: object, options: Options) -> DownloadReport:
    refuse_whole_corpus(options)
    mirror = store_at(dest, options)
    if not isinstance(mirror, Folder):
        raise UsageError(
            f"{mirror.label}: download writes to a folder. Sync it to the bucket after."
        )
    if holds_our_manifest(mirror):
        raise UsageError(
            f"{mirror.label} holds an export or a build, so it cannot be a mirror too. "
            "Give another DEST."
        )
    scope, share = Scope.of(options), RankShare.of(options)
    scope.refuse_export("download")
    source, components = scope.source, options.components or DEFAULT_COMPONENTS
    assert source
    expected = listed = 0

    def wanted() -> Iterator[ShardFiles]:
        nonlocal expected, listed
        for shard in share.shards(scope.selection):
            names = scope.index.expected(shard, components, source.holds)
            lost = {name for name in components if scope.index.presumes_lost(shard, name)}
            expected += len(names)
            listed += len({*scope.index.listed(shard, components), *lost} - set(names))
            yield shard, names

    count, shards = share.count(scope.selection), wanted()
    with share.claim(mirror) as mirror:
        DownloadRequest(scope.selection, components).save(mirror)
        if options.name == "sample":  # so that the mirror loads without the Hub
            tags = "".join(f"{shard.tag}\n" for shard in sample_shards(options, source, None))
            put_bytes(mirror, SAMPLE_LIST, tags.encode())
        update = update_mirror(source, mirror, shards, count, options)
    for _ in shards:  # those that a failing source left untried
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
