"""What a build is expected to fetch and to tokenise, for the notices at its start."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse

from rp2_utils.corpus.estimates import Counts, counts_of, text_bytes
from rp2_utils.corpus.selection import Selection
from rp2_utils.read.large_fetch import tell_of_reading
from rp2_utils.steps.slow_tokenizers import is_slow, tell_of_faster_version
from rp2_utils.storage.folder import Folder
from rp2_utils.token_builds.budget import Quota
from rp2_utils.token_builds.from_options import BuildSetup
from rp2_utils.work.staging import Staging, shards_with_record

# What a build drops is not known at its start, so the notices allow for keeping only this share.
_TENTH = 0.1


def tell_of_drawing(setup: BuildSetup, staging: Staging) -> None:
    reader, options = setup.reader, setup.reader.options
    if isinstance(reader.source, Folder):
        return
    drops = (options.filter, options.steps, options.exclude, options.doc_tokens, options.copies)
    fullness = reader.origin.fullness(reader.selection)
    fewest = _expected(setup.quotas, fullness)
    counts = _expected(setup.quotas, fullness * _TENTH) if any(drops) else fewest
    tell_of_reading(reader, counts, partial(staging.counts_done, reader.selection), fewest=fewest)


def tell_of_tokenising(setup: BuildSetup, work: Folder) -> None:
    if not (setup.tokenize and is_slow(setup.tokenize.tokenizer)):
        return
    reader, options = setup.reader, setup.reader.options
    fullness = reader.origin.fullness(reader.selection)
    # Of all that drops documents, only doc_tokens comes after tokenising.
    needed = _expected(setup.quotas, fullness * (_TENTH if options.doc_tokens else 1))
    left = needed - counts_of(shards_with_record(work, reader.selection))
    size = fullness * text_bytes(left, bool(options.dedupe))
    tell_of_faster_version(size, options.workers, " If you stop this build, it continues there.")


def _expected(quotas: list[Quota], fullness: float) -> Counts:
    """The shards that would meet the quotas, if each had `fullness` times the average's text."""
    total: Counts = Counter()
    for quota in quotas:
        left = quota.target
        for counts in map(counts_of, _groups(quota)):
            if (amount := fullness * quota.estimate(counts)) >= left:
                total.update({kind: round(count * left / amount) for kind, count in counts.items()})
                break
            total.update(counts)
            left -= amount
    return total


def _groups(quota: Quota) -> Iterator[Selection]:
    if quota.only is not None:
        yield Selection.of(quota.only)
        return
    for _, group in quota.groups():
        yield Selection.of(filterfalse(quota.is_used_up, group)) if quota.options.exclude else group
