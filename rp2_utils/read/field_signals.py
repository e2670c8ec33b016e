"""The seven `ccnet_` signals, which are a document's own fields as numbers."""

import numpy as np

from rp2_utils.corpus.shard import BUCKETS
from rp2_utils.corpus.signals import FIELD_SIGNALS
from rp2_utils.read.arrays import Floats
from rp2_utils.read.rows import Rows


def field_signal(rows: Rows, signal: str) -> Floats:
    values = rows.values(FIELD_SIGNALS[signal])
    if signal == "ccnet_bucket":
        values = [BUCKETS.index(name) if name in BUCKETS else None for name in values]
    return np.array(values, float)
