"""What keeps a run that has ended from writing, since a task on a cluster can outlive it.

A run that locks a place leaves a mark of its own there, and each write looks for that mark first.
The mark goes when the place is removed, or when a later run takes the place over.
"""

from collections.abc import Callable
from contextvars import ContextVar

from rp2_utils.errors import StorageError

# A Dask worker sets this for each task, so that it stops even while the mark is still there.
is_task_abandoned: ContextVar[Callable[[], bool]] = ContextVar("abandoned", default=lambda: False)


def refuse_abandoned_task(label: str) -> None:
    if is_task_abandoned.get()():
        raise StorageError(f"{label}: the job has ended, so its task writes nothing.")


def lost_hold(label: str, cause: str) -> StorageError:
    return StorageError(
        f"this run no longer holds {label}, so it writes nothing more: {cause}. Once no other run "
        "is at work there, run the same command again."
    )
