"""`rp2 verify`: read every file of a mirror or an export, and say what is wrong."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import IO, Any

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.options import ACCEPTED, Options
from rp2_utils.corpus.shard import COMPONENTS, DOCUMENTS, MINHASH, SIGNALS, Shard, shard_of_file
from rp2_utils.errors import MissingFileError, UsageError
from rp2_utils.jobs.download import update_mirror
from rp2_utils.jobs.manifest import MANIFEST, SETTINGS
from rp2_utils.jobs.reports import Failure, VerifyReport
from rp2_utils.jobs.share import Share
from rp2_utils.jobs.verify_export import verify_export
from rp2_utils.parallel.executors import runner_for
from rp2_utils.parallel.progress import Progress
from rp2_utils.read.checks import ShardCheck
from rp2_utils.transfer.asked import asked_of
from rp2_utils.transfer.damage import Damage, with_file
from rp2_utils.transfer.folder import Folder
from rp2_utils.transfer.locate import DEMO, source_of, store_at
from rp2_utils.transfer.pace import Pace
from rp2_utils.transfer.select import select
from rp2_utils.transfer.source import Store

Wanted = tuple[Shard, list[str]]


def verify(target: str | os.PathLike[str], **options: Any) -> VerifyReport:
    """Check a mirror's files, alone and against each other, or an export against its manifest.

    Takes the selectors, `components`, `workers` and `scheduler`. With `repair=True`, a mirror's
    absent and damaged files are fetched again from `source`.
    """
    parsed = Options.parse(options, ACCEPTED["verify"])
    parsed = replace(parsed, workers=parsed.workers or min(8, os.cpu_count() or 1))
    store = store_at(DEMO if target == "demo" else target, parsed)
    if store.size(SETTINGS) or (store.size(MANIFEST) and not any(store.walk(DOCUMENTS))):
        return verify_export(store, parsed)
    if parsed.repair and not isinstance(store, Folder):
        raise UsageError(
            f"{store.label}: only a folder can be repaired. Repair a copy, and sync it."
        )
    selection = select(parsed, source_of(replace(parsed, source=store.label)))
    source = source_of(parsed) if parsed.repair else None
    expectation = _Expectation(store, parsed)

    intact, absent, damaged, unsound = 0, [], [], []
    with (
        runner_for(parsed.workers, parsed.scheduler) as runner,
        Progress("verify", len(selection)) as progress,
    ):
        for wanted, findings in runner.run(partial(_inspect, store), expectation.of(selection)):
            progress.advance()
            intact += len(wanted[1]) - len(findings)
            absent += [path for path, cause in findings.items() if cause is None]
            damaged += [Failure.about(path, cause) for path, cause in findings.items() if cause]
            unsound += [wanted] * bool(findings)
    damaged.sort(key=lambda failure: failure.path)
    report = VerifyReport(
        store.label, intact, sorted(expectation.listed), sorted(absent), damaged, []
    )
    if source is None or not unsound:
        return report

    assert isinstance(store, Folder)
    with Share().claim(store) as mirror, Progress("repair", len(unsound)) as progress:
        pace = Pace(parsed.connections, parsed.retry_for)
        results = list(update_mirror(source, mirror, unsound, parsed, pace, progress))
    failed = {failure.path for result in results for failure in result.failed}
    repaired = {path for result in results for path in result.fetched} - failed
    return replace(
        report,
        absent=[path for path in report.absent if path in failed],
        damaged=[failure for failure in damaged if failure.path in failed],
        repaired=sorted(repaired),
    )


class _Expectation:
    """Which files a shard should have: those asked for, or else the kinds that the mirror holds."""

    def __init__(self, store: Store, options: Options) -> None:
        self.store, self.index, self.named = store, Index.in_force(), options.components
        self.asked = asked_of(store)
        self.held = [name for name in COMPONENTS if any(map(shard_of_file, store.walk(name)))]
        self.listed: list[str] = []

    def of(self, shards: Iterable[Shard]) -> Iterator[Wanted]:
        for shard in shards:
            components = self.named or self._components(shard)
            self.listed += map(shard.path, self.index.listed(shard, components))
            yield shard, self.index.expected(shard, components)

    def _components(self, shard: Shard) -> list[str]:
        asked = {name for one in self.asked if shard in one.selection for name in one.components}
        # The producer wrote signals and minhash in one job, and lists gaps of the former alone.
        lost = {MINHASH} if self.index.lists(shard, SIGNALS) else set()
        expected = asked or set(self.held) - lost
        return [
            name
            for name in COMPONENTS
            if name in expected
            or (name in self.held and self.store.size(shard.path(name)) is not None)
        ]


def _inspect(store: Store, wanted: Wanted) -> dict[str, str | None]:
    """The cause for each damaged file, and None for each absent one."""
    shard, components = wanted
    check = ShardCheck(shard)
    findings: dict[str, str | None] = {}

    def use(component: str, path: str, file: IO[bytes]) -> None:
        try:
            check.check(component, file)
        except Damage as damage:
            findings[path] = str(damage)

    for component in components:
        path = shard.path(component)
        try:
            with_file(store, path, partial(use, component, path))
        except MissingFileError:
            findings[path] = None
    return findings
