"""The public functions that keep mirrors and the index of missing files.

Each imports its job when it is called, so that `import rp2_utils` stays quick.
"""

from collections.abc import Iterable

from rp2_utils.options.declared import StrPath, Words
from rp2_utils.options.parsed import Options
from rp2_utils.options.values import suggests_keywords
from rp2_utils.reports import DownloadReport, RefreshReport, VerifyReport, WithdrawReport


@suggests_keywords
def download(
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
    all: bool = False,
    components: Words | None = None,
    on_error: str = "raise",
    rank: int | None = None,
    world_size: int | None = None,
    progress: bool = True,
) -> DownloadReport:
    """Copy the selected files into the folder `dest`, which is then a valid `source`.

    It goes on past a file that cannot be had: see `failed` and `ok` in the report. A rerun
    continues.

    Options:
        name: The config: default, sample, sample-10B, sample-100B, sample-1T.
        snapshots: Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.
        languages: Of en, de, fr, es and it. By default all.
        partition: One of all, head_middle, head, middle, tail. By default all.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        source: A mirror (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        connections: How many files to fetch at once. By default 1.
        all: Take the whole corpus from the public host.
        components: Of documents, quality_signals, duplicates and minhash.
        on_error: raise (default), or skip: start even if the source holds only part of the
            selection. Either way, a download goes on past a failure and lists it.
        rank: Which share of the work to do, from 0.
        world_size: How many ranks share the work.
        progress: Show progress on stderr.
    """
    from rp2_utils.mirrors.download import download as run

    return run(dest, Options.of("download", locals()))


@suggests_keywords
def verify(
    target: StrPath,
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
    components: Words | None = None,
    repair: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> VerifyReport:
    """Read every file of `target`, and report what is wrong.

    A mirror's files are checked alone and against each other. An export or a build is checked
    against its manifest.

    Options:
        name: The config: default, sample, sample-10B, sample-100B, sample-1T.
        snapshots: Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.
        languages: Of en, de, fr, es and it. By default all.
        partition: One of all, head_middle, head, middle, tail. By default all.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        source: Where repair fetches from. A mirror (a folder or a URL), or demo. By default the
            public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        connections: How many files each worker fetches at once. By default 1.
        components: Of documents, quality_signals, duplicates and minhash.
        repair: Fetch absent and damaged files from the source.
        workers: How many processes to use. By default one a core, up to 8.
        scheduler: Run on the Dask scheduler at this address or, with slurm, on all tasks of the
            allocation.
        progress: Show progress on stderr.
    """
    from rp2_utils.mirrors.verify import verify as run

    return run(target, Options.of("verify", locals()))


@suggests_keywords
def withdraw(
    mirror: StrPath,
    *,
    name: str = "default",
    snapshots: int | Words | None = None,
    languages: Words | None = None,
    partition: str | None = None,
    shards: int | str | Iterable[int] | None = None,
    listing: StrPath | None = None,
    components: Words | None = None,
) -> WithdrawReport:
    """Stop expecting the selected files that `download` was asked for, and that `mirror` lacks.

    Until then, loading the mirror is an error. No file of the corpus is deleted.

    Options:
        name: The config: default, sample, sample-10B, sample-100B, sample-1T.
        snapshots: Such as 2023-06,2023-14 or 2022 or 2022-05..2023-14. By default all.
        languages: Of en, de, fr, es and it. By default all.
        partition: One of all, head_middle, head, middle, tail. By default all.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        components: Of documents, quality_signals, duplicates and minhash.
    """
    from rp2_utils.mirrors.download import withdraw as run

    return run(mirror, Options.of("withdraw", locals()))


@suggests_keywords
def index_refresh(
    source: StrPath | None = None,
    *,
    retry_for: float = 300.0,
    timeout: float = 60.0,
    anonymous: bool = False,
) -> RefreshReport:
    """Rebuild the index of missing files in the user's cache.

    Here `source` is a folder or URL with the producer's three lists, and by default the Hub. If
    any list is absent, empty or unreadable, the old index stays in force.

    Options:
        source: A folder or URL with the producer's lists. By default the Hub.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
    """
    from rp2_utils.mirrors.refresh import index_refresh as run

    return run(Options.of("index_refresh", locals()))
