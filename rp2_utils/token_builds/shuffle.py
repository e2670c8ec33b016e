"""Shuffling a split on disk.

Each copy of a document gets a seeded 64-bit key, and the split is those in the order of their keys.
The range of keys is cut into equal buckets that each fit in memory. Rounds of scattering bring
each bucket's rows together, and a bucket is sorted when it is read. The order therefore does not
depend on the number of buckets, or on the memory.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from rp2_utils.corpus.columns import INPUT_IDS, ROW
from rp2_utils.corpus.permutation import draw, key_of
from rp2_utils.dest.records import entry_of
from rp2_utils.digests import digest_of
from rp2_utils.errors import MissingFileError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints
from rp2_utils.steps.validation import IS_HELD_OUT
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import Folder
from rp2_utils.stored.records import FileEntry, Record
from rp2_utils.token_builds.copies import COPIES
from rp2_utils.token_builds.drawing import Drawn, sizes_of
from rp2_utils.work.staging import Stages, batch_writer, batches_in, rows_path

_KEY = "_key"
# The most files that a task writes at once, and about how many bytes it reads.
_FAN_OUT, _TASK_BYTES = 128, 1 << 29
# Larger writes to a bucket's file are no faster, and their rows fall out of the processor's cache.
_WRITE_BYTES = 1 << 18
# About how many bytes of copies are made at once.
_COPIED_BYTES = 4 << 20
# A key is drawn at the row's number, with the copy's number above this many bits.
_ROW_BITS = 40


class _Input(NamedTuple):
    """A file of rows. If it is a staged shard, its rows have yet to be chosen and given keys."""

    path: str
    size: int
    drawn: Drawn | None = None


@dataclass(frozen=True)
class Shuffle:
    folder: Folder
    split: str
    seed: int
    buckets: int  # at least this many are used
    bucket_bytes: int
    compression: str | None
    id_type: np.dtype[Any] | None  # that of `input_ids`, if there is such a column

    def run(self, drawn: Sequence[Drawn], stages: Stages) -> tuple[int, dict[int, list[str]]]:
        """Scatter the split's rows into buckets.

        Returns the number of buckets, and the files of each bucket that has rows.
        """
        staged = [
            _Input(rows_path(one.shard), one.sizes[self.split].bytes, _for_workers(one))
            for one in drawn
            if one.sizes[self.split].rows
        ]
        # The files for each range of buckets.
        ranges, buckets, rounds = {(0, 1): staged}, 1, 0
        for count in self._plan(stages):
            stages.history.append(f"{count} buckets")
            factor, buckets = count // buckets, count
            ranges = {(low * factor, high * factor): files for (low, high), files in ranges.items()}
            scatter = replace(self, buckets=count)._scatter
            while not rounds or any(stop - start > 1 for start, stop in ranges):
                tasks = [(span, part) for span, files in ranges.items() for part in _groups(files)]
                ranges, rounds = defaultdict(list), rounds + 1
                for entry in stages.run(f"shuffle-{self.split}-{rounds}", scatter, tasks):
                    assert entry.part
                    ranges[entry.part].append(_Input(entry.path, entry.bytes))
        return buckets, {span[0]: [one.path for one in ranges[span]] for span in sorted(ranges)}

    def _plan(self, stages: Stages) -> list[int]:
        """The numbers of buckets to scatter into, one after another, each a multiple of the last.

        An earlier run with other workers or memory may have begun with another number. Its buckets
        are kept, and divided further if they are too large for this run.
        """
        path = f"{stages.name}/plan-{self.split}-{digest_of(stages.history)}.json"
        try:
            plan = msgspec.json.decode(fetch_bytes(self.folder, path), type=list[int])
        except (MissingFileError, msgspec.DecodeError):
            plan = [self.buckets]
        if plan[-1] < self.buckets:
            plan.append(plan[-1] * math.ceil(self.buckets / plan[-1]))
        put_bytes(self.folder, path, msgspec.json.encode(plan))
        return plan

    def in_order(self, buckets: Iterable[list[str]], rows: int) -> Iterator[pa.RecordBatch]:
        """The rows of these buckets' files, in their final order.

        They come in batches of one length, so that a file's bytes do not depend on the buckets.
        """
        held: list[pa.RecordBatch] = []
        room = rows
        for paths in buckets:
            bucket = arrays.joined([one for path in paths for one in batches_in(self.folder, path)])
            order = np.argsort(arrays.as_numpy(bucket.column(_KEY), np.uint64), kind="stable")
            bucket = bucket.drop_columns([_KEY])
            while len(order):
                held.append(bucket.take(arrays.numbers(order[:room])))
                order, room = order[room:], room - len(held[-1])
                if not room:
                    yield self._as_written(held)
                    held, room = [], rows
            del bucket  # before the next is read
        if held:
            yield self._as_written(held)

    def _as_written(self, pieces: list[pa.RecordBatch]) -> pa.RecordBatch:
        batch = arrays.joined(pieces) if pieces[1:] else pieces[0]
        if self.id_type:
            return _with_ids(batch, _unpacked(batch.column(INPUT_IDS), self.id_type))
        return batch

    def _scatter(self, task: tuple[tuple[int, int], list[_Input]], stem: str) -> list[FileEntry]:
        """Divide the rows of a range of buckets among files for narrower ranges."""
        (start, stop), inputs = task
        ways = min(_FAN_OUT, stop - start)
        edges = [start + (stop - start) * n // ways for n in range(ways + 1)]
        spans, files, writers = list(pairwise(edges)), {}, {}
        with ExitStack() as stack:
            for batch in self._blocks(inputs, min(self.bucket_bytes // 2, ways * _WRITE_BYTES)):
                keys = arrays.as_numpy(batch.column(_KEY), np.uint64)
                buckets = (keys >> np.uint64(32)) * np.uint64(self.buckets) >> np.uint64(32)
                targets = np.searchsorted(edges, buckets.astype(np.int64), "right") - 1
                for way in np.unique(targets).tolist():
                    if way not in files:
                        files[way] = stack.enter_context(self.folder.scratch())
                        writers[way] = batch_writer(files[way], batch.schema, self.compression)
                    writers[way].write_batch(
                        batch.take(arrays.numbers(np.flatnonzero(targets == way)))
                    )
            for way, file in files.items():
                writers[way].close()
                self.folder.put(f"{stem}-{way}.arrow", file)
        return [
            entry_of(self.folder, f"{stem}-{way}.arrow", part=spans[way]) for way in sorted(files)
        ]

    def _blocks(self, inputs: list[_Input], block_bytes: int) -> Iterator[pa.RecordBatch]:
        """The inputs' rows with their keys, about `block_bytes` at a time."""
        held, size = [], 0
        for one in inputs:
            batches = batches_in(self.folder, one.path)
            for batch in self._with_keys(batches, one.drawn) if one.drawn else batches:
                held.append(batch)
                if (size := size + batch.nbytes) >= block_bytes:
                    yield arrays.joined(held)
                    held, size = [], 0
        if held:
            yield arrays.joined(held)

    def _with_keys(
        self, batches: Iterable[pa.RecordBatch], drawn: Drawn
    ) -> Iterator[pa.RecordBatch]:
        """The rows of a staged shard that this split uses, once for each copy and with its key."""
        key = key_of(self.seed, "place", drawn.shard.tag)
        for staged in batches:
            rows = arrays.as_numpy(staged.column(ROW), np.int64).astype(np.uint64)
            counts = drawn.copies_used(self.seed, staged, self.split)
            batch = staged.drop_columns(list({ROW, IS_HELD_OUT, COPIES} & set(staged.schema.names)))
            if self.id_type:
                batch = _with_ids(batch, _packed(batch.column(INPUT_IDS)))
            if (counts == 1).all():
                yield batch.append_column(_KEY, arrays.numbers(draw(key, rows)))
                continue
            for places, numbers in _copies_in_pieces(counts, sizes_of(staged).bytes):
                keys = draw(key, rows[places] | numbers.astype(np.uint64) << np.uint64(_ROW_BITS))
                yield batch.take(arrays.numbers(places)).append_column(_KEY, arrays.numbers(keys))


