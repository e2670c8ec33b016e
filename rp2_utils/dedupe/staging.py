"""The first of two passes: each shard's kept rows and their fingerprints go to disk.

So every file is transferred once, and a copy can only beat another if it is safely in hand.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import IO

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.components import BANDS, bands_column
from rp2_utils.corpus.shard import Shard
from rp2_utils.dedupe.fingerprints import fingerprints
from rp2_utils.dedupe.nodes import nodes_of
from rp2_utils.dedupe.sorted_runs import Table, write_run
from rp2_utils.errors import UsageError
from rp2_utils.read.arrays import Ints, as_numpy
from rp2_utils.read.rows import Rows
from rp2_utils.read.schema import schema_of
from rp2_utils.read.tally import Tally
from rp2_utils.request.freshness import FileEntry, Receipt, entry_for
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.reader import Reader
from rp2_utils.request.request import Request
from rp2_utils.run.loop import JobLoop
from rp2_utils.run.staged import StagedShards, batch_writer, receipt_path, rows_path, staged_receipt
from rp2_utils.steps.compute_bands import DIFFERENT
from rp2_utils.transfer.folder import Folder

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
class Staging:
    reader: Reader  # with the comparison columns
    folder: Folder
    by_digest: bool
    similarity: str | None

    def run(self, request: Request, loop: JobLoop) -> None:
        """Stage every shard that is not staged yet."""
        staged = StagedShards(self.folder, request)

        total = Tally()

        def note(receipt: Receipt) -> None:
            total.add(Tally.from_json(receipt["tally"]))
            if total.gaps[DIFFERENT] and total.details["computed"]["minhash"]:
                raise UsageError(
                    f"for {total.gaps[DIFFERENT]} row(s) of {self.reader.source.label}, the "
                    "minhash that is computed here is not the published one, so the two cannot be "
                    'compared. Pass compute="all" (--compute all) to compute it for every row.'
                )

        def is_done(shard: Shard) -> bool:
            if is_sound := staged.is_sound(shard, receipt := self.receipt(shard)):
                note(receipt)
            return is_sound

        def record(shard: Shard, outcome: Outcome[list[FileEntry]]) -> None:
            note(staged.record(shard, outcome))

        with loop.progress("read", len(request.selection)) as progress:
            loop.run(self._stage, request.selection, record, progress, is_done, self.reader)

    def receipt(self, shard: Shard) -> Receipt:
        receipt = staged_receipt(self.folder, shard)
        if receipt and "files" not in receipt:  # from the first release, which did not list them
            receipt["files"] = [entry_for(self.folder, one) for one in self._paths(shard).values()]
        return receipt

    def records(self, kind: str, shard: Shard) -> FileEntry:
        path = self._paths(shard)[kind]
        return dict(next(entry for entry in self.receipt(shard)["files"] if entry["path"] == path))

    def _paths(self, shard: Shard) -> dict[str, str]:
        paths = {"rows": rows_path(shard)}
        if self.by_digest:
            paths[DIGESTS] = f"{DIGESTS}/{shard.tag}.u64"
        if self.similarity:
            paths[BAND_RECORDS] = f"{BAND_RECORDS}/{shard.tag}.u64"
        return paths

    def _stage(self, shard: Shard) -> Outcome[list[FileEntry]]:
        paths = self._paths(shard)
        self.folder.delete(receipt_path(shard))
        with self.folder.scratch() as file:
            outcome = self.reader.read_rows(shard, partial(self._write, file))
            if outcome.value is None:
                return Outcome(None, outcome.tally, outcome.error)
            self.folder.put(paths["rows"], file)
        files = [entry_for(self.folder, paths.pop("rows"))]
        for kind, path in paths.items():
            files.append(write_run(self.folder, path, np.concatenate(outcome.value[kind], axis=1)))
        return Outcome(files, outcome.tally, None, outcome.inputs)

    def _write(
        self, file: IO[bytes], blocks: Iterator[Rows], tally: Tally
    ) -> dict[str, list[Table]]:
        """Writes the rows, and returns their (fingerprint, node) records."""
        records = {DIGESTS: [_NO_RECORDS], BAND_RECORDS: [_NO_RECORDS]}
        bands = self.similarity and bands_column(self.similarity)
        schema = schema_of(
            (name for name in self.reader.columns if name != bands), self.reader.added
        )
        file.truncate(file.seek(0))
        with batch_writer(file, schema) as writer:
            for rows in blocks:
                writer.write_batch(rows.to_batch(schema))
                if self.by_digest:
                    nodes = nodes_of(rows.shard, rows.numbers)
                    records[DIGESTS].append(np.vstack([fingerprints(rows.column("digest")), nodes]))
                if self.similarity and bands:
                    column, count = rows.column(bands), BANDS[self.similarity]
                    tally.gaps["rows_without_minhash"] += column.null_count
                    records[BAND_RECORDS].append(
                        band_records(rows.shard, rows.numbers, column, count)
                    )
        return records
