"""Writing one shard of an export. Its file gets its name only when the shard is known right."""

from dataclasses import dataclass

from rp2_utils.corpus.shard import Shard
from rp2_utils.dedupe.survivors import Survivors
from rp2_utils.errors import storage_errors
from rp2_utils.read.reader import Batches, ShardReader
from rp2_utils.read.rows import Outcome
from rp2_utils.run.destination import Destination
from rp2_utils.run.records import FileEntry
from rp2_utils.writers.parquet import Parquet
from rp2_utils.writers.writer import Writer


@dataclass(frozen=True)
class ShardWriter:
    reader: ShardReader
    dest: Destination
    writer: Writer

    def __call__(self, shard: Shard) -> Outcome[list[FileEntry]]:
        store, path, files = self.dest.store, f"data/{shard.tag}{self.writer.suffixes[0]}", []
        with store.scratch() as file, storage_errors(f"{store.label}/{path}"):

            def write(batches: Batches) -> None:
                file.truncate(file.seek(0))
                self.writer.write(batches, self.reader.schema, [file])

            outcome = self.reader.read(shard, write)
            # Some readers choke on a file with no rows.
            if rows := outcome.tally.rows_kept:
                files.append(self.dest.write(path, file, rows))
        if isinstance(self.reader, Survivors) and self.reader.clusters and not outcome.error:
            path, members = f"clusters/{shard.tag}.parquet", self.reader.dropped_members(shard)
            with store.scratch() as file, storage_errors(f"{store.label}/{path}"):
                Parquet().write([members], members.schema, [file])
                files.append(self.dest.write(path, file, len(members)))
        return Outcome(files, outcome.tally, outcome.error, outcome.inputs)
