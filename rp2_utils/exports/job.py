"""`rp2 export` and `rp2 near-dedupe`. A rerun does only what is left."""

import shutil

from rp2_utils.corpus.columns import CLUSTER_SIZE
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import MINHASH, Shard
from rp2_utils.dedupe.compare import find_survivors, gaps_digest
from rp2_utils.dedupe.staging import with_comparison_columns
from rp2_utils.errors import FileError, UsageError
from rp2_utils.exports.destination import claim_destination
from rp2_utils.exports.manifest import Manifest
from rp2_utils.exports.receipts import Receipts
from rp2_utils.exports.shard_writer import ShardWriter
from rp2_utils.options.parsed import Options
from rp2_utils.reports import ExportReport
from rp2_utils.request.freshness import FileEntry
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.reader import Reader, ShardReader
from rp2_utils.request.request import Request
from rp2_utils.run.locks import holding
from rp2_utils.run.loop import JobLoop, job_loop
from rp2_utils.run.ranks import RankShare
from rp2_utils.run.totals import Totals
from rp2_utils.run.work_folder import spare_bytes, work_folder
from rp2_utils.selecting.scope import Scope
from rp2_utils.selecting.shards import refuse_whole_corpus
from rp2_utils.transfer.locate import store_at
from rp2_utils.writers.registry import EXPORT_FORMATS, writer_for


def export(dest: object, options: Options) -> ExportReport:
    refuse_whole_corpus(options)
    return _export(dest, Request.of(Scope.of(options)), None)


def near_dedupe(dest: object, options: Options) -> ExportReport:
    refuse_whole_corpus(options)
    scope = Scope.of(options, "near-dedupe", MINHASH)
    if not options.compute:
        scope.refuse_export("near-dedupe without compute")
    return _export(dest, Request.of(scope, [CLUSTER_SIZE]), options.similarity)


def _export(dest: object, request: Request, similarity: str | None) -> ExportReport:
    options, share = request.options, RankShare.of(request.options)
    format_name, _ = writer_for(options.format or "parquet", EXPORT_FORMATS)
    compares_shards = bool(similarity) or options.dedupe == "selection"
    if compares_shards:
        spare_bytes(options)  # refuses too little memory
        if share.world_size > 1:
            raise UsageError(
                "ranks work apart, so they cannot compare rows across shards. "
                "Use --workers or --scheduler in place of --rank and --world-size."
            )
    settings = request.identity() | {"format": format_name, "similarity": similarity}
    with_comparison_columns(request, similarity).announce()
    with share.claim(store_at(dest, options)) as store:
        claim_destination(store, request, settings, can_grow=not compares_shards)
        manifest = Manifest(Receipts(store, request), settings)
        with job_loop(options) as loop:
            if compares_shards:
                return _in_two_passes(manifest, loop, similarity)
            return _write_shards(manifest, loop, request.reader)


def _in_two_passes(manifest: Manifest, loop: JobLoop, similarity: str | None) -> ExportReport:
    request, receipts = manifest.request, manifest.receipts
    work = work_folder(manifest.store, request.options.work_dir, manifest.settings)
    with holding(work, "run") as work:
        # If an earlier run finished, all its receipts agree with the first.
        receipts.gaps_digest = gaps_digest(request)
        receipts.inputs_digest = receipts.ledger.get(request.selection[0]).get("compared_with")
        if receipts.left_to_do(reused := Totals()):
            manifest.write()
            survivors = find_survivors(request, similarity, work, loop)
            receipts.gaps_digest = survivors.gaps_digest
            receipts.inputs_digest = survivors.inputs_digest
            report = _write_shards(manifest, loop, survivors)
        else:
            report = _report(manifest, reused, reused.shards)
        # After a skip it stays, so that the next run fetches only what is lacking.
        if report.ok:
            shutil.rmtree(work.root, ignore_errors=True)
    return report


def _write_shards(manifest: Manifest, loop: JobLoop, reader: ShardReader) -> ExportReport:
    receipts, totals = manifest.receipts, Totals()
    unfinished: Selection = receipts.left_to_do(totals)
    reused = totals.shards
    if unfinished:
        manifest.write()  # says "incomplete", in case we are killed
    _, writer = writer_for(manifest.settings["format"], EXPORT_FORMATS)
    task = ShardWriter(reader, manifest.store, writer)

    def record(shard: Shard, outcome: Outcome[list[FileEntry]]) -> None:
        receipts.record(shard, outcome)
        totals.add(shard, outcome)
        progress.note = totals.note

    try:
        with receipts.ledger, loop.progress("export", reused + len(unfinished)) as progress:
            progress.advance(reused)
            prefetcher = reader if isinstance(reader, Reader) else None
            loop.run(task, unfinished, record, progress, prefetcher=prefetcher)
    except FileError:
        manifest.finish()
        raise
    return _report(manifest, totals, reused)


def _report(manifest: Manifest, totals: Totals, reused: int) -> ExportReport:
    return ExportReport(
        dest=manifest.store.label,
        shards_reused=reused,
        shards_outstanding=manifest.finish(),
        rows_written=totals.tally.rows_kept,
        cluster_sizes=dict(sorted(totals.tally.cluster_sizes.items())),
        **totals.finish(),
    )
