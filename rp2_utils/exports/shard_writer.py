"""Writing one shard of an export. Its file gets its name only when the shard is known right."""

from dataclasses import dataclass
from typing import IO

from rp2_utils.corpus.shard import Shard
from rp2_utils.dedupe.survivors import Survivors
from rp2_utils.errors import storage_errors
from rp2_utils.request.freshness import FileEntry, publish
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.reader import Batches, ShardReader
from rp2_utils.transfer.source import Store
from rp2_utils.writers.parquet import Parquet
from rp2_utils.writers.writer import Writer


@dataclass(frozen=True)
class ShardWriter:
    reader: ShardReader
    store: Store
    writer: Writer

    def __call__(self, shard: Shard) -> Outcome[list[FileEntry]]:
        path, files = f"data/{shard.tag}{self.writer.suffixes[0]}", []
        with self.store.scratch() as file, storage_errors(f"{self.store.label}/{path}"):

            def write(batches: Batches) -> None:
                file.truncate(file.seek(0))
                self.writer.write(batches, self.reader.schema, [file])

            outcome = self.reader.read(shard, write)
            # Some readers choke on a file with no rows.
            if rows := outcome.tally.rows_kept:
                files.append(self._publish(path, file, rows))
            else:
                self.store.delete(path)
        if isinstance(self.reader, Survivors) and self.reader.clusters:
            path = f"clusters/{shard.tag}.parquet"
            if outcome.error:
                self.store.delete(path)
            else:
                members = self.reader.dropped_members(shard)
                with self.store.scratch() as file, storage_errors(path):
                    Parquet().write([members], members.schema, [file])
                    files.append(self._publish(path, file, len(members)))
        return Outcome(files, outcome.tally, outcome.error, outcome.inputs)

    def _publish(self, path: str, file: IO[bytes], rows: int) -> FileEntry:
        return {"path": path, "rows": rows} | publish(self.store, path, file)
