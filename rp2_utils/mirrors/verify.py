"""`rp2 verify`: checking a mirror's files, alone and against each other, and repairing them."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from rp2_utils.corpus.estimates import Counts, bytes_of, bytes_of_files, counts_of
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.shard import COMPONENTS, DOCUMENTS, Shard, shard_of_file
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.verify import verify_against_manifest
from rp2_utils.errors import MissingFileError, UsageError
from rp2_utils.mirrors.update import ShardFiles, update_mirror
from rp2_utils.options.parsed import Options
from rp2_utils.read.holdings import Holdings
from rp2_utils.read.large_fetch import tell_of_fetch
from rp2_utils.read.mirror import ShardCheck
from rp2_utils.read.selection import select_to_verify
from rp2_utils.reports import Failure, VerifyReport
from rp2_utils.run.cores import usable_cores
from rp2_utils.run.loop import job_loop
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.damage import Damage
from rp2_utils.storage.download_requests import download_requests
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import DEMO, source_of, store_at
from rp2_utils.storage.manifests import has_manifest
from rp2_utils.storage.source import Store
from rp2_utils.timing import timed

_MOST_DEFAULT_WORKERS = 8
# The cause for each damaged file, and None for each absent one.
Findings = dict[str, str | None]


@timed
def verify(target: object, options: Options) -> VerifyReport:
    """Check an export or a build against its manifest, or else check a mirror."""
    workers = options.workers or min(_MOST_DEFAULT_WORKERS, usable_cores())
    options = replace(options, workers=workers)
    is_packaged_demo = target == "demo" and not os.path.isdir("demo")
    store = store_at(DEMO if is_packaged_demo else target, options.network)
    if has_manifest(store):
        return verify_against_manifest(store, options)
    return verify_mirror(store, options)


def verify_mirror(store: Store, options: Options) -> VerifyReport:
    if options.repair and not isinstance(store, Folder):
        raise UsageError(
            f"{store.label}: only a folder can be repaired. Repair a copy, and sync it."
        )
    selection = select_to_verify(
        options, source_of(replace(options, source=store.label).chosen_source)
    )
    source = source_of(options.chosen_source) if options.repair else None
    expectation, found = _Expectation(store, options), Findings()
    unsound: list[ShardFiles] = []

    def record(files: ShardFiles, findings: Findings) -> None:
        found.update(findings)
        if findings:
            unsound.append(files)

    size = bytes_of_files(options.components or expectation.held, counts_of(selection))
    tell_of_fetch(store, size, options)
    with job_loop(options.running) as loop, loop.progress("verify", len(selection)) as progress:
        loop.check_workers_see(store)
        task, shards = partial(_inspect, store), expectation.of(selection)
        loop.run(task, shards, record, progress, name_of=lambda files: files[0].tag)
    intact, repaired = expectation.files - len(found), set[str]()

    # A file under a wrong name is never read, so the file that it was meant to be is absent.
    unread = Holdings(store, options).unread
    for meant in filter(None, unread.values()):
        shard, component = shard_of_file(meant), meant.partition("/")[0]
        if shard and meant not in found and not store.holds(meant):
            found[meant] = None
            unsound.append((shard, [component]))
    if source and unsound:
        assert isinstance(store, Folder)
        with RankShare().lock(store) as mirror:
            merged = _by_shard(unsound)
            tell_of_fetch(source, _estimated_bytes(merged, found), options, " for the repair")
            repaired = update_mirror(source, mirror, merged, len(merged), options).fetched
        # A file that disagreed with the documents may be sound, now that those have been replaced.
        for shard, components in merged:
            paths = set(map(shard.path, components))
            if shard.path(DOCUMENTS) in repaired and (paths - repaired) & found.keys():
                sound = paths - repaired - _inspect(store, (shard, components)).keys()
                intact += len(sound & found.keys()) - (shard.path(DOCUMENTS) not in found)
                found = {path: cause for path, cause in found.items() if path not in sound}
    found = {path: cause for path, cause in found.items() if path not in repaired}
    damaged = [Failure.about(path, cause) for path, cause in found.items() if cause]
    damaged += [
        Failure.about(path, f"not read, since it should be {meant or 'named as on the host'}")
        for path, meant in unread.items()
        if not (meant and store.holds(meant))
    ]
    return VerifyReport(
        target=store.label,
        files_intact=intact,
        listed=sorted(expectation.listed),
        absent=sorted(path for path, cause in found.items() if cause is None),
        damaged=sorted(damaged),
        repaired=sorted(repaired),
        unread=sorted(unread),
    )


def _estimated_bytes(unsound: list[ShardFiles], found: Findings) -> float:
    """Of the files that are absent or damaged."""
    files = Counter(
        (name, shard.language, shard.is_tail)
        for shard, names in unsound
        for name in names
        if shard.path(name) in found
    )
    return sum(bytes_of(key[0], Counts({key[1:]: count})) for key, count in files.items())


def _by_shard(unsound: list[ShardFiles]) -> list[ShardFiles]:
    """Merge the entries of each shard into one."""
    components: dict[Shard, set[str]] = {}
    for shard, names in unsound:
        components.setdefault(shard, set()).update(names)
    return [(shard, sorted(names, key=COMPONENTS.index)) for shard, names in components.items()]


class _Expectation:
    """Works out which files each shard should have, and counts them.

    They are the components that the user names. Failing that, they are those that a download asked
    for, or else those that the mirror holds for any shard.
    """

    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.index, self.named = store, Index.in_force(), options.components
        self.requests = list(download_requests(store).values())
        self.held = [name for name in COMPONENTS if any(map(shard_of_file, store.walk(name)))]
        self.listed: list[str] = []
        self.files = 0

    def of(self, shards: Iterable[Shard]) -> Iterator[ShardFiles]:
        for shard in shards:
            components = self.named or self._components(shard)
            self.listed += map(shard.path, self.index.listed(shard, components))
            expected = self.index.expected(shard, components, self.store.holds)
            self.files += len(expected)
            yield shard, expected

    def _components(self, shard: Shard) -> list[str]:
        asked = {name for one in self.requests if shard in one.selection for name in one.components}
        expected = asked or set(self.held)
        return [
            name
            for name in COMPONENTS
            if name in expected or (name in self.held and self.store.holds(shard.path(name)))
        ]


def _inspect(store: Store, files: ShardFiles) -> Findings:
    """Check one shard's files. This runs in a worker."""
    shard, components = files
    check, findings = ShardCheck(shard), Findings()
    for component in components:
        path = shard.path(component)
        try:
            with local_copy(store, path) as file:
                check.check(component, file)
        except Damage as damage:
            findings[path] = str(damage)
        except MissingFileError:
            findings[path] = None
    return findings
