"""Minhash signatures and bands, as the producer defines them."""

from functools import cache

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.corpus.shard import BANDS
from rp2_utils.kernels.characters import Bytes, inlined, kernel
from rp2_utils.kernels.words import Hashes, Words
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask

SHINGLE_WORDS, HASHES = 13, 128
# How many hashes a band has at each similarity.
_BAND_HASHES = {"0.7": 9, "0.8": 13, "0.9": 25, "1.0": 128}
_PRIME, _SEED = (1 << 61) - 1, 42

LANES = 64
_INITIAL = (0x67452301, 0xEFCDAB89, 0x98BADCFE, 0x10325476, 0xC3D2E1F0)
# SHA-1 works in one table, with a column for each lane. Its rows are the 80 words of the schedule,
# then the 5 working variables, then the 5 words of the hash.
_WORKING, _HASH, _ROWS = 80, 85, 90

Words32 = NDArray[np.uint32]
u32 = np.uint32
u64 = np.uint64


def signatures_of(words: Words) -> tuple[Words32, Mask]:
    """The 128 hashes of each document that has a shingle, and which documents those are."""
    counts = np.maximum(np.diff(words.of_documents) - (SHINGLE_WORDS - 1), 0)
    edges = np.append(0, np.cumsum(counts))
    firsts = np.arange(edges[-1]) + np.repeat(words.of_documents[:-1] - edges[:-1], counts)
    shingles = sha1_starts(
        words.data, words.starts[firsts], words.starts[firsts + SHINGLE_WORDS] - 1
    )
    return _least_hashes(shingles, np.unique(edges), _permutations()), counts > 0


def bands_of(signatures: Words32, has_signature: Mask, similarity: str) -> pa.Array:
    """A list of bands for each document, which is empty where it has no signature."""
    count, hashes = BANDS[similarity], _BAND_HASHES[similarity]
    data = signatures[:, : count * hashes].astype(">u4").tobytes()
    bands = arrays.utf8(data, 4 * hashes * np.arange(len(signatures) * count + 1)).view(pa.binary())
    return arrays.lists(bands, count * np.append(0, np.cumsum(has_signature)), None)


@cache
def _permutations() -> Hashes:
    """The producer's hash functions `a * x + b`, as a row of `a` and a row of `b`.

    numpy promises never to change the numbers that RandomState gives for a seed.
    """
    random = np.random.RandomState(_SEED)
    pairs = [
        [random.randint(low, _PRIME, dtype=np.uint64) for low in (1, 0)] for _ in range(HASHES)
    ]
    return np.array(pairs, np.uint64).T.copy()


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


def sha1_starts(data: Bytes, starts: Ints, ends: Ints) -> Words32:
    """The first four bytes of each message's SHA-1 digest, little-endian.

    Message n is `data[starts[n]:ends[n]]`, and `data` must go on 3 bytes past the last end.
    Messages are hashed side by side, one in each lane, so that the compiler vectorises every loop
    over the lanes. The algorithm is that of FIPS 180-4.
    """
    # The big-endian word that starts at each byte, so that a block is 16 loads.
    words = np.ndarray(len(data) - 3, ">u4", data, strides=(1,)).astype(np.uint32)
    blocks = (ends - starts + 8) // 64 + 1
    # Lanes that run together should need the same number of blocks.
    order = np.argsort(np.minimum(blocks, 0xFFFF).astype(np.uint16), kind="stable")
    return _hash_all(words, starts, ends, blocks, order).byteswap()


