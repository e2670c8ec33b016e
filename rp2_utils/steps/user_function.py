"""Sending a user's function to workers, calling it, and finding the document on which it fails."""

import asyncio
import copy
import os
import pickle
import threading
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import cloudpickle
import pyarrow as pa

from rp2_utils.errors import StepError, UsageError

# A step that calls sys.exit() has failed like any other. Only Ctrl-C passes through.
FAILURES = (Exception, SystemExit, GeneratorExit, asyncio.CancelledError)
# The functions that this process has unpickled, so that setup() runs once if one arrives twice.
_ARRIVED: "weakref.WeakValueDictionary[str, UserFunction]" = weakref.WeakValueDictionary()
# One for each process id, because a forked child inherits a lock that another thread may hold.
_SETUP_LOCKS: dict[int, threading.Lock] = {}


class UserFunction:
    def __init__(
        self, name: str, function: Callable[[Any], Any], batched: bool, gives_lists: bool
    ) -> None:
        """With `gives_lists`, a batch's result may have a second dimension."""
        self.name, self._function = name, function
        self._batched, self._gives_lists = batched, gives_lists
        # The function after its setup(), and the id of the process in which that ran.
        self._ready, self._ready_in = function, 0
        self._key = uuid.uuid4().hex
        # A stream reads several shards on threads, and a model may not allow that.
        self._lock = threading.Lock()

    def __deepcopy__(self, _: object) -> "UserFunction":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Plain pickle, which a DataLoader uses, cannot carry a lambda or a notebook's class.
        try:
            function = cloudpickle.dumps(self._function)
            return _unpickled, (self._key, self.name, function, self._batched, self._gives_lists)
        except Exception as error:
            raise UsageError(
                f"step {self.name} cannot be sent to a worker ({error}). Make open files, locks "
                "and models in a setup() method."
            ) from None

    def setup(self) -> None:
        with _SETUP_LOCKS.setdefault(os.getpid(), threading.Lock()):
            if self._ready_in != os.getpid():
                self._set_up_here()

    def _set_up_here(self) -> None:
        self._lock = threading.Lock()  # another thread may have held it at a fork
        if hasattr(self._function, "setup"):
            try:
                # On a copy, so that the user's object keeps its identity and stays small.
                ready: Any = copy.copy(self._function)
                ready.setup()
            except FAILURES as error:
                raise self.failure("in setup()", _described(error)) from error
            self._ready = ready
        self._ready_in = os.getpid()

    def failure(self, place: str, cause: str) -> StepError:
        return StepError(f"step {self.name} failed {place}: {cause}. Mend the step, and run again.")

    def __call__(self, columns: dict[str, pa.Array]) -> Sequence[Any]:
        """A Python value for each row."""
        with self._lock:
            return (
                self._on_batch(pa.record_batch(columns))
                if self._batched
                else self._on_rows(columns)
            )

    def _on_rows(self, columns: dict[str, pa.Array]) -> list[Any]:
        results: list[Any] = []
        try:
            for values in zip(*(column.to_pylist() for column in columns.values()), strict=True):
                results.append(self._ready(dict(zip(columns, values, strict=True))))
        except FAILURES as error:
            cause = _described(error)
            if isinstance(error, KeyError):
                cause += (
                    f". A row has {', '.join(columns)}, and the step's `columns` can add others"
                )
            raise self.failure(f"on {columns['doc_id'][len(results)]}", cause) from error
        return results

    def _on_batch(self, batch: pa.RecordBatch) -> list[Any]:
        try:
            result = self._ready(batch)
            is_table = len(getattr(result, "shape", ())) > 1 and not self._gives_lists
            is_unordered = isinstance(result, Mapping | Set | str | bytes)
            as_list = getattr(result, "to_pylist", None) or getattr(result, "tolist", None)
            results = list(as_list() if as_list else result)
        except FAILURES as error:
            raise self.failure(_place_of(self._culprits(batch)), _described(error)) from error
        if is_table or is_unordered:
            shape = f" of shape {tuple(result.shape)}" if is_table else ""
            cause = f"it returned a {type(result).__name__}{shape}, and not one value for each row"
            raise self.failure(_place_of(batch), cause)
        if len(results) != len(batch):
            cause = f"it returned {len(results):,} values for {len(batch):,} rows"
            raise self.failure(_place_of(batch), cause)
        return results

    def _culprits(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The smallest part of a failing batch that halving shows to fail by itself."""
        middle = len(batch) // 2
        for half in (batch.slice(0, middle), batch.slice(middle)) if middle else ():
            try:
                self._ready(half)
            except FAILURES:
                return self._culprits(half)
        return batch


def _place_of(batch: pa.RecordBatch) -> str:
    ids = batch.column("doc_id")
    return f"on {ids[0]}" if len(ids) == 1 else f"on the batch from {ids[0]} to {ids[-1]}"


def _described(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error)[:500]}".rstrip(".")


def _unpickled(key: str, name: str, function: bytes, *how: bool) -> UserFunction:
    if known := _ARRIVED.get(key):
        return known
    try:
        new = UserFunction(name, pickle.loads(function), *how)
    except FAILURES as error:
        raise StepError(
            f"step {name} cannot be loaded in a worker ({_described(error)}). Install what it "
            "imports on every worker."
        ) from error
    new._key = key
    return _ARRIVED.setdefault(key, new)
