"""Shards whose rows wait in a work folder for a second pass, each with its receipt."""

import json
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import FileError, storage_errors
from rp2_utils.read.tally import Tally
from rp2_utils.request.freshness import FileEntry, Freshness, Receipt, are_intact
from rp2_utils.request.outcome import Outcome
from rp2_utils.request.request import Request
from rp2_utils.run.stages import read_receipt
from rp2_utils.transfer.fetch import put_bytes
from rp2_utils.transfer.folder import Folder


def rows_path(shard: Shard) -> str:
    return f"rows/{shard.tag}.arrow"


def receipt_path(shard: Shard) -> str:
    return f"rows/{shard.tag}.json"


def batch_writer(file: IO[bytes], schema: pa.Schema, compression: str | None = "zstd") -> Any:
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    return pa.ipc.new_stream(file, schema, options=options)


def batches_in(folder: Folder, path: str) -> Iterator[pa.RecordBatch]:
    with storage_errors(folder.root / path), pa.OSFile(str(folder.root / path)) as file:
        yield from pa.ipc.open_stream(file, options=pa.ipc.IpcReadOptions(use_threads=False))


def staged_receipt(folder: Folder, shard: Shard) -> Receipt:
    """Empty if the shard is not staged."""
    return read_receipt(folder, receipt_path(shard))


def outcome_in(receipt: Receipt) -> Outcome[None]:
    error = FileError.about(*receipt["error"]) if receipt["error"] else None
    return Outcome(None, Tally.from_json(receipt["tally"]), error, receipt.get("inputs", {}))


class StagedShards:
    def __init__(self, folder: Folder, request: Request) -> None:
        self._folder, self._reader = folder, request.reader
        self.freshness = Freshness(request)

    def is_sound(self, shard: Shard, receipt: Receipt) -> bool:
        if not receipt or receipt["error"] or receipt["listed"] != self._reader.listed(shard):
            return False
        is_whole = are_intact(self._folder, receipt["files"])
        return is_whole and self.freshness.is_current(shard, receipt)

    def record(self, shard: Shard, outcome: Outcome[list[FileEntry]]) -> Receipt:
        error = outcome.error
        receipt = self.freshness.made_from(shard, outcome) | {
            "listed": self._reader.listed(shard),
            "tally": outcome.tally.to_json(),
            "error": error and [error.path, str(error).removeprefix(f"{error.path}: ")],
            "files": outcome.value or [],
        }
        put_bytes(self._folder, receipt_path(shard), json.dumps(receipt).encode())
        return receipt
