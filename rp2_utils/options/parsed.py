"""Which options each job takes, and the checked values that it works with."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from rp2_utils.corpus.columns import ALL_COLUMNS, TYPED, UPSTREAM
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import LINE_SIGNALS, SPELLINGS
from rp2_utils.errors import UsageError
from rp2_utils.options.declared import CONFIGS, DECLARED, PARTITIONS, RECIPES, Declaration, Declared
from rp2_utils.options.groups import ChosenSource, Network, Running
from rp2_utils.options.values import only_in_ranges, unknown

SELECTORS = ("name", "snapshots", "languages", "partition", "shards", "listing")
_NETWORK = ("retry_for", "timeout", "anonymous")
_TRANSFER = ("source", *_NETWORK)
_COMPUTE = ("compute", "word_lists")
_DECONTAMINATE = ("decontaminate", "decontaminate_fields")
_STEPS = ("dedupe", "filter", *_COMPUTE, "score", "exclude", "steps", *_DECONTAMINATE, "mask")
_FETCHING = (*SELECTORS, *_TRANSFER, "connections")
_READING = (*_FETCHING, *_STEPS, "layout", "columns", "on_error")
_CLUSTER, _RANKS = ("workers", "scheduler", "progress"), ("rank", "world_size")
_EXPORT = (*_READING, "all", "format", *_CLUSTER)
_ACROSS_SHARDS = ("memory", "work_dir")
_BUDGET = ("tokens", "rows", "mix", "spread", "validation", "seed")
_TOKENS = ("tokenizer", "eos_token", "bos_token", "doc_tokens")
_BUILD = (*_TOKENS, *_BUDGET, "copies", "split", "file_size", "format")
_STATS = ("quantiles", "bounds", "write_recipe", "html", "samples")
_BLEND = ("split", "tokens", "max_epochs", "seed")
# The options of each public function or class, by its name.
ACCEPTED = {
    "plan": (*SELECTORS, *_TRANSFER, "components", "dedupe", "filter", "compute", "urls", *_BUDGET),
    "download": (*_FETCHING, "all", "components", "on_error", *_RANKS, "progress"),
    "verify": (*_FETCHING, "components", "repair", *_CLUSTER),
    "withdraw": (*SELECTORS, "components"),
    "export": (*_EXPORT, *_RANKS, "within", *_ACROSS_SHARDS),
    "near_dedupe": ("similarity", "within", *_EXPORT, *_ACROSS_SHARDS),
    "build": (*_READING, "all", *_BUILD, *_CLUSTER, *_ACROSS_SHARDS),
    "stats": (*_FETCHING, "all", *_STEPS, "on_error", *_CLUSTER, "tokenizer", *_STATS),
    "show": (*_TRANSFER, "filter", *_COMPUTE, "score"),
    "find": (*_FETCHING, "all", "on_error", *_CLUSTER),
    "inspect": (*_BLEND, "seq_len", "items", "trainer", *_NETWORK),
    "index_refresh": _TRANSFER,
    "recipes": (),
    "load_dataset": (*_READING, "validation", "progress"),
    "TokenDataset": (*_BLEND, *_NETWORK),
    "TrainingStream": (
        *_READING,
        "validation",
        "split",
        "seed",
        "shuffle",
        "epochs",
        "weights",
        *_RANKS,
    ),
}

_PUBLISHED_DEDUPE = replace(
    DECLARED["dedupe"],
    kind=replace(DECLARED["dedupe"].kind, metavar="yes|no"),
    help="Drop the published duplicates.",
)
_MIRROR = replace(
    DECLARED["source"], help="A mirror (a folder or a URL), or demo. By default the public host."
)
_ANY_PARTITION = replace(
    DECLARED["partition"], help=f"One of {', '.join(PARTITIONS)}. By default all."
)
# Options to which one job gives a meaning of its own, by job and option.
_EXCEPTIONS = {
    **{(job, "dedupe"): _PUBLISHED_DEDUPE for job in ("plan", "build", "stats", "TrainingStream")},
    **{(job, "partition"): _ANY_PARTITION for job in ("download", "verify", "withdraw")},
    ("download", "on_error"): replace(
        DECLARED["on_error"],
        help="raise (default), or skip: start even if the source holds only part of the "
        "selection. Either way, a download goes on past a failure and lists it.",
    ),
    ("download", "connections"): replace(
        DECLARED["connections"], help="How many files to fetch at once. By default 1."
    ),
    ("verify", "workers"): replace(
        DECLARED["workers"], help="How many processes to use. By default one a core, up to 8."
    ),
    **{(job, "source"): _MIRROR for job in ("plan", "download")},
    ("verify", "source"): replace(_MIRROR, help=f"Where repair fetches from. {_MIRROR.help}"),
    **{
        (job, "format"): replace(DECLARED["format"], help="parquet (default) or jsonl.")
        for job in ("export", "near_dedupe")
    },
    ("build", "format"): replace(
        DECLARED["format"],
        help="megatron (default with a tokenizer), nanotron, llmc, parquet (default without) or "
        "jsonl.",
    ),
    ("stats", "filter"): replace(
        DECLARED["filter"],
        kind=RECIPES,
        help="A recipe's name or file, or several to compare.",
    ),
    ("stats", "tokenizer"): replace(
        DECLARED["tokenizer"],
        heading="Statistics",
        help="Count tokens too. This reads the documents.",
    ),
    ("build", "split"): replace(
        DECLARED["split"],
        heading="Training set",
        help="The split that the size and mix apply to: train (default), or validation, which is "
        "then the only one written.",
    ),
    ("find", "source"): replace(
        DECLARED["source"],
        help="A mirror, an export or a build (a folder or a URL), or demo. By default the public "
        "host.",
    ),
    ("inspect", "split"): replace(DECLARED["split"], heading="Blend"),
    ("inspect", "seed"): replace(DECLARED["seed"], heading="Blend"),
    ("inspect", "tokens"): replace(
        DECLARED["tokens"],
        heading="Blend",
        help="The blend's size, such as 120B. By default the most that max_epochs allows.",
    ),
    ("index_refresh", "source"): replace(
        DECLARED["source"], help="A folder or URL with the producer's lists. By default the Hub."
    ),
}


def declaration_for(job: str, option: str) -> Declaration:
    return _EXCEPTIONS.get((job, option), DECLARED[option])


@dataclass(frozen=True, repr=False)
class Options(Declared):
    """The checked options of one job. Those that the job does not take have their defaults."""

    # Every recipe that was given. Only stats takes more than one, and `filter` is the first.
    filters: tuple[str, ...] = ()
    # The snapshots and shard numbers that only a range names. A mirror may lack some of them.
    in_ranges: frozenset[str | int] = frozenset()
    # Set while a finished build is checked or restored. It is not refused for how it was made.
    is_for_finished_build: bool = False
    # The options that the job takes. A message offers no other as a cure.
    accepted: Collection[str] = tuple(DECLARED)

    @classmethod
    def parse(cls, given: Mapping[str, object], accepted: Collection[str], job: str = "") -> Self:
        """Check and normalise what a user passed. None stands for an option's default."""
        parsed, in_ranges = {}, set()
        for name, value in given.items():
            if name not in accepted:
                raise UsageError(f"option {unknown(name, accepted)}")
            if value is None:
                continue
            parse, value = declaration_for(job, name).kind.parse, _repeatable(value)
            parsed[name] = parse_value(name, value, parse)
            if name in ("snapshots", "shards"):
                in_ranges |= only_in_ranges(value, parse)
        if "filter" in parsed:
            recipes = RECIPES.parse(parsed["filter"])
            parsed |= {"filters": recipes, "filter": next(iter(recipes), None)}
        options = cls(**parsed, in_ranges=frozenset(in_ranges), accepted=tuple(accepted))
        if (options.rank is None) != (options.world_size is None):
            raise UsageError("rank and world_size go together. Pass both, or neither.")
        if (options.rank or 0) >= (options.world_size or 1):
            raise UsageError(f"rank {options.rank} must be below world_size. Ranks count from 0.")
        return options

    @classmethod
    def of(cls, job: str, arguments: Mapping[str, object]) -> Self:
        """The options among the arguments of the public function called `job`."""
        return cls.parse({name: arguments[name] for name in ACCEPTED[job]}, ACCEPTED[job], job)

    @property
    def score_names(self) -> tuple[str, ...]:
        return tuple(name for name, _, _ in self.score)

    @property
    def network(self) -> Network:
        return Network(self.retry_for, self.timeout, self.connections, self.anonymous)

    @property
    def chosen_source(self) -> ChosenSource:
        return ChosenSource(self.source, self.name == "sample", self.network)

    @property
    def running(self) -> Running:
        return Running(
            self.workers, self.scheduler, self.memory, self.rank, self.world_size, self.progress
        )

    @property
    def buckets(self) -> tuple[str, ...]:
        """The partition's buckets. The sample configs have no tail."""
        buckets = PARTITIONS[self.partition or "all"]
        return tuple(name for name in buckets if self.name == "default" or name != "tail")

    @property
    def numbers(self) -> Collection[int]:
        """The shard numbers that were asked for and that the config has."""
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


