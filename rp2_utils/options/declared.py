"""Every option, declared once. The commands, signatures and reference page come from this."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rp2_utils.corpus.shard import BUCKETS, NUMBERS
from rp2_utils.options import values
from rp2_utils.options.copies import CopyRule, copy_rules

# Each config takes the shards whose number is below this.
CONFIGS = {
    "default": NUMBERS,
    "sample": NUMBERS,
    "sample-10B": 1,
    "sample-100B": 10,
    "sample-1T": 100,
}
PARTITIONS = {"all": BUCKETS, "head_middle": BUCKETS[:2], **{name: (name,) for name in BUCKETS}}

StrPath = str | os.PathLike[str]
# A string with commas, or the items one by one.
Words = str | Iterable[str]
# The parts of a blend: one, several, or each with its weight.
Parts = StrPath | Iterable[StrPath] | Mapping[Any, float | None]


class UserStep:
    """The base of Keep, Edit and Annotate."""

    function: Callable[[Any], Any]
    name: str | None
    columns: tuple[str, ...]
    batched: bool
    version: str | None
    type_name: str | None = None


# A step, or "FILE.py:NAME".
StepLike = UserStep | str


@dataclass(frozen=True)
class Kind:
    """How an option's value is parsed, and how its type is shown."""

    parse: Callable[[Any], Any]
    # The type in the public signatures.
    annotation: str
    # The placeholder in `--help`, which is empty for a flag. An option may be repeated if this is
    # "LIST", whose values are joined, or if it ends in "...", whose values are kept apart.
    metavar: str


def one_of(*names: str) -> Kind:
    return Kind(values.choice(*names), "str", "NAME")


def list_of(parse: Callable[[Any], Any]) -> Kind:
    return Kind(parse, "Words", "LIST")


def count(least: int) -> Kind:
    return Kind(values.whole(least), "int", "N")


def _steps(value: object) -> tuple[StepLike, ...]:
    for step in (steps := values.several(value)):
        if not isinstance(step, UserStep | str):
            raise ValueError(f"{step!r} is no step. Wrap it in rp2_utils.Keep, Edit or Annotate.")
    return tuple(steps)


def _epochs(value: object) -> int | str:
    return "auto" if str(value).strip().lower() == "auto" else values.whole(1)(value)


STEPS = Kind(_steps, "StepLike | Iterable[StepLike]", "FILE.py:NAME...")
FILES = Kind(values.files, "StrPath | Iterable[StrPath]", "FILE...")
RECIPES = Kind(values.recipes, "StrPath | Iterable[StrPath]", "RECIPE...")
FLAG = Kind(values.flag, "bool", "")
NAME = Kind(values.text, "str", "NAME")
WORDS = list_of(lambda value: tuple(values.words(value)))
FILE = Kind(values.path, "StrPath", "FILE")
FOLDER = Kind(values.path, "StrPath", "FOLDER")
SIZE = Kind(values.size, "int | str", "SIZE")
LANGUAGE_SHARES = Kind(values.language_shares, "str | Mapping[str, float]", "LIST")
AMOUNT = Kind(values.amount, "int | float | str", "N")
TOKEN = Kind(values.exact_text, "str", "TOKEN")


@dataclass(frozen=True)
class Declaration:
    """An option's heading in `--help`, its kind and its help text."""

    heading: str
    kind: Kind
    help: str


def under(heading: str) -> Callable[[object, Kind, str], Any]:
    """A function that declares options, as dataclass fields, under this heading of `--help`."""

    def option(default: object, kind: Kind, text: str) -> Any:
        return field(default=default, metadata={"declared": Declaration(heading, kind, text)})

    return option


_shards, _rows, _network = under("Which shards"), under("Which rows"), under("Network")
_running, _mirror, _output = under("Running"), under("Mirror"), under("Output")
_build, _stats, _training = under("Training set"), under("Statistics"), under("Training")
_blend = under("Blend")


