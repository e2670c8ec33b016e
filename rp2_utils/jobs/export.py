"""`rp2 export`: write a selection as parquet or JSON lines. A rerun does only what is left."""

import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from rp2_utils.corpus.options import ACCEPTED, Options
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.stored import cache_folder, digest_of
from rp2_utils.errors import FileError, UsageError
from rp2_utils.jobs.ledger import Ledger
from rp2_utils.jobs.manifest import RECEIPTS, Manifest, adopt
from rp2_utils.jobs.reports import ExportReport, Failure
from rp2_utils.jobs.share import Share
from rp2_utils.jobs.writing import ShardWriter
from rp2_utils.parallel.executors import Runner, runner_for
from rp2_utils.parallel.progress import Progress
from rp2_utils.read.reader import ShardReader
from rp2_utils.read.request import Request
from rp2_utils.read.tally import Tally
from rp2_utils.spill.staging import BandReader, Staging, basis_of
from rp2_utils.spill.survivors import FindClusters, find_survivors
from rp2_utils.spill.workspace import rows_within
from rp2_utils.transfer.folder import RECORDS, Folder
from rp2_utils.transfer.locate import store_at
from rp2_utils.transfer.select import refuse_whole_corpus
from rp2_utils.transfer.source import Store

# All that, beside the settings, decides a shard's rows. A receipt on another basis is void.
Basis = Callable[[Shard], object]


@dataclass(frozen=True)
class Near:
    """What near-dedupe adds to an export."""

    read_bands: BandReader
    find_clusters: FindClusters


def export(dest: str | os.PathLike[str], **options: Any) -> ExportReport:
    """Write the selected rows to `dest`, a folder or a bucket, with a manifest and a card.

    Takes the options of `load_dataset`, and `format`, `workers`, `scheduler`, `rank`,
    `world_size`, `memory` and `work_dir`. Finished shards are not done again.
    """
    parsed = Options.parse(options, ACCEPTED["export"])
    refuse_whole_corpus(parsed)
    return run_export(dest, Request.of(parsed))


def run_export(dest: object, request: Request, near: Near | None = None) -> ExportReport:
    options, share = request.options, Share.of(request.options)
    two_passes = bool(near) or options.dedupe == "selection"
    if two_passes and share.world_size > 1:
        raise UsageError(
            "ranks work apart, so they cannot compare rows across shards. "
            "Use --workers or --scheduler in place of --rank and --world-size."
        )
    limit = rows_within(options.memory, options.workers or 1) if two_passes else 0
    similarity = options.similarity if near else None
    settings = request.rows_identity() | {"format": options.format, "similarity": similarity}
    request.announce()
    with share.claim(store_at(dest, options)) as store:
        adopt(store, settings)
        job = _Export(request, store, Manifest(store, request, settings))
        with runner_for(options.workers, options.scheduler) as runner:
            if two_passes:
                return job.in_two_passes(runner, limit, near)
            return job.run(runner, request.reader, request.reader.listed)


@dataclass
class _Export:
    request: Request
    store: Store
    manifest: Manifest
    total: Tally = field(default_factory=Tally)
    reused: int = 0

    def in_two_passes(self, runner: Runner, limit: int, near: Near | None) -> ExportReport:
        request, work = self.request, self._work_folder()
        reader: ShardReader = request.reader
        basis = basis_of(request.reader, request.selection)
        ledger = Ledger(self.store, RECEIPTS, self.manifest.share)
        if not all(self._is_done(ledger.get(shard), basis) for shard in request.selection):
            self.manifest.write(lambda _: basis)
            by_digest = request.options.dedupe == "selection"
            staging = Staging(request.reader, work, by_digest, near.read_bands if near else None)
            find_clusters = near.find_clusters if near else None
            reader = find_survivors(staging, request.selection, runner, limit, find_clusters)
            basis = reader.basis
        report = self.run(runner, reader, lambda _: basis)
        # After a skip it stays, so that the next run fetches only what is lacking.
        if report.ok:
            shutil.rmtree(work.root, ignore_errors=True)
        return report

    def _work_folder(self) -> Folder:
        name = f"work-1-{digest_of([self.store.label, self.manifest.settings])}"
        if self.request.options.work_dir:
            return Folder.at(self.request.options.work_dir / name)
        if isinstance(self.store, Folder):
            return Folder.at(self.store.root / RECORDS / "work-1")
        return Folder.at(cache_folder().absolute() / name)

    def _is_done(self, receipt: dict[str, Any], basis: object) -> bool:
        if not receipt or receipt["error"] or receipt["basis"] != basis:
            return False
        return all(self.store.size(file["path"]) == file["bytes"] for file in receipt["files"])

    def _todo(self, ledger: Ledger, basis: Basis, progress: Progress) -> Iterator[Shard]:
        for shard in self.manifest.share.shards(self.request.selection):
            if self._is_done(receipt := ledger.get(shard), basis(shard)):
                self.total.add(Tally.from_json(receipt["tally"]))
                self.reused += 1
                progress.advance()
            else:
                yield shard

    def run(self, runner: Runner, reader: ShardReader, basis: Basis) -> ExportReport:
        share, failed = self.manifest.share, []
        count = share.count(self.request.selection)
        task = ShardWriter(reader, self.store, self.request.options.format)
        try:
            with (
                Ledger(self.store, RECEIPTS, share) as ledger,
                Progress("export", count) as progress,
            ):
                todo = self._todo(ledger, basis, progress)
                if first := next(todo, None):
                    self.manifest.write(basis)  # says "incomplete" in case we are killed
                for shard, outcome in runner.run(task, chain([first] if first else [], todo)):
                    outcome.warn(shard)
                    receipt = {
                        "basis": basis(shard),
                        "error": outcome.error and str(outcome.error),
                        "files": outcome.value,
                        "tally": outcome.tally.to_json(),
                    }
                    ledger.put(shard, receipt)
                    self.total.add(outcome.tally)
                    failed += [Failure.of(outcome.error)] if outcome.error else []
                    progress.advance(note=f"{self.total.rows_kept:,} rows")
        except FileError:
            self.manifest.finish(basis)
            raise
        return ExportReport(
            dest=self.store.label,
            shards=count,
            shards_reused=self.reused,
            shards_outstanding=self.manifest.finish(basis),
            failed=sorted(failed, key=lambda failure: failure.path),
            **self.total.to_json(),
        )