def _repeatable(value: object) -> object:
    return list(value) if isinstance(value, Iterator) else value


def parse_value(name: str, value: object, parse: Callable[[Any], Any]) -> Any:
    """Parse a value, and turn a parser's ValueError into a UsageError that names the option."""
    try:
        return parse(value)
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def expand(asked: Sequence[str], default: Sequence[str]) -> tuple[str, ...]:
    """The columns in the order asked, with groups and short signal names spelled out."""
    groups = {"default": default, "lines": LINE_SIGNALS}
    # Option values are lower-cased, but a step's column may have capitals in its name.
    groups |= {name.lower(): [name] for name in default if name.lower() not in groups}
    chosen = (
        column
        for word in asked or ("default",)
        for column in groups.get(word, (SPELLINGS.get(word, word),))
    )
    return tuple(dict.fromkeys(chosen))


def choose_columns(
    layout: str | None, asked: Sequence[str], added: Sequence[str], optional: Sequence[str]
) -> tuple[str, ...]:
    """The columns to output, checked against those that the layout has.

    `added` columns come from steps, and join the default ones. `optional` columns are output only
    if they are asked for by name.
    """
    is_typed = layout == "typed"
    chosen = expand(asked, (*(TYPED if is_typed else UPSTREAM), *added))
    valid = (*(ALL_COLUMNS if is_typed else UPSTREAM), *added, *optional)
    for column in chosen:
        if column in valid:
            continue
        if column not in ALL_COLUMNS:
            raise UsageError(f"columns: {unknown(column, valid)}")
        raise UsageError(
            f"columns: {column} is not in the upstream layout ({', '.join(UPSTREAM)}). "
            'Pass layout="typed" (--layout typed).'
        )
    return chosen
