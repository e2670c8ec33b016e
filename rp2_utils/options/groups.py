"""The few options that a lower layer needs, as values of their own."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Network:
    """How to reach a web server or a bucket."""

    retry_for: float
    timeout: float
    connections: int | None
    anonymous: bool


@dataclass(frozen=True)
class ChosenSource:
    """`place` is None for the default: the public host or, for the sample, the Hub."""

    place: str | None
    is_sample: bool
    network: Network


@dataclass(frozen=True)
class Running:
    """Where a job's work is done, and which share of it."""

    workers: int | None
    scheduler: str | None
    memory: int | None
    rank: int | None
    world_size: int | None
    progress: bool
