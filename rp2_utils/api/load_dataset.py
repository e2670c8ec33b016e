"""`rp2_utils.load_dataset` and `rp2_utils.report_of`."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, Unpack, overload

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict, NamedSplit

from rp2_utils.loading.load_dataset import load_dataset as run_load
from rp2_utils.loading.load_dataset import report_of as attached_report
from rp2_utils.options.declared import StepLike, StrPath, Words
from rp2_utils.options.values import suggests_keywords
from rp2_utils.reports import ReadReport


class LoadOptions(TypedDict, total=False):
    """The keywords that do not decide the return type, for the overloads."""

    snapshots: int | Words | None
    languages: Words | None
    partition: str | None
    shards: int | str | Iterable[int] | None
    listing: StrPath | None
    source: StrPath | None
    retry_for: float
    timeout: float
    anonymous: bool
    connections: int | None
    dedupe: bool | str
    filter: StrPath | None
    compute: str | None
    word_lists: StrPath | None
    score: Words | Mapping[str, str] | None
    exclude: StrPath | Iterable[StrPath] | None
    steps: StepLike | Iterable[StepLike] | None
    decontaminate: StrPath | Iterable[StrPath] | None
    decontaminate_fields: Words | None
    mask: Words | None
    layout: str | None
    columns: Words | None
    on_error: str
    validation: float | str
    progress: bool
    cache_dir: StrPath | None
    num_proc: int | None
    keep_in_memory: bool | None
    token: bool | str | None
    features: Any
    download_config: Any
    download_mode: Any
    verification_mode: Any
    storage_options: dict[str, Any] | None
    writer_batch_size: int | None
    data_dir: None
    data_files: None
    use_auth_token: bool | str | None
    trust_remote_code: bool | None
    revision: Any
    script_version: Any
    save_infos: bool | None
    ignore_verifications: Any
    task: Any


# fmt: off
@overload
def load_dataset(
    path: StrPath | None = None, name: str | None = None, *,
    split: None = None, streaming: Literal[False] = False, **options: Unpack[LoadOptions],
) -> DatasetDict: ...
@overload
def load_dataset(
    path: StrPath | None = None, name: str | None = None, *,
    split: str | NamedSplit, streaming: Literal[False] = False, **options: Unpack[LoadOptions],
) -> Dataset: ...
@overload
def load_dataset(
    path: StrPath | None = None, name: str | None = None, *,
    split: None = None, streaming: Literal[True], **options: Unpack[LoadOptions],
) -> IterableDatasetDict: ...
@overload
def load_dataset(
    path: StrPath | None = None, name: str | None = None, *,
    split: str | NamedSplit, streaming: Literal[True], **options: Unpack[LoadOptions],
) -> IterableDataset: ...
@overload
def load_dataset(
    path: StrPath | None = None, name: str | None = None, *,
    split: Any = None, streaming: bool = False, **options: Unpack[LoadOptions],
) -> Any: ...
# fmt: on
@suggests_keywords
def load_dataset(
    path: StrPath | None = None,
    name: str | None = None,
    *,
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
    validation: float | str = 0.0,
    progress: bool = True,
    split: Any = None,
    streaming: bool = False,
    cache_dir: StrPath | None = None,
    num_proc: int | None = None,
    keep_in_memory: bool | None = None,
    token: bool | str | None = None,
    features: Any = None,
    download_config: Any = None,
    download_mode: Any = None,
    verification_mode: Any = None,
    storage_options: dict[str, Any] | None = None,
    writer_batch_size: int | None = None,
    data_dir: None = None,
    data_files: None = None,
    use_auth_token: bool | str | None = None,
    trust_remote_code: bool | None = None,
    revision: Any = None,
    script_version: Any = None,
    save_infos: bool | None = None,
    ignore_verifications: Any = None,
    task: Any = None,
) -> Any:
    """Load a subset of RedPajama-Data-V2 as `datasets.load_dataset` would, and return its types.

    `path` is "togethercomputer/RedPajama-Data-V2", and may be left out: then the first argument
    is the config. `split`, `streaming`, `cache_dir`, `num_proc`, `keep_in_memory`, `token` (or
    `use_auth_token`), `features`, `download_config`, `download_mode`, `verification_mode`,
    `storage_options` and `writer_batch_size` mean what they do in `datasets`. `data_dir` and
    `data_files` are refused. `trust_remote_code`, `revision`, `script_version`, `save_infos`,
    `ignore_verifications` and `task` are accepted for old scripts, and do nothing.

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
        validation: The share of documents to hold out, such as 0.1% or 0.001. By default none.
        progress: Show progress on stderr.
    """
    return run_load(locals())


def report_of(dataset: Dataset | DatasetDict | IterableDataset | IterableDatasetDict) -> ReadReport:
    """What was dropped and why, for a `dataset` just as `load_dataset` returned it.

    For a stream, it covers the shards that this process and its workers have read so far.
    """
    return attached_report(dataset)
