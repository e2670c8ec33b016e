"""Stage one: a shard's minhash bands as (fingerprint, node) records."""

from dataclasses import dataclass
from typing import IO

import numpy as np

from rp2_utils.corpus.shard import BANDS, MINHASH, Shard
from rp2_utils.read.arrays import Ints
from rp2_utils.read.ids import check_within
from rp2_utils.read.minhash import read_minhash
from rp2_utils.read.tally import Tally
from rp2_utils.spill.fingerprints import fingerprints
from rp2_utils.spill.nodes import nodes_of
from rp2_utils.spill.pile import Table
from rp2_utils.transfer.damage import with_file
from rp2_utils.transfer.source import Source

_EMPTY = np.empty((3, 0), np.uint64)


@dataclass(frozen=True)
class Bands:
    source: Source
    similarity: str

    def __call__(self, shard: Shard, kept: Ints, tally: Tally) -> Table:
        """The records of the kept rows. A row with no signature has none, so it survives."""
        if not len(kept):
            return _EMPTY
        path, count = shard.path(MINHASH), BANDS[self.similarity]
        lines = tally.rows_read + tally.gaps["bad_document_lines"]
        is_kept = np.zeros(lines, bool)
        is_kept[kept] = True

        def use(file: IO[bytes]) -> Table:
            records, found = [_EMPTY], 0
            for all_rows, [(rows, bands)] in read_minhash(file, shard, [self.similarity]):
                check_within(int(all_rows.max(initial=-1)), lines, shard, MINHASH)
                found += int(is_kept[all_rows].sum())
                prints = fingerprints(bands, np.tile(np.arange(count), len(rows)))
                table = np.vstack([prints, np.repeat(nodes_of(shard, rows), count)])
                wanted = is_kept[rows]
                records.append(table if wanted.all() else table[:, np.repeat(wanted, count)])
            tally.gaps["rows_without_minhash"] = len(kept) - found
            return np.concatenate(records, axis=1)

        return with_file(self.source, path, use)
