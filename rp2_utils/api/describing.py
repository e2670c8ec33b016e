"""The public functions that describe data without writing it.

Each imports its job when it is called, so that `import rp2_utils` stays quick.
"""

from collections.abc import Iterable, Mapping, Sequence

from rp2_utils.options.declared import Parts, StepLike, StrPath, Words
from rp2_utils.options.parsed import Options
from rp2_utils.options.values import suggests_keywords
from rp2_utils.reports import (
    FindReport,
    InspectReport,
    PlanReport,
    RecipesReport,
    ShowReport,
    StatsReport,
)


@suggests_keywords
def plan(
    *,
    name: str = "default",
    snapshots: int | Words | None = None,
    languages: Words | None = None,
    partition: str | None = None,
    shards: int | str | Iterable[int] | None = None,
    listing: StrPath | None = None,
    source: StrPath | None = None,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
    components: Words | None = None,
    dedupe: bool | str = False,
    filter: StrPath | None = None,
    compute: str | None = None,
    urls: bool = False,
    tokens: int | float | str | None = None,
    rows: int | float | str | None = None,
    mix: str | Mapping[str, float] | None = None,
    spread: bool = False,
    validation: float | str = 0.0,
    seed: int = 0,
) -> PlanReport:
    """Count a selection's shards, files and listed gaps, and estimate its size.

    It works offline, except for a listing that is a URL and the first use of the `sample` config.

    Options:
        name: The config: default, sample, sample-10B, sample-100B, sample-1T.
        snapshots: Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.
        languages: Of en, de, fr, es and it. By default all.
        partition: One of all, head_middle, head, middle, tail. By default all, or head_middle for a
            build and where signals are needed.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        source: A mirror (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        components: Of documents, quality_signals, duplicates and minhash.
        dedupe: Drop the published duplicates.
        filter: A recipe's name, or a TOML file.
        compute: missing or all: compute signals and minhash from the text, for those rows.
        urls: Give each file's URL, for aria2 or wget.
        tokens: The size of the train split, such as 100B or 2e9. By default all.
        rows: The size of the train split, in documents.
        mix: Each language's share of that size, such as en=50,de=30,it=20. By default as they come.
        spread: Draw from all selected snapshots. By default the newest come first.
        validation: The share of documents to hold out, such as 0.1% or 0.001. By default none.
        seed: Decides every random choice. By default 0.
    """
    from rp2_utils.statistics.plan import plan as run

    return run(Options.of("plan", locals()))


@suggests_keywords
def stats(
    *,
    name: str = "default",
    snapshots: int | Words | None = None,
    languages: Words | None = None,
    partition: str | None = None,
    shards: int | str | Iterable[int] | None = None,
    listing: StrPath | None = None,
    source: StrPath | None = None,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
    connections: int | None = None,
    all: bool = False,
    dedupe: bool | str = False,
    filter: StrPath | Iterable[StrPath] | None = None,
    compute: str | None = None,
    word_lists: StrPath | None = None,
    score: Words | Mapping[str, str] | None = None,
    exclude: StrPath | Iterable[StrPath] | None = None,
    steps: StepLike | Iterable[StepLike] | None = None,
    decontaminate: StrPath | Iterable[StrPath] | None = None,
    decontaminate_fields: Words | None = None,
    mask: Words | None = None,
    on_error: str = "raise",
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    tokenizer: StrPath | None = None,
    quantiles: float | str | Iterable[float | str] | None = None,
    bounds: Words | Mapping[str, Sequence[float | str | None]] | None = None,
    write_recipe: StrPath | None = None,
    html: StrPath | None = None,
    samples: int = 0,
) -> StatsReport:
    """Measure each signal's quantiles by language, and what each recipe and rule keeps and drops.

    It reads the signals alone, unless a tokenizer, a step or `compute` needs the documents.

    Options:
        name: The config: default, sample, sample-10B, sample-100B, sample-1T.
        snapshots: Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.
        languages: Of en, de, fr, es and it. By default all.
        partition: One of all, head_middle, head, middle, tail. By default all, or head_middle for a
            build and where signals are needed.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        source: A mirror or an export (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        connections: How many files each worker fetches at once. By default 1.
        all: Take the whole corpus from the public host.
        dedupe: Drop the published duplicates.
        filter: A recipe's name or file, or several to compare.
        compute: missing or all: compute signals and minhash from the text, for those rows.
        word_lists: For compute: a folder with lists such as stopwords/en.json and ldnoobw/en.
        score: Add the column NAME: the probability of LABEL under a fastText classifier, which is a
            file, a repository on the Hub, or the toy `demo`.
        exclude: Leave out the texts of a finished build, or what a text file names by domain, URL,
            id or digest. A text goes with its copies.
        steps: Your own Keep, Edit and Annotate steps. FILE.py:NAME names those in a file.
        decontaminate: Drop documents that share 13 consecutive words with a text in these files or
            folders.
        decontaminate_fields: The fields of those files that count. By default every string.
        mask: Of emails and ips: replace those addresses by placeholders, in every column.
        on_error: raise (default), or skip: leave out a shard that cannot be had, and report it.
        workers: How many processes to use. By default 1.
        scheduler: Run on the Dask scheduler at this address or, with slurm, on all tasks of the
            allocation.
        progress: Show progress on stderr.
        tokenizer: Count tokens too. This reads the documents.
        quantiles: The quantiles to report, such as 0.1,0.5,0.9. The command then shows all signals.
        bounds: Quantiles to cut at, such as word_count=5%:95%,ccnet_perplexity=:0.9.
        write_recipe: Write the bounds to this recipe file.
        html: Write a page with charts to this file.
        samples: On the page, show this many documents for each rule and each side of a bound.
    """
    from rp2_utils.statistics.stats import stats as run

    return run(Options.of("stats", locals()))


