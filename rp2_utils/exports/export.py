"""`rp2 export` and `rp2 near-dedupe`: write one file for each shard, and then the manifest.

A rerun does only what is left: `settings` checks that DEST holds this export, and `shards` says
which of its shards are finished.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE
from rp2_utils.corpus.estimates import counts_of
from rp2_utils.corpus.shard import MINHASH, Shard
from rp2_utils.dest.cards import unfinished_card
from rp2_utils.dest.destination import Destination, refuse_source
from rp2_utils.dest.lineage import Lineage
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.records import Totals
from rp2_utils.dest.writers import JsonLines, Parquet, Writer, format_named
from rp2_utils.errors import FileError, UsageError, storage_errors
from rp2_utils.exports.dedupe import Survivors, with_comparison_columns
from rp2_utils.exports.first_pass import Round, across_selection, by_snapshot, has_work_for_skipped
from rp2_utils.exports.manifest import ManifestWriter
from rp2_utils.exports.remembering import Remembering, ShardChanges
from rp2_utils.exports.settings import EarlierExport
from rp2_utils.exports.shards import ExportShards, Survey
from rp2_utils.options.parsed import Options
from rp2_utils.read.arrays import schema_of, strings
from rp2_utils.read.large_fetch import tell_of_reading
from rp2_utils.read.reader import Batches, Reader
from rp2_utils.read.rows import Outcome
from rp2_utils.read.selection import Demands, refuse_whole_corpus
from rp2_utils.reports import ExportReport
from rp2_utils.run.loop import JobLoop, job_loop
from rp2_utils.run.memory import spare_bytes
from rp2_utils.steps.exclude import ListSize, exclusion_in
from rp2_utils.steps.pipeline import open_reader
from rp2_utils.storage.locate import store_at
from rp2_utils.stored.records import FileEntry
from rp2_utils.stored.settings import Settings
from rp2_utils.timing import WRITING, timed
from rp2_utils.work.folder import remove_work, work_folder, working_in
from rp2_utils.work.look import after_look, refuse_urls

# A shard of an export is one file, whose suffix is the format's name.
EXPORT_FORMATS: dict[str, Writer] = {"parquet": Parquet(), "jsonl": JsonLines()}


@timed
def export(dest: object, options: Options) -> ExportReport:
    earlier = _open(dest, options)
    return _export("export", earlier, open_reader(options), None)


@timed
def near_dedupe(dest: object, options: Options) -> ExportReport:
    earlier, job = _open(dest, options), "near-dedupe"
    reader = open_reader(options, Demands(job, MINHASH), [CLUSTER_SIZE])
    return _export(job, earlier, reader, options.similarity)


def _open(dest: object, options: Options) -> EarlierExport:
    refuse_whole_corpus(options)
    return EarlierExport.of(store_at(dest, options.network))


def _export(
    job: str, earlier: EarlierExport, reader: Reader, similarity: str | None
) -> ExportReport:
    store, options, share = earlier.store, reader.options, RankShare.of(reader.options.running)
    format_name = format_named(options.format or "parquet", EXPORT_FORMATS)
    compares_shards = bool(similarity) or options.dedupe == "selection"
    if options.within and not compares_shards:
        raise UsageError(
            "within says which rows are compared with each other, and this export compares none. "
            'Pass dedupe="selection" (--dedupe selection), use near-dedupe, or leave out within.'
        )
    if compares_shards:
        spare_bytes(options.running)  # raises if --memory is too low
        if share.world_size > 1:
            raise UsageError(
                "ranks work apart, so they cannot compare rows across shards. "
                "Use --workers or --scheduler in place of --rank and --world-size."
            )
    if share.world_size > 1:
        refuse_urls(reader, "One rank of several")
    refuse_source(store, reader.source)
    reader = earlier.with_its_range(reader)
    with_comparison_columns(reader, similarity).announce()
    if exclusion := exclusion_in(reader.steps):  # the first of two passes does not have it
        exclusion.prepare()
    with share.lock(store) as store, job_loop(options.running) as loop:
        earlier = EarlierExport.of(store)  # read again, this time under the lock
        reader = earlier.with_its_steps(reader)
        lineage = Lineage.of(job, reader, options)
        settings = reader.identity() | Settings.of(format=format_name, similarity=similarity)
        if options.within:
            settings = settings | Settings.of(within=options.within)
        shards = ExportShards(Destination(store), reader, settings)
        earlier.continue_as(shards)
        # A snapshot's work is of use to a wider selection too.
        of_work = settings.without(Settings.shards) if settings.within else settings
        work = work_folder(store, options.work_dir, of_work)
        loop.check_workers_see(reader.source, store)
        if exclusion:
            looked = after_look(reader, loop, store, for_near_dedupe=bool(similarity))
            shards = replace(shards, reader=looked)
        manifest = ManifestWriter(shards, earlier, lineage)
        manifest.index.inherit(loop)
        if compares_shards:
            with working_in(store, work) as work:
                loop.check_workers_see(work=work)
                if settings.within:
                    report = _write_export(manifest, by_snapshot(manifest, work, loop), loop)
                else:
                    report = _write_export(manifest, [across_selection(manifest, work, loop)], loop)
        else:
            report = _write_export(manifest, [(manifest.survey(), None)], loop)
        # After a skip the work folder stays, so that the next run fetches only what is lacking.
        # Within snapshots it has only the last one's work, which is of no use if that is finished.
        if report.ok or (settings.within and not has_work_for_skipped(shards, work)):
            remove_work(store, work)
    return report


def _write_export(manifest: ManifestWriter, rounds: Iterable[Round], loop: JobLoop) -> ExportReport:
    """Write the shards of each round, and then the manifest."""
    shards, totals, reused = manifest.shards, Totals(), 0
    try:
        for survey, survivors in rounds:
            reused += len(survey.finished)
            totals.shards += survey.totals.shards
            totals.tally.add(survey.totals.tally)
            _write_shards(manifest, survey, survivors, totals, loop)
    except FileError:
        manifest.finish_after_failure()
        raise
    shards.remove_leftovers()
    return ExportReport(
        dest=shards.dest.store.label,
        shards_reused=reused,
        shards_outstanding=manifest.finish(),
        rows_written=totals.tally.rows_kept,
        cluster_sizes=dict(sorted(totals.tally.cluster_sizes.items())),
        within=shards.settings.within,
        **totals.finish(ListSize.of(shards.reader.steps)),
    )


def _write_shards(
    manifest: ManifestWriter,
    survey: Survey,
    survivors: Survivors | None,
    totals: Totals,
    loop: JobLoop,
) -> None:
    """Write this rank's unfinished shards among those surveyed, and record each."""
    shards = manifest.shards
    writer = EXPORT_FORMATS[shards.settings.format]
    reader, how = shards.reader, Remembering.of(shards.reader, shards.settings.similarity)
    wide = reader.with_steps([], (*reader.columns, *how.written_columns, *how.columns.needed))
    task = ShardWriter(survivors or wide, reader.schema, reader.added, how, shards.dest, writer)
    task.must_hide_data = not shards.dest.card_hides_data()

    def record(shard: Shard, outcome: Outcome[list[FileEntry]]) -> None:
        if not outcome.error:
            manifest.mark_unfinished()
        shards.record(shard, outcome)
        totals.add(shard, outcome)
        progress.note = totals.note

    if not survivors:
        own = counts_of(survey.selection, shards.share.rank, shards.share.world_size)
        tell_of_reading(wide, own - counts_of(survey.finished))
    snapshot = survivors and shards.group_of(survey.selection[0])
    title = f"export {snapshot}" if snapshot else "export"
    with loop.progress(title, shards.share.count(survey.selection)) as progress:
        progress.advance(len(survey.finished))
        prefetcher = None if survivors else wide
        try:
            loop.run(
                task,
                shards.unfinished(survey),
                record,
                progress,
                prefetcher=prefetcher,
                part=WRITING,
            )
        finally:
            shards.save()


