"""`rp2_utils.plan`."""

from collections.abc import Iterable, Mapping

from rp2_utils.options.keywords import suggests_keywords
from rp2_utils.options.kinds import StrPath, Words
from rp2_utils.options.parsed import Options
from rp2_utils.planning import job
from rp2_utils.reports import PlanReport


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
        source: A mirror or an export (a folder or a URL), or demo. By default the public host.
        retry_for: How many seconds to retry without progress. By default 300.
        timeout: How many seconds a connection may stall. By default 60.
        anonymous: Use a bucket without credentials.
        components: Of documents, quality_signals, duplicates and minhash.
        dedupe: Drop the published duplicates or, with 'selection', keep one copy within the
            selection.
        filter: A recipe's name, or a TOML file.
        compute: Compute signals and minhash from the text: where they are missing, or for all rows.
        urls: Give each file's URL, for aria2 or wget.
        tokens: The size of the train split, such as 100B or 2e9. By default all.
        rows: The size of the train split, in documents.
        mix: Each language's share of that size, such as en=50,de=30,it=20. By default as they come.
        spread: Draw from all selected snapshots. By default the newest come first.
        validation: The share of documents to hold out, such as 0.1% or 0.001. By default none.
        seed: Decides every random choice. By default 0.
    """
    return job.plan(Options.of("plan", locals()))
