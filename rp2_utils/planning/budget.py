"""What a build will need, by the corpus's averages."""

import math
from collections import Counter
from collections.abc import Iterator

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.selecting.budget import Quota, counts_of

# Most tokenizers' ids fit in two bytes. The work folder holds the rows as they are staged, and
# again for each of up to two rounds of shuffling.
TOKEN_BYTES, WORK_COPIES = 2, 3


def shards_needed(quotas: list[Quota]) -> Selection:
    """The shards that the build would draw, if each were an average one."""
    return Selection.of(shard for quota in quotas for shard in _drawn(quota))


def shortfalls(quotas: list[Quota]) -> dict[str, int]:
    lacking = {one.name: one.target - one.estimate(counts_of(one.selection)) for one in quotas}
    return {name: math.ceil(amount) for name, amount in lacking.items() if 0 < amount < math.inf}


def _drawn(quota: Quota) -> Iterator[Shard]:
    left = quota.target
    each = {kind: quota.estimate(Counter([kind])) for kind in counts_of(quota.selection)}
    for name, group in quota.groups():
        is_all_needed = quota.estimate(counts_of(group)) <= left
        for shard in group if is_all_needed else quota.shuffled(name, group):
            if left <= 0:
                return
            left -= each[shard.language, shard.is_tail]
            yield shard