@kernel
def _hash_all(words: Words32, starts: Ints, ends: Ints, blocks: Ints, order: Ints) -> Words32:
    found, table, done = np.empty(len(order), np.uint32), np.zeros(_ROWS * LANES, np.uint32), 0
    while done < len(order):
        count, lanes = blocks[order[done]], 1
        while lanes < min(LANES, len(order) - done) and blocks[order[done + lanes]] == count:
            lanes += 1
        for row in range(5):
            table[(_HASH + row) * LANES : (_HASH + row + 1) * LANES] = _INITIAL[row]
        for block in range(count):
            for lane in range(lanes):
                message = order[done + lane]
                _load(table, lane, words, starts[message] + 64 * block, ends[message])
                if block == count - 1:
                    bits = 8 * (ends[message] - starts[message])
                    table[14 * LANES + lane], table[15 * LANES + lane] = u32(bits >> 32), u32(bits)
            _compress(table)
        for lane in range(lanes):
            found[order[done + lane]] = table[_HASH * LANES + lane]
        done += lanes
    return found


@inlined
def _load(table: Words32, lane: int, words: Words32, start: int, end: int) -> None:
    """The message's block from `start`. Its last byte is followed by 0x80, and then by zeros."""
    whole = max(0, min(16, end - start >> 2))
    for row in range(16):
        table[u64(row * LANES + lane)] = words[u64(start + 4 * row)] if row < whole else u32(0)
    if whole < 16 and end >= start:
        bits = 8 * (end - start & 3)
        last = words[u64(start + 4 * whole)] & ~(0xFFFFFFFF >> bits)
        table[u64(whole * LANES + lane)] = u32(last | 0x80000000 >> bits)


@inlined
def _rotated(value: np.uint32, bits: int) -> np.uint32:
    return u32(u32(value << u32(bits)) | u32(value >> u32(32 - bits)))


@inlined
def _step(quarter: int, a: u32, b: u32, c: u32, d: u32, e: u32, word: u32) -> np.uint32:
    """The new `a` of one of the 80 steps."""
    if quarter == 0:
        mixed = u32(u32(d ^ b & (c ^ d)) + u32(0x5A827999))
    elif quarter == 2:
        mixed = u32(u32(b & c | d & (b | c)) + u32(0x8F1BBCDC))
    else:
        mixed = u32(u32(b ^ c ^ d) + u32(0x6ED9EBA1 if quarter == 1 else 0xCA62C1D6))
    return u32(_rotated(a, 5) + mixed + e + word)


@inlined
def _twenty_steps(table: Words32, quarter: int) -> None:
    """Five steps at a time, since after five the variables are back in their own places."""
    state = table[_WORKING * LANES :]
    for first in range(20 * quarter, 20 * quarter + 20, 5):
        w = table[first * LANES :]
        for n in range(LANES):
            a, b, c = state[n], state[LANES + n], state[2 * LANES + n]
            d, e = state[3 * LANES + n], state[4 * LANES + n]
            e, b = _step(quarter, a, b, c, d, e, w[n]), _rotated(b, 30)
            d, a = _step(quarter, e, a, b, c, d, w[LANES + n]), _rotated(a, 30)
            c, e = _step(quarter, d, e, a, b, c, w[2 * LANES + n]), _rotated(e, 30)
            b, d = _step(quarter, c, d, e, a, b, w[3 * LANES + n]), _rotated(d, 30)
            a, c = _step(quarter, b, c, d, e, a, w[4 * LANES + n]), _rotated(c, 30)
            state[n], state[LANES + n], state[2 * LANES + n] = a, b, c
            state[3 * LANES + n], state[4 * LANES + n] = d, e


@kernel
def _compress(table: Words32) -> None:
    for n in range(64 * LANES):  # the schedule's word t comes from t-16, t-14, t-8 and t-3
        earlier = table[n] ^ table[n + 2 * LANES] ^ table[n + 8 * LANES] ^ table[n + 13 * LANES]
        table[n + 16 * LANES] = _rotated(u32(earlier), 1)
    for n in range(5 * LANES):
        table[_WORKING * LANES + n] = table[_HASH * LANES + n]
    _twenty_steps(table, 0)
    _twenty_steps(table, 1)
    _twenty_steps(table, 2)
    _twenty_steps(table, 3)
    for n in range(5 * LANES):
        table[_HASH * LANES + n] += table[_WORKING * LANES + n]
