"""`rp2_utils.withdraw`."""

from collections.abc import Iterable

from rp2_utils.mirrors import withdraw as job
from rp2_utils.options.keywords import suggests_keywords
from rp2_utils.options.kinds import StrPath, Words
from rp2_utils.options.parsed import Options
from rp2_utils.reports import WithdrawReport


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
        partition: One of all, head_middle, head, middle, tail. By default all, or head_middle for a
            build and where signals are needed.
        shards: Shard numbers from 0 to 4999, such as 0-9,171. By default all.
        listing: A text file or URL with one tag, path or URL on each line.
        components: Of documents, quality_signals, duplicates and minhash.
    """
    return job.withdraw(mirror, Options.of("withdraw", locals()))
