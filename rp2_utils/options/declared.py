"""Every option, declared once. The commands, signatures and reference page come from this."""

from dataclasses import dataclass, fields
from pathlib import Path

from rp2_utils.corpus.shard import BUCKETS, NUMBERS
from rp2_utils.options import corpus_values, kinds, values
from rp2_utils.options.declaration import Declaration, under
from rp2_utils.options.declared_for_jobs import DeclaredForJobs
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


_shards, _rows, _network = under("Which shards"), under("Which rows"), under("Network")
_running, _mirror, _output = under("Running"), under("Mirror"), under("Output")


@dataclass(frozen=True, repr=False)
class _DeclaredForAll:
    name: str = _shards("default", kinds.one_of(*CONFIGS), f"The config: {', '.join(CONFIGS)}.")
    source: str | None = _shards(
        None,
        Kind(values.name_or_path, "StrPath", "SOURCE"),
        "A mirror or an export (a folder or a URL), or demo. By default the public host.",
    )
    snapshots: tuple[str, ...] = _shards(
        (),
        Kind(corpus_values.snapshots, "int | Words", "LIST"),
        "Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.",
    )
    languages: tuple[str, ...] = _shards(
        (), kinds.list_of(corpus_values.languages), "Of en, de, fr, es and it. By default all."
    )
    partition: str | None = _shards(
        None,
        kinds.one_of(*PARTITIONS),
        f"One of {', '.join(PARTITIONS)}. "
        "By default all, or head_middle for a build and where signals are needed.",
    )
    shards: tuple[int, ...] = _shards(
        (),
        Kind(corpus_values.numbers, "int | str | Iterable[int]", "LIST"),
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
    compute: str | None = _rows(
        None,
        kinds.one_of("missing", "all"),
        "Compute signals and minhash from the text: where they are missing, or for all rows.",
    )
    word_lists: Path | None = _rows(
        None,
        kinds.FOLDER,
        "For compute: a folder with lists such as stopwords/en.json and ldnoobw/en.",
    )
    steps: tuple[kinds.StepLike, ...] = _rows(
        (),
        kinds.STEPS,
        "Your own Keep, Edit and Annotate steps, or FILE.py:NAME for those in a file.",
    )
    decontaminate: tuple[Path, ...] = _rows(
        (),
        kinds.FILES,
        "Drop documents that share 13 consecutive words with a text in these files or folders.",
    )
    decontaminate_fields: tuple[str, ...] = _rows(
        (), kinds.FIELDS, "The fields of those files that count. By default every string."
    )
    mask: tuple[str, ...] = _rows(
        (), kinds.MASKS, "Of emails and ips: replace those addresses in the text by placeholders."
    )
    similarity: str = _rows(
        "0.8",
        Kind(corpus_values.similarity, "float | str", "S"),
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
        kinds.list_of(corpus_values.components),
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


@dataclass(frozen=True, repr=False)
class Declared(DeclaredForJobs, _DeclaredForAll):
    """Every option, with its default."""


DECLARED: dict[str, Declaration] = {one.name: one.metadata["declared"] for one in fields(Declared)}