@dataclass
class ShardWriter:
    """The task that a worker runs for a shard.

    It writes the data file, any cluster file, and what the pool must remember of the shard.
    """

    reader: Reader | Survivors
    schema: pa.Schema
    column_types: Mapping[str, str]
    remembering: Remembering
    dest: Destination
    writer: Writer
    # A finished export keeps its card until a worker has a file to add. Each worker clears this.
    must_hide_data: bool = False

    def __call__(self, shard: Shard) -> Outcome[list[FileEntry]]:
        store, path = self.dest.store, f"data/{shard.tag}{self.writer.suffixes[0]}"
        files, changes = list[FileEntry](), ShardChanges(self.remembering)

        def noted(batch: pa.RecordBatch) -> pa.RecordBatch:
            changes.note_written(batch)
            return batch.select(self.schema.names)

        with store.scratch() as file, storage_errors(f"{store.label}/{path}"):

            def write(batches: Batches) -> None:
                file.truncate(file.seek(0))
                changes.clear()
                self.writer.write(map(noted, batches), self.schema, [file])

            outcome = self._read(shard, write, changes)
            if outcome.error:
                return Outcome(files, outcome.tally, outcome.error, outcome.inputs)
            # A shard with no rows gets no file, since some tools cannot read an empty one.
            if rows := outcome.tally.rows_kept:
                if self.must_hide_data and not self.dest.card_hides_data():
                    self.dest.write_card(unfinished_card())
                self.must_hide_data = False
                files.append(self.dest.write(path, file, rows))
        survivors: dict[int, str] = {}
        leaders: list[int] = []
        if isinstance(self.reader, Survivors) and self.reader.clusters:
            survivors, leaders = self.reader.survivor_ids(shard), [*self.reader.sizes(shard)]
            files.append(self._write_clusters(shard, self.reader.not_excluded(shard, survivors)))
        if self.remembering.needs_file(rows < outcome.tally.rows_read):
            keys = self.reader.keys(shard) if isinstance(self.reader, Survivors) else changes.read
            if keys is not None:
                changes.read = keys
                if isinstance(self.reader, Survivors):
                    changes.uncompared = self.reader.uncompared(shard, keys).tolist()
                files.append(changes.save(store, shard, survivors, leaders))
        return Outcome(files, outcome.tally, None, outcome.inputs)

    def _read(
        self, shard: Shard, write: Callable[[Batches], None], changes: ShardChanges
    ) -> Outcome[None]:
        """Pass the shard's rows to `write`. In one pass, `changes` gets the keys of all it had."""
        how, names = self.remembering, (*self.schema.names, *self.remembering.written_columns)
        schema = schema_of(dict.fromkeys(names), self.column_types)
        if isinstance(self.reader, Survivors):
            return replace(self.reader, schema=schema).read(shard, write)
        return self.reader.read_rows(
            shard,
            lambda blocks, _: write(rows.to_batch(schema) for rows in blocks),
            before_steps=lambda rows: changes.read.append(how.columns.keys_of(rows)),
        )

    def _write_clusters(self, shard: Shard, survivors: dict[int, str]) -> FileEntry:
        """The id of each near-duplicate that the shard loses, beside the id of its survivor."""
        store, path = self.dest.store, f"clusters/{shard.tag}.parquet"
        ids = [f"{shard.id_prefix}{row}" for row in survivors], list(survivors.values())
        schema = schema_of(("doc_id", "survivor_id"))
        members = pa.RecordBatch.from_arrays(list(map(strings, ids)), schema=schema)
        with store.scratch() as file, storage_errors(f"{store.label}/{path}"):
            Parquet().write([members], schema, [file])
            return self.dest.write(path, file, len(members))
