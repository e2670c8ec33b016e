"""The public functions that write exports and builds.

Each imports its job when it is called, so that `import rp2_utils` stays quick.
"""

from collections.abc import Iterable, Mapping

from rp2_utils.options.declared import StepLike, StrPath, Words
from rp2_utils.options.parsed import Options
from rp2_utils.options.values import suggests_keywords
from rp2_utils.reports import BuildReport, ExportReport


@suggests_keywords
def export(
    dest: StrPath,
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
    dedupe: bool | str = False,
    filter: StrPath | None = None,
    compute: str | None = None,
    word_lists: StrPath | None = None,
    score: Words | Mapping[str, str] | None = None,
    exclude: StrPath | Iterable[StrPath] | None = None,
    steps: StepLike | Iterable[StepLike] | None = None,
    decontaminate: StrPath | Iterable[StrPath] | None = None,
    decontaminate_fields: Words | None = None,
    mask: Words | None = None,
    layout: str | None = None,
    columns: Words | None = None,
    on_error: str = "raise",
    all: bool = False,
    format: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    rank: int | None = None,
    world_size: int | None = None,
    within: str | None = None,
    memory: int | str | None = None,
    work_dir: StrPath | None = None,
) -> ExportReport:
    """Write the selected rows to `dest`, a folder or a bucket, with a manifest and a card.

    A rerun does only the shards that are new, unfinished or changed.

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
        dedupe: Drop the published duplicates or, with 'selection', keep one copy within the
            selection.
        filter: A recipe's name, or a TOML file.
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
        layout: upstream (default: four string columns) or typed.
        columns: The columns to keep. 'default' and 'lines' stand for groups.
        on_error: raise (default), or skip: leave out a shard that cannot be had, and report it.
        all: Take the whole corpus from the public host.
        format: parquet (default) or jsonl.
        workers: How many processes to use. By default 1.
        scheduler: Run on the Dask scheduler at this address or, with slurm, on all tasks of the
            allocation.
        progress: Show progress on stderr.
        rank: Which share of the work to do, from 0.
        world_size: How many ranks share the work.
        within: With 'snapshot', near-dedupe and dedupe selection compare rows only within each
            snapshot.
        memory: For work across shards, shared by the workers, or for each with a scheduler. By
            default 2GB, or 500MB a worker if more.
        work_dir: Where work across shards keeps its files. By default inside DEST.
    """
    from rp2_utils.exports.export import export as run

    return run(dest, Options.of("export", locals()))


@suggests_keywords
def near_dedupe(
    dest: StrPath,
    *,
    similarity: float | str = "0.8",
    within: str | None = None,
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
    dedupe: bool | str = False,
    filter: StrPath | None = None,
    compute: str | None = None,
    word_lists: StrPath | None = None,
    score: Words | Mapping[str, str] | None = None,
    exclude: StrPath | Iterable[StrPath] | None = None,
    steps: StepLike | Iterable[StepLike] | None = None,
    decontaminate: StrPath | Iterable[StrPath] | None = None,
    decontaminate_fields: Words | None = None,
    mask: Words | None = None,
    layout: str | None = None,
    columns: Words | None = None,
    on_error: str = "raise",
    all: bool = False,
    format: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    memory: int | str | None = None,
    work_dir: StrPath | None = None,
) -> ExportReport:
    """Export the selection to `dest`, with one survivor from each cluster of near-duplicates.

    Every other way of dropping rows applies first. `dest` also gets `clusters/`, with each
    dropped id beside its survivor.

    Options:
        similarity: How alike near-duplicates are: 0.7, 0.8 (default), 0.9 or 1.0.
        within: With 'snapshot', near-dedupe and dedupe selection compare rows only within each
            snapshot.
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
        dedupe: Drop the published duplicates or, with 'selection', keep one copy within the
            selection.
        filter: A recipe's name, or a TOML file.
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
        layout: upstream (default: four string columns) or typed.
        columns: The columns to keep. 'default' and 'lines' stand for groups.
        on_error: raise (default), or skip: leave out a shard that cannot be had, and report it.
        all: Take the whole corpus from the public host.
        format: parquet (default) or jsonl.
        workers: How many processes to use. By default 1.
        scheduler: Run on the Dask scheduler at this address or, with slurm, on all tasks of the
            allocation.
        progress: Show progress on stderr.
        memory: For work across shards, shared by the workers, or for each with a scheduler. By
            default 2GB, or 500MB a worker if more.
        work_dir: Where work across shards keeps its files. By default inside DEST.
    """
    from rp2_utils.exports.export import near_dedupe as run

    return run(dest, Options.of("near_dedupe", locals()))


