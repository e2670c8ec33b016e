"""The first of two passes: each shard's kept rows and their fingerprints go to disk.

Every file is thus transferred once, and a row is dropped only for a copy that is already on disk.
"""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.shard import BANDS, Shard, bands_column
from rp2_utils.dedupe.fingerprints import fingerprints
from rp2_utils.dedupe.nodes import nodes_of
from rp2_utils.dedupe.sorted_runs import Table, write_run
from rp2_utils.errors import Rp2Error, UsageError
from rp2_utils.read.arrays import Ints, as_numpy, schema_of
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.request.request import Request
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.records import FileEntry, Record
from rp2_utils.run.staging import Notes, Stager, Staging, rows_path
from rp2_utils.steps.compute import DIFFERENT
from rp2_utils.storage.folder import Folder

DIGESTS, BAND_RECORDS = "digests", "bands"
_NO_RECORDS = np.empty((3, 0), np.uint64)


def with_comparison_columns(request: Request, similarity: str | None) -> Request:
    """The request, reading also what rows are compared by."""
    columns = [name for name in request.reader.columns if name != CLUSTER_SIZE] + [ROW]
    if request.options.dedupe == "selection":
        columns.append("digest")
    if similarity:
        columns.append(bands_column(similarity))
    return replace(request, reader=replace(request.reader, columns=tuple(dict.fromkeys(columns))))


def band_records(shard: Shard, numbers: Ints, bands: pa.Array, count: int) -> Table:
    """(fingerprint, node) for each band. A row with no signature has none, so it survives."""
    signed = numbers[np.diff(as_numpy(bands.offsets, np.int32)) > 0]
    prints = fingerprints(bands.flatten(), np.tile(np.arange(count), len(signed)))
    return np.vstack([prints, np.repeat(nodes_of(shard, signed), count)])


@dataclass(frozen=True)
class Fingerprints(Notes[dict[str, Table]]):
    """A staged shard's (fingerprint, node) records: one sorted file for each kind."""

    by_digest: bool
    similarity: str | None

    @property
    def kinds(self) -> list[str]:
        return [DIGESTS] * self.by_digest + [BAND_RECORDS] * bool(self.similarity)

    def path(self, kind: str, shard: Shard) -> str:
        return f"{kind}/{shard.tag}.u64"

    def paths(self, shard: Shard) -> list[str]:
        return [rows_path(shard), *(self.path(kind, shard) for kind in self.kinds)]

    def of_batch(self, rows: Rows, batch: pa.RecordBatch, tally: Tally) -> dict[str, Table]:
        records = {}
        if self.by_digest:
            nodes = nodes_of(rows.shard, rows.numbers)
            records[DIGESTS] = np.vstack([fingerprints(rows.column("digest")), nodes])
        if self.similarity:
            column, count = rows.column(bands_column(self.similarity)), BANDS[self.similarity]
            tally.gaps["rows_without_minhash"] += column.null_count
            records[BAND_RECORDS] = band_records(rows.shard, rows.numbers, column, count)
        return records

    def save(self, folder: Folder, shard: Shard, notes: list[dict[str, Table]]) -> list[FileEntry]:
        files = [FileEntry.of(folder, rows_path(shard))]
        for kind in self.kinds:
            table = np.concatenate([_NO_RECORDS, *(one[kind] for one in notes)], axis=1)
            files.append(write_run(folder, self.path(kind, shard), table))
        return files


def stage_shards(request: Request, notes: Fingerprints, work: Folder, loop: JobLoop) -> Stager:
    """Stage every shard that is not staged yet."""
    request, total = with_comparison_columns(request, notes.similarity), Tally()
    reader, bands = request.reader, notes.similarity and bands_column(notes.similarity)
    schema = schema_of((name for name in reader.columns if name != bands), reader.added)
    stager = Stager(reader, work, schema, notes)

    def check(shard: Shard, record: Record | Rp2Error) -> None:
        if isinstance(record, Rp2Error):
            raise record
        total.add(record.outcome().tally)
        if total.gaps[DIFFERENT] and total.details["computed"]["minhash"]:
            raise UsageError(
                f"for {total.gaps[DIFFERENT]} row(s) of {reader.source.label}, the "
                "minhash that is computed here is not the published one, so the two cannot be "
                'compared. Pass compute="all" (--compute all) to compute it for every row.'
            )

    with loop.progress("read", len(request.selection)) as progress:
        Staging(request, stager).run(loop, request.selection, check, progress)
    return stager
