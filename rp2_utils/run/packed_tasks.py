"""How a task travels to a worker process, so that neither end holds its large arrays twice."""

import pickle
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, Self

import cloudpickle

# An array of this size travels beside the pickle, in pieces of this size.
_PIECE_BYTES = 1 << 20


@dataclass(frozen=True)
class PackedTask:
    pickled: bytes
    arrays: list[memoryview]

    @classmethod
    def of(cls, task: object) -> Self:
        arrays = []

        def stays_in_pickle(buffer: pickle.PickleBuffer) -> bool:
            if is_large := buffer.raw().nbytes >= _PIECE_BYTES:
                arrays.append(buffer.raw())
            return not is_large

        return cls(cloudpickle.dumps(task, 5, stays_in_pickle), arrays)

    def load(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.arrays)


def send_item(connection: Connection, item: object, task: PackedTask | None) -> None:
    """`task` is None if the worker has it already."""
    arrays = task.arrays if task else []
    connection.send((task and task.pickled, list(map(len, arrays)), pickle.dumps(item)))
    for array in arrays:
        for start in range(0, len(array), _PIECE_BYTES):
            connection.send_bytes(array[start : start + _PIECE_BYTES])


def receive_item(connection: Connection) -> tuple[PackedTask | None, bytes]:
    """Any new task, and the pickled item."""
    pickled, sizes, item = connection.recv()
    arrays = [memoryview(bytearray(size)) for size in sizes]
    for array in arrays:
        for start in range(0, len(array), _PIECE_BYTES):
            connection.recv_bytes_into(array, start)
    return pickled and PackedTask(pickled, arrays), item
