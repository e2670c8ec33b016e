"""Full-size made-up inputs."""

import base64
import itertools
import json
import random
import string
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from isal import igzip

from rp2_utils.corpus.shard import DOCUMENTS, DUPLICATES, MINHASH, SIGNALS, Shard
from rp2_utils.exports.sorted_runs import blocks
from tools import made_up

ROWS = 26_000
_POOL = 700
_BANDS, _BAND_BYTES = 9, 52


def shard(number: int) -> Shard:
    return Shard("en", "2023-06", "head", number)


def _pool(rng: random.Random) -> list[str]:
    """Pages of words with Zipf frequencies, about 3 kB each."""
    words = [
        "".join(rng.choices("eeettaaooiinnsshrdlcumwfgypb", k=rng.randint(2, 9)))
        for _ in range(30_000)
    ]
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))

    def line() -> str:
        return " ".join(rng.choices(words, cum_weights=weights, k=rng.randint(2, 36))) + rng.choice(
            "..é”"
        )

    return [
        "\n".join(line() for _ in range(int(rng.expovariate(1 / 26)) + 1)) for _ in range(_POOL)
    ]


def mirror(root: Path, shards: int, rows: int = ROWS) -> Path:
    """Each pass over the pool has its own alphabet, so that no text repeats."""
    rng = random.Random(0)
    documents = [made_up.document(shard(0), *pair) for pair in enumerate(_pool(rng))]
    signals = [made_up.signals(shard(0), *pair) for pair in enumerate(documents)]
    rests = [json.dumps(one, separators=(",", ":")).partition(",")[2].encode() for one in signals]

    def disguised(digests: list[str]):
        for row, digest in enumerate(digests):
            if row % _POOL == 0:
                order = "".join(rng.sample(string.ascii_lowercase, 26)).encode()
                alphabet = bytes.maketrans(string.ascii_lowercase.encode(), order)
            one = documents[row % _POOL]
            text = one["raw_content"].encode().translate(alphabet).decode()
            yield one | {
                "raw_content": text,
                "digest": digest,
                "url": f"{one['url']}?{digest[5:13]}",
            }

    for one in map(shard, range(shards)):
        digests = ["sha1:" + base64.b32encode(rng.randbytes(20)).decode() for _ in range(rows)]
        made_up.write_lines(root, one, DOCUMENTS, disguised(digests))
        ids = (f"{one.id_prefix}{row}".encode() for row in range(rows))
        lines = (b'{"id":"%b",%b' % pair for pair in zip(ids, itertools.cycle(rests)))
        made_up.write_lines(root, one, SIGNALS, lines)
        made_up.write_duplicates(
            root, one, {n: d for n, d in enumerate(digests) if rng.random() < 0.25}
        )
    return root


def part_of(whole: Path, root: Path, shards: int, rows: int | None) -> Path:
    for one in map(shard, range(shards)):
        for component in (DOCUMENTS, SIGNALS, DUPLICATES):
            source, target = (folder / one.path(component) for folder in (whole.absolute(), root))
            target.parent.mkdir(parents=True, exist_ok=True)
            if rows is None:
                target.symlink_to(source)
            elif component == DUPLICATES:
                table = pq.read_table(source)
                numbers = (int(doc_id.rpartition("/")[2]) for doc_id in table["doc_id"].to_pylist())
                pq.write_table(table.filter([number < rows for number in numbers]), target)
            else:
                with igzip.open(source) as lines, igzip.open(target, "wb", 3) as file:
                    file.write(b"".join(itertools.islice(lines, rows)))
    return root


def signatures(root: Path, count: int) -> tuple[int, int, int]:
    """Write minhash files with bands at 0.8, and return what `clustering` should print for them.

    A band is a function of its place and of an owner, which is a row's number among all rows. A
    fifth of the rows take some bands from another owner, mostly in another shard. One row in twenty
    is the same page, which makes one very large cluster.
    """
    rng = np.random.default_rng(0)
    salts = rng.integers(0, 1 << 63, _BAND_BYTES // 4, np.uint64) * np.uint64(2) + np.uint64(1)
    all_owners = np.empty((_BANDS, count), np.int32)
    for number, start in enumerate(range(0, count, ROWS)):
        rows = min(ROWS, count - start)
        kind = rng.random((rows, 1))
        shared = (kind < 0.2) & (rng.random((rows, _BANDS)) < 0.6)
        own = np.arange(start, start + rows)[:, None]
        owners = np.where(kind > 0.95, 0, np.where(shared, rng.integers(0, count, (rows, 1)), own))
        all_owners[:, start : start + rows] = owners.T
        seeds = (owners * _BANDS + np.arange(_BANDS) + 1).astype(np.uint64)
        _write_minhash(root, shard(number), _bands_of(seeds.ravel(), salts))
    return _clusters_of(all_owners)


def _bands_of(seeds: np.ndarray, salts: np.ndarray) -> pa.Array:
    words = np.empty((len(seeds), len(salts)), np.uint32)
    for block in blocks(len(seeds), 1024):
        mixed = seeds[block, None] * salts
        words[block] = (mixed ^ mixed >> np.uint64(29)) * salts >> np.uint64(32)
    offsets = np.arange(len(seeds) + 1, dtype=np.int32) * _BAND_BYTES
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(words)]
    return pa.Array.from_buffers(pa.binary(), len(seeds), buffers)


def _write_minhash(root: Path, one: Shard, bands: pa.Array) -> None:
    rows, prefix = len(bands) // _BANDS, one.id_prefix
    column = pa.ListArray.from_arrays(np.arange(rows + 1) * _BANDS, bands)
    others = {f"signature_sim{name}": pa.nulls(rows, column.type) for name in ("0.7", "0.9", "1.0")}
    ids = [f"{prefix}{row}" for row in range(rows)]
    path = root / one.path(MINHASH)
    path.parent.mkdir(parents=True, exist_ok=True)
    table = pa.table({"id": ids, "signature_sim0.8": column, **others})
    pq.write_table(table, path, use_dictionary=False, write_statistics=False)


def _clusters_of(all_owners: np.ndarray) -> tuple[int, int, int]:
    """The answer from the owners alone, so that a size can be checked without running the peer."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    count = all_owners.shape[1]
    rows, holder, ends = np.arange(count, dtype=np.int32), np.empty(count, np.int32), []
    for owners in all_owners:
        holder[owners] = rows  # any one of the rows that have this owner's band
        others = holder[owners]
        ends.append(np.stack([rows[others != rows], others[others != rows]]))
    left, right = np.concatenate(ends, axis=1)
    graph = coo_array((np.ones(len(left), bool), (left, right)), shape=(count, count))
    clusters, labels = connected_components(graph, directed=False)
    first = np.full(clusters, count, np.int32)
    np.minimum.at(first, labels, rows)
    dropped = rows[first[labels] != rows]
    return len(dropped), int((dropped % ROWS).sum()), int(np.bincount(labels).max())
