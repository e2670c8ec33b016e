"""The producer's minhash signatures, bit for bit."""

from functools import cache

import numpy as np
import pyarrow as pa

from rp2_utils.corpus.shard import BANDS
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.text.compiled import kernel
from rp2_utils.text.sha1 import Words32, sha1_starts
from rp2_utils.text.words import Hashes, Words

SHINGLE_WORDS, HASHES = 13, 128
# How many hashes a band has at each similarity.
_BAND_HASHES = {"0.7": 9, "0.8": 13, "0.9": 25, "1.0": 128}
_PRIME, _SEED = (1 << 61) - 1, 42


@cache
def _permutations() -> Hashes:
    """The rows `a` and `b`. numpy keeps the stream of RandomState frozen."""
    random = np.random.RandomState(_SEED)
    pairs = [
        [random.randint(low, _PRIME, dtype=np.uint64) for low in (1, 0)] for _ in range(HASHES)
    ]
    return np.array(pairs, np.uint64).T.copy()


def signatures_of(words: Words) -> tuple[Words32, Mask]:
    """The 128 hashes of each document that has a shingle, and which documents those are."""
    counts = np.maximum(np.diff(words.of_documents) - (SHINGLE_WORDS - 1), 0)
    edges = np.append(0, np.cumsum(counts))
    firsts = np.arange(edges[-1]) + np.repeat(words.of_documents[:-1] - edges[:-1], counts)
    shingles = sha1_starts(
        words.data, words.starts[firsts], words.starts[firsts + SHINGLE_WORDS] - 1
    )
    return _least_hashes(shingles, np.unique(edges), _permutations()), counts > 0


@kernel
def _least_hashes(shingles: Words32, edges: Ints, permutations: Hashes) -> Words32:
    least, prime = np.empty((len(edges) - 1, HASHES), np.uint32), np.uint64(_PRIME)
    for document in range(len(least)):
        own = shingles[edges[document] : edges[document + 1]]
        for number in range(HASHES):
            a, b, lowest = permutations[0, number], permutations[1, number], np.uint32(0xFFFFFFFF)
            for place in range(len(own)):
                value = a * np.uint64(own[place]) + b
                # Modulo 2^61 - 1, the top three bits are added back in. If the sum reaches the
                # prime, subtracting that adds 1 to the low 32 bits.
                value = (value & prime) + (value >> np.uint64(61))
                value += value + np.uint64(1) >> np.uint64(61)
                lowest = min(lowest, np.uint32(value))
            least[document, number] = lowest
    return least


def bands_of(signatures: Words32, has_signature: Mask, similarity: str) -> pa.Array:
    """A list of bands for each document, which is empty where it has no signature."""
    count, hashes = BANDS[similarity], _BAND_HASHES[similarity]
    data = signatures[:, : count * hashes].astype(">u4").tobytes()
    bands = arrays.utf8(data, 4 * hashes * np.arange(len(signatures) * count + 1)).view(pa.binary())
    return arrays.lists(bands, count * np.append(0, np.cumsum(has_signature)), None)
