"""A build's manifest, card and report."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import pyarrow as pa
from msgspec import structs

from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.dest.card_lineage import how_it_was_made
from rp2_utils.dest.cards import (
    TOKENS_ALONE,
    data_header,
    plain_text,
    table,
    top_of_card,
    unfinished_card,
)
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.lineage import Lineage
from rp2_utils.dest.place import MANIFEST_COPY
from rp2_utils.dest.provenance import describe
from rp2_utils.dest.publishing import published, withheld_from
from rp2_utils.dest.records import Totals, outcome_of
from rp2_utils.dest.writers import Writer
from rp2_utils.errors import storage_errors
from rp2_utils.read.rows import Tally
from rp2_utils.reports import BuildReport, Failure, StepOfCopies
from rp2_utils.steps.recipe import EXCLUDED, OVER_BUDGET
from rp2_utils.storage.fetch import put_bytes
from rp2_utils.storage.manifests import manifest_name
from rp2_utils.storage.source import TOKENIZER_FOLDER, Store
from rp2_utils.stored.manifest_files import build_bytes
from rp2_utils.stored.manifests import (
    BUILD,
    BuildManifest,
    BuiltShards,
    CopyBound,
    ListedFile,
    SkippedShard,
)
from rp2_utils.stored.records import FileEntry, Record
from rp2_utils.token_builds.drawing import Drawn
from rp2_utils.token_builds.earlier_builds import FILES_RECORD
from rp2_utils.token_builds.formats import LLMC
from rp2_utils.token_builds.from_options import ID_COLUMNS, BuildSetup


def write_manifest(dest: Destination, setup: BuildSetup, manifest: BuildManifest) -> None:
    """Write the manifest, its copy and its card."""
    public = published(manifest)
    card = card_of(public, setup.writer, setup.schema) if manifest.complete else unfinished_card()
    with dest.store.scratch() as file, storage_errors(manifest_name(dest.store)):
        file.write(data := build_bytes(public))
        put_bytes(dest.store, MANIFEST_COPY, data)
        dest.write_manifest(file, withheld_from(manifest), card, manifest.complete)


def unfinished_manifest(
    setup: BuildSetup, lineage: Lineage, totals: Totals | None = None
) -> BuildManifest:
    totals = totals or Totals()
    common = describe(setup.reader, setup.settings, totals.tally)
    return BuildManifest(
        **structs.asdict(
            structs.replace(common, lineage=lineage.stages(common, len(totals.failed)))
        ),
        kind=BUILD,
        tokenizer=setup.tokenize.described if setup.tokenize else None,
        id_columns=list(ID_COLUMNS) if setup.writer.holds_tokens_alone else [],
        shards=BuiltShards(0, 0),
        rows={},
        tokens={},
        used_shards=[],
        skipped=[],
        files=[],
    )


def totals_of(drawn: list[Drawn]) -> Totals:
    totals = Totals()
    for one in drawn:
        outcome = outcome_of(one.record)
        used = sum(size.rows for size in one.distinct.values())
        outcome.tally.dropped[OVER_BUDGET] += outcome.tally.rows_kept - used
        totals.add(one.shard, outcome)
    totals.finish()
    return totals


def finished_manifest(
    setup: BuildSetup,
    lineage: Lineage,
    drawn: list[Drawn],
    totals: Totals,
    files: list[FileEntry],
    bounds: list[CopyBound],
) -> BuildManifest:
    languages = [name for name in LANGUAGES if any(one.shard.language == name for one in drawn)]

    def by_split_and_language(amount: Callable[[Drawn, str], int]) -> dict[str, dict[str, int]]:
        return {
            split: {
                name: sum(amount(one, split) for one in drawn if one.shard.language == name)
                for name in languages
            }
            for split in setup.splits
        }

    tokens = by_split_and_language(lambda one, split: one.sizes[split].tokens)
    distinct_rows = by_split_and_language(lambda one, split: one.distinct[split].rows)
    distinct_tokens = by_split_and_language(lambda one, split: one.distinct[split].tokens)
    listed = list(map(ListedFile.of, files))
    copies = [entry for entry in listed if entry.path.startswith(f"{TOKENIZER_FOLDER}/")]
    taken, used_up = {one.shard for one in drawn}, None
    if setup.settings.exclude:
        used_up = sum(quota.count_used_up(taken) for quota in setup.quotas)
    return structs.replace(
        unfinished_manifest(setup, lineage, totals),
        complete=True,
        shards=BuiltShards(len(drawn) - len(totals.failed), len(totals.failed), used_up),
        rows=by_split_and_language(lambda one, split: one.sizes[split].rows),
        tokens=tokens if setup.tokenize else {},
        distinct_rows=distinct_rows if bounds else {},
        distinct_tokens=distinct_tokens if bounds and setup.tokenize else {},
        copy_bounds=bounds,
        used_shards=[one.shard.tag for one in drawn if not one.record.error],
        skipped=[
            SkippedShard.of(one.shard.tag, one.record.error.path, one.record.skipped_as)
            for one in drawn
            if one.record.error
        ],
        failures=[one.record.error for one in drawn if one.record.error],
        files=[entry for entry in listed if entry not in copies],
        tokenizer_files=copies,
    )


def report_of(store: Store, manifest: BuildManifest, record: Record) -> BuildReport:
    """`record` is the build's FILES_RECORD, which alone has the hits of its exclusion lists."""
    tokenizer, tally = manifest.tokenizer, Tally.of(manifest)
    tally.details[EXCLUDED] = Counter(record.tally.excluded if record.tally else ())
    with_hits, unknown = manifest.entries_with_hits, manifest.entries_unknown
    if with_hits and not tally.details[EXCLUDED]:
        logging.getLogger("rp2_utils").warning(
            "%d entries had hits, but which is not known: %s is gone or damaged.",
            *(with_hits, FILES_RECORD),
        )
    start, end = (tokenizer.bos_token, tokenizer.eos_token) if tokenizer else (None, None)
    if manifest.settings.format == LLMC:
        start, end = end, None
    report = BuildReport(
        dest=store.label,
        shards=manifest.shards.used + manifest.shards.skipped,
        rows=manifest.rows,
        tokens=manifest.tokens,
        files=len(manifest.all_files),
        bos_token=start,
        eos_token=end,
        failed=sorted(
            manifest.failures or (Failure(one.path, one.error) for one in manifest.skipped)
        ),
        shards_used_up=manifest.shards.used_up or 0,
        distinct_rows=manifest.distinct_rows,
        distinct_tokens=manifest.distinct_tokens,
        copy_bounds=[StepOfCopies(**structs.asdict(one)) for one in manifest.copy_bounds],
        entries_unknown=unknown,
        **tally.to_report(),
    )
    return replace(report, entries_without_hits=manifest.list_entries - with_hits - unknown)


