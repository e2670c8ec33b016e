"""Every option, declared once for the script, the functions and the commands."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from rp2_utils.corpus import values
from rp2_utils.corpus.shard import BUCKETS, NUMBERS, Shard
from rp2_utils.corpus.signals import quantile_bounds
from rp2_utils.errors import UsageError

# How many numbers of every snapshot and language each config takes.
CONFIGS = {
    "default": NUMBERS,
    "sample": NUMBERS,
    "sample-10B": 1,
    "sample-100B": 10,
    "sample-1T": 100,
}
PARTITIONS = {"all": BUCKETS, "head_middle": BUCKETS[:2], **{name: (name,) for name in BUCKETS}}

SELECTORS = ("name", "snapshots", "languages", "partition", "shards", "listing")
TRANSFER = ("source", "retry_for", "timeout", "anonymous")
READING = (*SELECTORS, *TRANSFER, "dedupe", "filter", "layout", "columns", "on_error")
_CLUSTER, _RANKS = ("workers", "scheduler"), ("rank", "world_size")
_EXPORT = (*READING, "all", "format", *_CLUSTER, *_RANKS, "memory", "work_dir")
_STATS = ("quantiles", "bounds", "write_recipe", "html", "samples")
# The options of each job, by the name of its function.
ACCEPTED = {
    "plan": (*SELECTORS, *TRANSFER, "components", "dedupe", "filter", "urls"),
    "download": (*SELECTORS, *TRANSFER, "all", "components", "on_error", "connections", *_RANKS),
    "verify": (*SELECTORS, *TRANSFER, "components", "repair", "connections", *_CLUSTER),
    "export": _EXPORT,
    "near_dedupe": ("similarity", *_EXPORT),
    "stats": (*SELECTORS, *TRANSFER, "all", "dedupe", "filter", "on_error", *_CLUSTER, *_STATS),
    "index_refresh": TRANSFER,
    "recipes": (),
}


def _option(default: object, parse: Callable[[Any], object], metavar: str, text: str) -> Any:
    """An empty `metavar` makes a flag that takes no value."""
    return field(default=default, metadata={"parse": parse, "metavar": metavar, "help": text})


def _words(value: object) -> tuple[str, ...]:
    return tuple(values.words(value))


@dataclass(frozen=True, repr=False)
class Options:
    name: str = _option("default", values.choice(*CONFIGS), "NAME", ", ".join(CONFIGS))
    source: str | None = _option(
        None,
        values.text,
        "SOURCE",
        "a folder, an http(s)://, s3:// or gs:// mirror, or demo (default: the public host)",
    )
    snapshots: tuple[str, ...] = _option(
        (), values.snapshots, "LIST", "such as 2023-06,2023-14 or 2022-05..2023-14 (default: all)"
    )
    languages: tuple[str, ...] = _option(
        (), values.languages, "LIST", "of en, de, fr, es and it (default: all)"
    )
    partition: str | None = _option(
        None,
        values.choice(*PARTITIONS),
        "NAME",
        f"{', '.join(PARTITIONS)} (default: all, or head_middle where signals are needed)",
    )
    shards: tuple[int, ...] = _option((), values.numbers, "LIST", "numbers, such as 0-9,171")
    listing: Path | None = _option(
        None, values.path, "FILE", "a text file of tags, paths or URLs, one a line"
    )
    all: bool = _option(False, values.flag, "", "take the whole corpus from the public host")

    dedupe: bool | str = _option(
        False,
        values.dedupe,
        "selection",
        "drop the published duplicates or, with 'selection', keep one copy within the selection",
    )
    filter: str | None = _option(None, values.text, "RECIPE", "a recipe's name, or a TOML file")
    layout: str = _option(
        "upstream",
        values.choice("upstream", "typed"),
        "NAME",
        "upstream (default: four string columns) or typed",
    )
    columns: tuple[str, ...] = _option(
        (), _words, "LIST", "the columns to keep; 'default' and 'lines' stand for groups"
    )

    on_error: str = _option(
        "raise",
        values.choice("raise", "skip"),
        "MODE",
        "raise (default), or skip: leave out a shard that cannot be had, and report it",
    )
    retry_for: float = _option(
        300.0, values.seconds, "SECONDS", "how long to retry without progress (default: 300)"
    )
    timeout: float = _option(
        60.0, values.timeout, "SECONDS", "how long a connection may stall (default: 60)"
    )
    anonymous: bool = _option(False, values.flag, "", "read a bucket without credentials")

    components: tuple[str, ...] = _option(
        (), values.components, "LIST", "of documents, quality_signals, duplicates and minhash"
    )
    connections: int = _option(1, values.whole(1), "N", "files to fetch at once (default: 1)")
    urls: bool = _option(False, values.flag, "", "print each file's URL, for aria2 or wget")
    repair: bool = _option(False, values.flag, "", "fetch absent and damaged files from --source")
    format: str = _option(
        "parquet", values.choice("parquet", "jsonl"), "NAME", "parquet (default) or jsonl"
    )
    workers: int | None = _option(
        None, values.whole(1), "N", "processes (default: 1; for verify, one a core)"
    )
    scheduler: str | None = _option(None, values.text, "ADDRESS", "run on this Dask scheduler")
    rank: int | None = _option(None, values.whole(0), "R", "this job's share, from 0")
    world_size: int | None = _option(None, values.whole(1), "W", "how many jobs share the work")
    similarity: str = _option("0.8", values.similarity, "S", "0.7, 0.8 (default), 0.9 or 1.0")
    memory: int = _option(
        2 * 10**9, values.size, "SIZE", "for comparing rows across shards (default: 2GB)"
    )
    work_dir: Path | None = _option(
        None, values.path, "FOLDER", "where that comparison spills (default: inside DEST)"
    )

    quantiles: tuple[float, ...] = _option(
        (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99), values.shares, "LIST", "such as 0.1,0.5,0.9"
    )
    bounds: tuple[tuple[str, float | None, float | None], ...] = _option(
        (), quantile_bounds, "LIST", "quantiles to cut at: word_count=5%:95%,ccnet_perplexity=:0.9"
    )
    write_recipe: Path | None = _option(None, values.path, "FILE", "write --bounds as a recipe")
    html: Path | None = _option(None, values.path, "FILE", "write a report with histograms")
    samples: int = _option(
        0, values.whole(0), "N", "show N documents on each side of each bound in the report"
    )

    @classmethod
    def parse(cls, given: Mapping[str, object], accepted: Collection[str]) -> Self:
        """Check and normalise what a user passed. None stands for an option's default."""
        parsed = {}
        for name, value in given.items():
            if name not in accepted:
                raise UsageError(f"option {values.unknown(name, accepted)}")
            if value is not None:
                parsed[name] = parse_value(name, value, DECLARED[name]["parse"])
        options = cls(**parsed)
        if (options.rank is None) != (options.world_size is None):
            raise UsageError("rank and world_size go together. Pass both, or neither.")
        if (options.rank or 0) >= (options.world_size or 1):
            raise UsageError(f"rank {options.rank} must be below world_size. Ranks count from 0.")
        return options

    @property
    def buckets(self) -> tuple[str, ...]:
        buckets = PARTITIONS[self.partition or "all"]
        return tuple(name for name in buckets if self.name == "default" or name != "tail")

    @property
    def numbers(self) -> Collection[int]:
        allowed = range(CONFIGS[self.name])
        return {number for number in self.shards if number in allowed} if self.shards else allowed

    def selector(self) -> Callable[[Shard], bool]:
        """A test of whether a shard passes every selector but the listing."""
        buckets, numbers = self.buckets, self.numbers
        return lambda shard: (
            shard.bucket in buckets
            and shard.number in numbers
            and (not self.languages or shard.language in self.languages)
            and (not self.snapshots or shard.snapshot in self.snapshots)
        )


DECLARED = {option.name: option.metadata for option in fields(Options)}


def parse_value(name: str, value: object, parse: Callable[[Any], Any]) -> Any:
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None