@suggests_keywords
def build(
    dest: StrPath,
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
    dedupe: bool | str = False,
    filter: StrPath | None = None,
    compute: str | None = None,
    word_lists: StrPath | None = None,
    score: Words | Mapping[str, str] | None = None,
    exclude: StrPath | Iterable[StrPath] | None = None,
    steps: StepLike | Iterable[StepLike] | None = None,
    decontaminate: StrPath | Iterable[StrPath] | None = None,
    decontaminate_fields: Words | None = None,
    mask: Words | None = None,
    layout: str | None = None,
    columns: Words | None = None,
    on_error: str = "raise",
    all: bool = False,
    tokenizer: StrPath | None = None,
    eos_token: str | None = None,
    bos_token: str | None = None,
    doc_tokens: str | tuple[int | None, int | None] | None = None,
    tokens: int | float | str | None = None,
    rows: int | float | str | None = None,
    mix: str | Mapping[str, float] | None = None,
    spread: bool = False,
    validation: float | str = 0.0,
    seed: int = 0,
    copies: Words | Mapping[str, str] | None = None,
    split: str = "train",
    file_size: int | str | None = None,
    format: str | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    memory: int | str | None = None,
    work_dir: StrPath | None = None,
) -> BuildReport:
    """Write a shuffled training set to `dest`, a folder or a bucket.

    Only the shards that the budget needs are fetched. The same options give the same bytes, and
    a rerun continues.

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
        dedupe: Drop the published duplicates.
        filter: A recipe's name, or a TOML file.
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
        layout: upstream (default: four string columns) or typed.
        columns: The columns to keep. 'default' and 'lines' stand for groups.
        on_error: raise (default), or skip: leave out a shard that cannot be had, and report it.
        all: Take the whole corpus from the public host.
        tokenizer: A Hub name or NAME@REVISION, a folder, a tokenizer.json, or bytes (built in: 256
            ids and an end token).
        eos_token: Ends each document. By default the one that the tokenizer's files name. Required
            if that one ends a turn of a chat.
        bos_token: Starts each document, or is none. Required if the tokenizer's files ask for one.
            In llmc, it takes the end token's place.
        doc_tokens: Keep documents of this many tokens, start and end included, such as 8192:131072
            or :2048.
        tokens: The size of the train split, such as 100B or 2e9. By default all.
        rows: The size of the train split, in documents.
        mix: Each language's share of that size, such as en=50,de=30,it=20. By default as they come.
        spread: Draw from all selected snapshots. By default the newest come first.
        validation: The share of documents to hold out, such as 0.1% or 0.001. By default none.
        seed: Decides every random choice. By default 0.
        copies: Keep or repeat documents by a column. quality=40%:1,80%:3 drops each language's
            lowest 40%, takes the next 40% once, and the rest 3 times. Without %, a bound is a
            value.
        split: The split that the size and mix apply to: train (default), or validation, which is
            then the only one written.
        file_size: About how large each file is. By default 1GB (llmc: 200MB), and more in a large
            build.
        format: megatron (default with a tokenizer), nanotron, llmc, parquet (default without) or
            jsonl.
        workers: How many processes to use. By default 1.
        scheduler: Run on the Dask scheduler at this address or, with slurm, on all tasks of the
            allocation.
        progress: Show progress on stderr.
        memory: For work across shards, shared by the workers, or for each with a scheduler. By
            default 2GB, or 500MB a worker if more.
        work_dir: Where work across shards keeps its files. By default inside DEST.
    """
    from rp2_utils.token_builds.build import build as run

    return run(dest, Options.of("build", locals()))
