"""`rp2_utils.verify`."""

from collections.abc import Iterable

from rp2_utils.options.keywords import suggests_keywords
from rp2_utils.options.kinds import StrPath, Words
from rp2_utils.options.parsed import Options
from rp2_utils.reports import VerifyReport
from rp2_utils.verifying import job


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
        partition: One of all, head_middle, head, middle, tail. By default all, or head_middle for a
            build and where signals are needed.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        source: A mirror or an export (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        connections: How many files each worker fetches at once. By default 1.
        components: Of documents, quality_signals, duplicates and minhash.
        repair: Fetch absent and damaged files from the source.
        workers: How many processes to use. By default 1; for verify, one a core.
        scheduler: Run on the Dask scheduler at this address.
        progress: Show progress on stderr.
    """
    return job.verify(target, Options.of("verify", locals()))
