"""The first of two passes: each shard's kept rows and their fingerprints go to disk.

So every file is transferred once, and a copy can only beat another if it is safely in hand.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import CLUSTER_SIZE, ROW
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import DOCUMENTS, DUPLICATES, SIGNALS, Shard
from rp2_utils.corpus.stored import digest_of
from rp2_utils.errors import FileError, storage_errors
from rp2_utils.parallel.executors import Runner
from rp2_utils.parallel.progress import Progress
from rp2_utils.read.arrays import Ints, as_numpy
from rp2_utils.read.reader import Batches, Outcome, Reader
from rp2_utils.read.schema import schema_of
from rp2_utils.read.tally import Tally
from rp2_utils.spill.fingerprints import fingerprints
from rp2_utils.spill.nodes import nodes_of
from rp2_utils.spill.pile import Table, write_run
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import Folder

DIGESTS, BANDS = "digests", "bands"
# Given a shard, its kept rows and its tally, returns (fingerprint, node) records.
BandReader = Callable[[Shard, Ints, Tally], Table]


def basis_of(reader: Reader, selection: Selection, skipped: Iterable[Shard] = ()) -> str:
    """All that, beside the options, decides which copies survive."""
    gaps = (reader.index.gaps(selection, name) for name in (DOCUMENTS, SIGNALS, DUPLICATES))
    listed = {shard.tag: reader.listed(shard) for shards in gaps for shard in shards}
    used = {tag: components for tag, components in listed.items() if components}
    return digest_of([used, sorted(shard.tag for shard in skipped)])


@dataclass(frozen=True)
class Staging:
    reader: Reader
    folder: Folder
    by_digest: bool
    read_bands: BandReader | None = None

    def run(self, selection: Selection, runner: Runner) -> set[Shard]:
        """Stage every shard that is not staged yet. Returns those that were skipped."""
        skipped = set()
        with Progress("read", len(selection)) as progress:
            for shard, ok in runner.run(self._stage, selection):
                progress.advance()
                if not ok:
                    skipped.add(shard)
        return skipped

    def records(self, kind: str, shard: Shard) -> Path:
        return self.folder.root / kind / f"{shard.tag}.u64"

    def outcome(self, shard: Shard) -> Outcome[None]:
        note = self._note(shard)
        error = FileError.about(*note["error"]) if note["error"] else None
        return Outcome(None, Tally.from_json(note["tally"]), error)

    def batches(self, shard: Shard) -> Iterator[pa.RecordBatch]:
        path = self.folder.root / f"rows/{shard.tag}.arrow"
        with storage_errors(path), pa.OSFile(str(path)) as file:
            options = pa.ipc.IpcReadOptions(use_threads=False)
            yield from pa.ipc.open_stream(file, options=options)

    def _note(self, shard: Shard) -> Mapping[str, Any]:
        path = f"rows/{shard.tag}.json"
        return json.loads(fetch_bytes(self.folder, path)) if self.folder.size(path) else {}

    def _stage(self, shard: Shard) -> bool:
        note, listed = self._note(shard), self.reader.listed(shard)
        if note and note["listed"] == listed and not note["error"]:
            return True
        self.folder.delete(f"rows/{shard.tag}.json")
        outcome = self.reader.guarded(lambda: (None, self._read(shard)))
        error = outcome.error
        note = {
            "listed": listed,
            "tally": outcome.tally.to_json(),
            "error": error and [error.path, str(error).removeprefix(f"{error.path}: ")],
        }
        put_bytes(self.folder, f"rows/{shard.tag}.json", json.dumps(note).encode())
        return error is None

    def _read(self, shard: Shard) -> Tally:
        wanted = [*self.reader.columns, ROW, *["digest"] * self.by_digest]
        columns = tuple(name for name in dict.fromkeys(wanted) if name != CLUSTER_SIZE)
        reader = replace(self.reader, columns=columns, skip_errors=False)
        with self.folder.scratch() as file:
            outcome = reader.read(shard, lambda batches: self._write(batches, columns, file))
            self.folder.put(f"rows/{shard.tag}.arrow", file)
        assert outcome.value is not None
        rows, digests = outcome.value
        if self.by_digest:
            records = np.vstack([digests, nodes_of(shard, rows)])
            write_run(self.folder, f"{DIGESTS}/{shard.tag}.u64", records)
        if self.read_bands:
            records = self.read_bands(shard, rows, outcome.tally)
            write_run(self.folder, f"{BANDS}/{shard.tag}.u64", records)
        return outcome.tally

    def _write(
        self, batches: Batches, columns: tuple[str, ...], file: IO[bytes]
    ) -> tuple[Ints, Table]:
        rows, digests = [np.empty(0, np.int64)], [np.empty((2, 0), np.uint64)]
        file.truncate(file.seek(0))
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_stream(file, schema_of(columns), options=options) as writer:
            for batch in batches:
                writer.write_batch(batch)
                rows.append(as_numpy(batch.column(ROW), np.int64))
                if self.by_digest:
                    digests.append(fingerprints(batch.column("digest")))
        return np.concatenate(rows), np.concatenate(digests, axis=1)
