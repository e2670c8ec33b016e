"""Where a job's time goes.

A thread that works for a job has a clock, which charges each moment to one part: the innermost
`spent` block. So parts never overlap, and they add up to the whole. Without a clock, as in a
stream or a thread that fetches ahead, nothing is measured.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import wraps
from time import perf_counter
from typing import Any, NamedTuple, ParamSpec, TypeVar

from rp2_utils.reports import Seconds, TimedReport

T = TypeVar("T")
P = ParamSpec("P")
R = TypeVar("R", bound=TimedReport)


class Part(NamedTuple):
    """A field of `Seconds` and, for the steps and passes, a name in it."""

    field: str
    name: str = ""


WAITING, READING, WRITING, OTHER = map(Part, ("waiting", "reading", "writing", "other"))
# A job's own thread waits for its workers, whose time is counted in its place.
IDLE = Part("idle")
Times = Mapping[Part, float]


def step_named(name: str) -> Part:
    return Part("steps", name)


def pass_named(name: str) -> Part:
    return Part("passes", name)


class _Clock:
    def __init__(self, part: Part) -> None:
        self.times: dict[Part, float] = defaultdict(float)
        self._part, self._since = part, perf_counter()

    def switch(self, part: Part) -> Part:
        """Charge the time so far, and return the part that got it."""
        earlier, now = self._part, perf_counter()
        self.times[earlier] += now - self._since
        self._part, self._since = part, now
        return earlier


class _Running(threading.local):
    clock: _Clock | None = None


_running = _Running()


@contextmanager
def _clocked(part: Part) -> Iterator[Times]:
    """Give the thread a new clock. The times are complete when the block ends."""
    outer, clock = _running.clock, _Clock(part)
    _running.clock = clock
    try:
        yield clock.times
    finally:
        clock.switch(part)
        _running.clock = outer


@contextmanager
def spent(part: Part) -> Iterator[None]:
    """Charge the block to this part. It must not yield: use `charged` for a generator."""
    if not (clock := _running.clock):
        yield
        return
    earlier = clock.switch(part)
    try:
        yield
    finally:
        clock.switch(earlier)


def charged(part: Part, items: Iterable[T]) -> Iterator[T]:
    """The items. Making each is charged to this part, and using it is not."""
    iterator = iter(items)
    while True:
        with spent(part):
            try:
                item = next(iterator)
            except StopIteration:
                return
        yield item


def add_to_job(times: Times, factor: float = 1.0) -> None:
    if clock := _running.clock:
        for part, seconds in times.items():
            clock.times[part] += seconds * factor


@dataclass(frozen=True)
class TimedTask:
    """A task that gives its times beside its result. What nothing else claims goes to `part`."""

    task: Callable[[Any], Any]
    part: Part

    def __call__(self, item: Any) -> tuple[Any, Times]:
        with _clocked(self.part) as times:
            result = self.task(item)
        return result, times


def timed(job: Callable[P, R]) -> Callable[P, R]:
    """Fill in the `seconds` of a job's report. That is after the job has stored all it stores."""

    @wraps(job)
    def run(*args: P.args, **keywords: P.kwargs) -> R:
        started = perf_counter()
        with _clocked(OTHER) as times:
            report = job(*args, **keywords)
        return replace(report, seconds=seconds_of(times, perf_counter() - started))

    return run


def seconds_of(times: Times, elapsed: float) -> Seconds:
    fields: dict[str, Any] = {"steps": {}, "passes": {}}
    for part, seconds in times.items():
        if part.name:
            fields[part.field][part.name] = round(seconds, 3)
        elif part != IDLE:
            fields[part.field] = round(seconds, 3)
    return Seconds(round(elapsed, 3), **fields)