def _for_workers(drawn: Drawn) -> Drawn:
    """Without its record, which no task needs, and which can name many entries of a list."""
    return replace(drawn, record=Record())


def _copies_in_pieces(counts: Ints, sizes: Ints) -> Iterator[tuple[Ints, Ints]]:
    """For each copy, the place of its row and its number among that row's copies.

    They come in pieces, since all copies of a batch may take far more memory than the batch.
    """
    ends, first = np.cumsum(counts), 0
    while first < ends[-1]:
        copies = np.arange(first, min(ends[-1], first + _COPIED_BYTES // int(sizes.min()) + 1))
        places = ends.searchsorted(copies, "right")
        places = places[: np.cumsum(sizes[places]).searchsorted(_COPIED_BYTES) + 1]
        yield places, copies[: len(places)] - (ends - counts)[places]
        first += len(places)


def _groups(inputs: list[_Input]) -> Iterator[list[_Input]]:
    """The inputs in groups of about _TASK_BYTES, one for each task."""
    group, size = [], 0
    for one in inputs:
        group.append(one)
        if (size := size + one.size) >= _TASK_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _packed(ids: pa.Array) -> pa.Array:
    """Each document's ids as one binary value. Arrow copies that whole, but a list item by item."""
    offsets, width = arrays.as_numpy(ids.offsets, np.int32), ids.type.value_type.bit_width // 8
    data = ids.values.buffers()[1][ids.values.offset * width :]
    return pa.Array.from_buffers(pa.binary(), len(ids), [None, pa.py_buffer(offsets * width), data])


def _unpacked(packed: pa.Array, id_type: np.dtype[Any]) -> pa.Array:
    data, offsets = arrays.bytes_of(packed)
    return arrays.lists(arrays.numbers(data.view(id_type)), offsets // id_type.itemsize, None)


def _with_ids(batch: pa.RecordBatch, ids: pa.Array) -> pa.RecordBatch:
    return batch.set_column(batch.schema.get_field_index(INPUT_IDS), INPUT_IDS, ids)