@suggests_keywords
def show(
    doc_id: str,
    *,
    source: StrPath | None = None,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
    filter: StrPath | None = None,
    compute: str | None = None,
    word_lists: StrPath | None = None,
    score: Words | Mapping[str, str] | None = None,
) -> ShowReport:
    """The document `doc_id`, with its fields and signals, and each rule of `filter` that it fails.

    Only its own shard is fetched.

    Options:
        source: A mirror or an export (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        filter: A recipe's name, or a TOML file.
        compute: missing or all: compute signals and minhash from the text, for those rows.
        word_lists: For compute: a folder with lists such as stopwords/en.json and ldnoobw/en.
        score: Add the column NAME: the probability of LABEL under a fastText classifier, which is a
            file, a repository on the Hub, or the toy `demo`.
    """
    from rp2_utils.statistics.show import show as run

    return run(doc_id, Options.of("show", locals()))


@suggests_keywords
def find(
    entries: StrPath | Iterable[StrPath],
    *,
    name: str = "default",
    snapshots: int | Words | None = None,
    languages: Words | None = None,
    partition: str | None = None,
    shards: int | str | Iterable[int] | None = None,
    listing: StrPath | None = None,
    source: StrPath | None = None,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
    connections: int | None = None,
    all: bool = False,
    on_error: str = "raise",
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> FindReport:
    """The documents of a mirror, an export or a build that a list names, and their copies.

    `entries` is the list's path, or anything else that `exclude` takes. These are the documents
    that `exclude` would drop.

    Options:
        name: The config: default, sample, sample-10B, sample-100B, sample-1T.
        snapshots: Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.
        languages: Of en, de, fr, es and it. By default all.
        partition: One of all, head_middle, head, middle, tail. By default all, or head_middle for a
            build and where signals are needed.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        source: A mirror, an export or a build (a folder or a URL), or demo. By default the public
            host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        connections: How many files each worker fetches at once. By default 1.
        all: Take the whole corpus from the public host.
        on_error: raise (default), or skip: leave out a shard that cannot be had, and report it.
        workers: How many processes to use. By default 1.
        scheduler: Run on the Dask scheduler at this address or, with slurm, on all tasks of the
            allocation.
        progress: Show progress on stderr.
    """
    from rp2_utils.statistics.find import find as run

    return run(entries, Options.of("find", locals()))


@suggests_keywords
def inspect(
    parts: Parts,
    *,
    split: str = "train",
    tokens: int | float | str | None = None,
    max_epochs: float = 1.0,
    seed: int = 0,
    seq_len: int | None = None,
    items: int | str | Iterable[int] | None = None,
    trainer: str | None = None,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
) -> InspectReport:
    """Look inside a build or a blend. `parts` are as `TokenDataset` takes them.

    It gives the blend's make-up, or the documents in some items, or a trainer's arguments. It reads
    no source.

    Options:
        split: train (default), or validation.
        tokens: The blend's size, such as 120B. By default the most that max_epochs allows.
        max_epochs: How often a part may be read at most. By default 1.
        seed: Decides every random choice. By default 0.
        seq_len: The number of tokens in an item.
        items: Show the documents in these items of TokenDataset, such as 7,98311 or 8-15.
        trainer: Give the blend as the arguments of megatron or nanotron.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
    """
    from rp2_utils.statistics.inspect import inspect as run

    return run(parts, Options.of("inspect", locals()))


@suggests_keywords
def recipes(name: StrPath | None = None) -> RecipesReport:
    """The shipped recipes or, given the `name` or path of one, its text, once it is checked."""
    from rp2_utils.steps.recipe_files import recipes as run

    return run(name)