def card_of(manifest: BuildManifest, writer: Writer, schema: pa.Schema) -> str:
    rows, format = manifest.rows, manifest.settings.format
    reader = "llm.c" if format == LLMC else "rp2_utils.TokenDataset"
    splits = [split for split in rows if sum(rows[split].values())]
    languages = dict.fromkeys(name for split in splits for name in rows[split])
    header = [
        "task_categories:",
        "- text-generation",
        "language:",
        *(f"- {name}" for name in languages),
    ]
    if writer.holds_tokens_alone:
        header += data_header({"train": TOKENS_ALONE.format(reader=reader)})
    else:
        header += data_header({split: f"{split}/*{writer.suffixes[0]}" for split in splits}, schema)
    lines = top_of_card("A training set from RedPajama-Data-V2", header, manifest)
    if writer.holds_tokens_alone:
        lines += [f"These are {format} files, which `{reader}` reads.", ""]
    lines += [*_table_of_sizes(manifest, splits), *_table_of_bounds(manifest.copy_bounds)]
    if skipped := manifest.skipped:
        lines += [
            f"{len(skipped):,} shard(s) could not be had, such as {plain_text(skipped[0].shard)}, "
            "and the next ones took their place. See `skipped` in `manifest.json`.",
            "",
        ]
    described = structs.asdict(manifest.tokenizer) if manifest.tokenizer else {}
    lines += [
        *table("Dropped | Rows", manifest.dropped),
        *table("Gap | Count", manifest.gaps),
        *table(
            "Tokenizer | Value", {key: one for key, one in described.items() if one is not None}
        ),
        *how_it_was_made(manifest.lineage),
    ]
    return "\n".join(lines)


def _table_of_sizes(manifest: BuildManifest, splits: list[str]) -> Iterator[str]:
    columns = {"Documents": manifest.rows, "Tokens": manifest.tokens}
    if manifest.distinct_rows:
        columns["Distinct documents"] = manifest.distinct_rows
        columns["Distinct tokens"] = manifest.distinct_tokens
    yield f"| Split | Language | {' | '.join(columns)} |"
    yield "|---" * (2 + len(columns)) + "|"
    for split in splits:
        for name in manifest.rows[split]:
            cells = (f"{counts[split][name]:,}" if counts else "" for counts in columns.values())
            yield f"| {split} | {name} | {' | '.join(cells)} |"
    yield ""


def _table_of_bounds(bounds: list[CopyBound]) -> Iterator[str]:
    if not bounds:
        return
    yield "| Language | Column | From | Copies | Bound | Share of the rows with a value |"
    yield "|---" * 6 + "|"
    for one in bounds:
        cells = [one.language, plain_text(one.column), one.start, f"{one.copies:g}"]
        cells.append("" if one.bound is None else repr(one.bound))
        cells.append("" if one.row_share is None else f"{one.row_share:.2%}")
        yield f"| {' | '.join(cells)} |"
    yield ""
