"""Every option, declared once. The commands, signatures and reference page are made from this."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from rp2_utils.corpus.shard import BUCKETS, NUMBERS
from rp2_utils.options import kinds, values
from rp2_utils.options.kinds import Kind

# How many numbers of every snapshot and language each config takes.
CONFIGS = {
    "default": NUMBERS,
    "sample": NUMBERS,
    "sample-10B": 1,
    "sample-100B": 10,
    "sample-1T": 100,
}
PARTITIONS = {"all": BUCKETS, "head_middle": BUCKETS[:2], **{name: (name,) for name in BUCKETS}}


@dataclass(frozen=True)
class Declaration:
    heading: str
    kind: Kind
    help: str


def _under(heading: str) -> Callable[[object, Kind, str], Any]:
    def option(default: object, kind: Kind, text: str) -> Any:
        return field(default=default, metadata={"declared": Declaration(heading, kind, text)})

    return option


_shards, _rows, _network = _under("Which shards"), _under("Which rows"), _under("Network")
_running, _mirror, _output = _under("Running"), _under("Mirror"), _under("Output")
_build, _stats, _training = _under("Training set"), _under("Statistics"), _under("Training")


@dataclass(frozen=True, repr=False)
class Declared:
    name: str = _shards("default", kinds.one_of(*CONFIGS), f"The config: {', '.join(CONFIGS)}.")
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
        (), kinds.list_of(values.languages), "Of en, de, fr, es and it. By default all."
    )
    partition: str | None = _shards(
        None,
        kinds.one_of(*PARTITIONS),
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
    all: bool = _shards(False, kinds.FLAG, "Take the whole corpus from the public host.")

    dedupe: bool | str = _rows(
        False,
        Kind(values.dedupe, "bool | str", "selection"),
        "Drop the published duplicates or, with 'selection', keep one copy within the selection.",
    )
    filter: str | None = _rows(
        None, Kind(values.name_or_path, "StrPath", "RECIPE"), "A recipe's name, or a TOML file."
    )
    similarity: str = _rows(
        "0.8",
        Kind(values.similarity, "float | str", "S"),
        "How alike near-duplicates are: 0.7, 0.8 (default), 0.9 or 1.0.",
    )

    layout: str | None = _output(
        None, kinds.one_of("upstream", "typed"), "upstream (default: four string columns) or typed."
    )
    columns: tuple[str, ...] = _output(
        (), kinds.WORDS, "The columns to keep. 'default' and 'lines' stand for groups."
    )
    format: str | None = _output(
        None,
        kinds.NAME,
        "parquet (default) or jsonl. A build also has "
        "megatron (its default with a tokenizer) and nanotron.",
    )

    on_error: str = _network(
        "raise",
        kinds.one_of("raise", "skip"),
        "raise (default), or skip: leave out a shard that cannot be had, and report it.",
    )
    connections: int | None = _network(
        None, kinds.count(1), "How many files each worker fetches at once. By default 1."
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
    anonymous: bool = _network(False, kinds.FLAG, "Use a bucket without credentials.")

    components: tuple[str, ...] = _mirror(
        (),
        kinds.list_of(values.components),
        "Of documents, quality_signals, duplicates and minhash.",
    )
    urls: bool = _mirror(False, kinds.FLAG, "Give each file's URL, for aria2 or wget.")
    repair: bool = _mirror(False, kinds.FLAG, "Fetch absent and damaged files from the source.")

    workers: int | None = _running(
        None, kinds.count(1), "How many processes to use. By default 1; for verify, one a core."
    )
    scheduler: str | None = _running(
        None, Kind(values.text, "str", "ADDRESS"), "Run on the Dask scheduler at this address."
    )
    rank: int | None = _running(None, kinds.count(0), "Which share of the work to do, from 0.")
    world_size: int | None = _running(None, kinds.count(1), "How many ranks share the work.")
    memory: int | None = _running(
        None,
        kinds.SIZE,
        "For work across shards, shared by the workers. By default 2GB, or 500MB a worker if more.",
    )
    work_dir: Path | None = _running(
        None, kinds.FOLDER, "Where work across shards keeps its files. By default inside DEST."
    )
    progress: bool = _running(True, kinds.FLAG, "Show progress on stderr.")

    tokenizer: str | None = _build(
        None,
        Kind(values.name_or_path, "StrPath", "NAME"),
        "A Hub name, a folder, a tokenizer.json, or bytes (built in: 256 ids and an end token).",
    )
    eos_token: str | None = _build(
        None, kinds.TOKEN, "Ends each document. By default the one that the tokenizer's files name."
    )
    bos_token: str | None = _build(None, kinds.TOKEN, "Starts each document. By default none.")
    tokens: int | None = _build(
        None, kinds.AMOUNT, "The size of the train split, such as 100B or 2e9. By default all."
    )
    rows: int | None = _build(None, kinds.AMOUNT, "The size of the train split, in documents.")
    mix: tuple[tuple[str, float], ...] = _build(
        (),
        kinds.LANGUAGE_SHARES,
        "Each language's share of that size, such as en=50,de=30,it=20. By default as they come.",
    )
    spread: bool = _build(
        False, kinds.FLAG, "Draw from all selected snapshots. By default the newest come first."
    )
    validation: float = _build(
        0.0,
        Kind(values.small_share, "float | str", "SHARE"),
        "The share of documents to hold out, such as 0.1% or 0.001. By default none.",
    )
    seed: int = _build(0, kinds.count(0), "Decides every random choice. By default 0.")
    file_size: int = _build(10**9, kinds.SIZE, "About how large each file is. By default 1GB.")

    quantiles: tuple[float, ...] = _stats(
        (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99),
        Kind(values.shares, "float | str | Iterable[float | str]", "LIST"),
        "The quantiles to report, such as 0.1,0.5,0.9.",
    )
    bounds: tuple[tuple[str, float | None, float | None], ...] = _stats(
        (), kinds.BOUNDS, "Quantiles to cut at, such as word_count=5%:95%,ccnet_perplexity=:0.9."
    )
    write_recipe: Path | None = _stats(None, kinds.FILE, "Write the bounds to this recipe file.")
    html: Path | None = _stats(None, kinds.FILE, "Write a page with charts to this file.")
    samples: int = _stats(
        0, kinds.count(0), "Show this many documents on each side of each bound, on the page."
    )

    split: str = _training(
        "train", kinds.one_of("train", "validation"), "train (default), or validation."
    )
    shuffle: bool = _training(True, kinds.FLAG, "Shuffle shards and rows, anew for each epoch.")
    epochs: int | None = _training(1, kinds.count(1), "How many passes to make. None never ends.")
    weights: tuple[tuple[str, float], ...] = _training(
        (),
        kinds.LANGUAGE_SHARES,
        "Each language's share of the rows, such as en=3,it=1. Needs epochs=None.",
    )


DECLARED: dict[str, Declaration] = {one.name: one.metadata["declared"] for one in fields(Declared)}