@dataclass(frozen=True, repr=False)
class Declared:
    """Every option, with its default."""

    name: str = _shards("default", one_of(*CONFIGS), f"The config: {', '.join(CONFIGS)}.")
    source: str | None = _shards(
        None,
        Kind(values.name_or_path, "StrPath", "SOURCE"),
        "A mirror or an export (a folder or a URL), or demo. By default the public host.",
    )
    snapshots: tuple[str, ...] = _shards(
        (),
        Kind(values.snapshots, "int | Words", "LIST"),
        "Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.",
    )
    languages: tuple[str, ...] = _shards(
        (), list_of(values.languages), "Of en, de, fr, es and it. By default all."
    )
    partition: str | None = _shards(
        None,
        one_of(*PARTITIONS),
        f"One of {', '.join(PARTITIONS)}. "
        "By default all, or head_middle for a build and where signals are needed.",
    )
    shards: tuple[int, ...] = _shards(
        (),
        Kind(values.numbers, "int | str | Iterable[int]", "LIST"),
        "Shard numbers from 0 to 4999, such as 0-9,171. By default all.",
    )
    listing: str | None = _shards(
        None,
        Kind(values.url_or_path, "StrPath", "FILE"),
        "A text file or URL with one tag, path or URL on each line.",
    )
    all: bool = _shards(False, FLAG, "Take the whole corpus from the public host.")

    dedupe: bool | str = _rows(
        False,
        Kind(values.dedupe, "bool | str", "selection"),
        "Drop the published duplicates or, with 'selection', keep one copy within the selection.",
    )
    filter: str | None = _rows(
        None, Kind(values.name_or_path, "StrPath", "RECIPE"), "A recipe's name, or a TOML file."
    )
    compute: str | None = _rows(
        None,
        one_of("missing", "all"),
        "missing or all: compute signals and minhash from the text, for those rows.",
    )
    word_lists: Path | None = _rows(
        None,
        FOLDER,
        "For compute: a folder with lists such as stopwords/en.json and ldnoobw/en.",
    )
    score: tuple[tuple[str, str, str], ...] = _rows(
        (),
        Kind(values.scores, "Words | Mapping[str, str]", "NAME=MODEL:LABEL..."),
        "Add the column NAME: the probability of LABEL under a fastText classifier, which is a "
        "file, a repository on the Hub, or the toy `demo`.",
    )
    steps: tuple[StepLike, ...] = _rows(
        (),
        STEPS,
        "Your own Keep, Edit and Annotate steps. FILE.py:NAME names those in a file.",
    )
    exclude: tuple[str, ...] = _rows(
        (),
        Kind(values.places, "StrPath | Iterable[StrPath]", "PATH..."),
        "Leave out the texts of a finished build, or what a text file names by domain, URL, id or "
        "digest. A text goes with its copies.",
    )
    decontaminate: tuple[Path, ...] = _rows(
        (),
        FILES,
        "Drop documents that share 13 consecutive words with a text in these files or folders.",
    )
    decontaminate_fields: tuple[str, ...] = _rows(
        (),
        list_of(values.field_names),
        "The fields of those files that count. By default every string.",
    )
    mask: tuple[str, ...] = _rows(
        (),
        list_of(values.masks),
        "Of emails and ips: replace those addresses by placeholders, in every column.",
    )
    similarity: str = _rows(
        "0.8",
        Kind(values.similarity, "float | str", "S"),
        "How alike near-duplicates are: 0.7, 0.8 (default), 0.9 or 1.0.",
    )

    within: str | None = _rows(
        None,
        one_of("snapshot"),
        "With 'snapshot', near-dedupe and dedupe selection compare rows only within each snapshot.",
    )

    layout: str | None = _output(
        None, one_of("upstream", "typed"), "upstream (default: four string columns) or typed."
    )
    columns: tuple[str, ...] = _output(
        (), WORDS, "The columns to keep. 'default' and 'lines' stand for groups."
    )
    format: str | None = _output(
        None,
        NAME,
        "parquet (default) or jsonl. A build also has "
        "megatron (its default with a tokenizer), nanotron and llmc.",
    )

    on_error: str = _network(
        "raise",
        one_of("raise", "skip"),
        "raise (default), or skip: leave out a shard that cannot be had, and report it.",
    )
    connections: int | None = _network(
        None, count(1), "How many files each worker fetches at once. By default 1."
    )
    retry_for: float = _network(
        300.0,
        Kind(values.seconds, "float", "SECONDS"),
        "How many seconds to retry without progress. By default 300.",
    )
    timeout: float = _network(
        60.0,
        Kind(values.timeout, "float", "SECONDS"),
        "How many seconds a connection may stall. By default 60.",
    )
    anonymous: bool = _network(False, FLAG, "Use a bucket without credentials.")

    components: tuple[str, ...] = _mirror(
        (),
        list_of(values.components),
        "Of documents, quality_signals, duplicates and minhash.",
    )
    urls: bool = _mirror(False, FLAG, "Give each file's URL, for aria2 or wget.")
    repair: bool = _mirror(False, FLAG, "Fetch absent and damaged files from the source.")

    workers: int | None = _running(None, count(1), "How many processes to use. By default 1.")
    scheduler: str | None = _running(
        None,
        Kind(values.text, "str", "ADDRESS"),
        "Run on the Dask scheduler at this address or, with slurm, on all tasks of the allocation.",
    )
    rank: int | None = _running(None, count(0), "Which share of the work to do, from 0.")
    world_size: int | None = _running(None, count(1), "How many ranks share the work.")
    memory: int | None = _running(
        None,
        SIZE,
        "For work across shards, shared by the workers, or for each with a scheduler. By default "
        "2GB, or 500MB a worker if more.",
    )
    work_dir: Path | None = _running(
        None, FOLDER, "Where work across shards keeps its files. By default inside DEST."
    )
    progress: bool = _running(True, FLAG, "Show progress on stderr.")

    tokenizer: str | None = _build(
        None,
        Kind(values.name_or_path, "StrPath", "NAME"),
        "A Hub name or NAME@REVISION, a folder, a tokenizer.json, or bytes (built in: 256 ids and "
        "an end token).",
    )
    eos_token: str | None = _build(
        None,
        TOKEN,
        "Ends each document. By default the one that the tokenizer's files name. Required if that "
        "one ends a turn of a chat.",
    )
    bos_token: str | None = _build(
        None,
        TOKEN,
        "Starts each document, or is none. Required if the tokenizer's files ask for one. In llmc, "
        "it takes the end token's place.",
    )
    doc_tokens: tuple[int | None, int | None] | None = _build(
        None,
        Kind(values.amount_range, "str | tuple[int | None, int | None]", "MIN:MAX"),
        "Keep documents of this many tokens, start and end included, such as 8192:131072 or :2048.",
    )
    tokens: int | None = _build(
        None, AMOUNT, "The size of the train split, such as 100B or 2e9. By default all."
    )
    rows: int | None = _build(None, AMOUNT, "The size of the train split, in documents.")
    mix: tuple[tuple[str, float], ...] = _build(
        (),
        LANGUAGE_SHARES,
        "Each language's share of that size, such as en=50,de=30,it=20. By default as they come.",
    )
    copies: tuple[CopyRule, ...] = _build(
        (),
        Kind(copy_rules, "Words | Mapping[str, str]", "COLUMN=FROM:COUNT..."),
        "Keep or repeat documents by a column. quality=40%:1,80%:3 drops each language's lowest "
        "40%, takes the next 40% once, and the rest 3 times. Without %, a bound is a value.",
    )
    spread: bool = _build(
        False, FLAG, "Draw from all selected snapshots. By default the newest come first."
    )
    validation: float = _build(
        0.0,
        Kind(values.small_share, "float | str", "SHARE"),
        "The share of documents to hold out, such as 0.1% or 0.001. By default none.",
    )
    seed: int = _build(0, count(0), "Decides every random choice. By default 0.")
    file_size: int | None = _build(
        None,
        SIZE,
        "About how large each file is. By default 1GB (llmc: 200MB), and more in a large build.",
    )

    quantiles: tuple[float, ...] = _stats(
        (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99),
        Kind(values.shares, "float | str | Iterable[float | str]", "LIST"),
        "The quantiles to report, such as 0.1,0.5,0.9. The command then shows all signals.",
    )
    bounds: tuple[tuple[str, float | None, float | None], ...] = _stats(
        (),
        Kind(values.quantile_bounds, "Words | Mapping[str, Sequence[float | str | None]]", "LIST"),
        "Quantiles to cut at, such as word_count=5%:95%,ccnet_perplexity=:0.9.",
    )
    write_recipe: Path | None = _stats(None, FILE, "Write the bounds to this recipe file.")
    html: Path | None = _stats(None, FILE, "Write a page with charts to this file.")
    samples: int = _stats(
        0,
        count(0),
        "On the page, show this many documents for each rule and each side of a bound.",
    )

    split: str = _training(
        "train", one_of("train", "validation"), "train (default), or validation."
    )
    shuffle: bool = _training(True, FLAG, "Shuffle shards and rows, anew for each epoch.")
    epochs: int | str = _training(
        "auto",
        Kind(_epochs, "int | str", "N"),
        "How often a pass reads the data. None never ends. By default once, but ranks of "
        "torch.distributed among which the stream divides the rows must choose.",
    )
    weights: tuple[tuple[str, float], ...] = _training(
        (),
        LANGUAGE_SHARES,
        "Each language's share of the rows, such as en=3,it=1. Needs epochs=None.",
    )

    max_epochs: float = _blend(
        1.0,
        Kind(values.epochs, "float", "N"),
        "How often a part may be read at most. By default 1.",
    )
    seq_len: int | None = _blend(None, count(1), "The number of tokens in an item.")
    items: tuple[int, ...] = _blend(
        (),
        Kind(values.item_numbers, "int | str | Iterable[int]", "LIST"),
        "Show the documents in these items of TokenDataset, such as 7,98311 or 8-15.",
    )
    trainer: str | None = _blend(
        None,
        one_of("megatron", "nanotron"),
        "Give the blend as the arguments of megatron or nanotron.",
    )


DECLARED: dict[str, Declaration] = {one.name: one.metadata["declared"] for one in fields(Declared)}
