"""The compiled kernels against the plain version, on any Unicode."""

import hashlib
import math
import sys

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rp2_utils.kernels.characters import folded_characters
from rp2_utils.kernels.minhash import bands_of, sha1_starts, signatures_of
from rp2_utils.kernels.phrases import phrases_of
from rp2_utils.kernels.signals import DEFINITIONS, Measurements
from rp2_utils.kernels.words import words_of
from rp2_utils.read import arrays
from tests.support import plain_signals

STOP_WORDS, BAD_WORDS = {"a", "B", "é", "..."}, {"b", "a b", "a  b", "lorem ipsum a"}
ODD = [
    *"ΣΣσΑαİIıßǅẞᾈⒶªʰ한글각",
    *"\u0301\u0323\u0345\u0344\u0f73\u05b0\u00ad\u2019·\u037e≠\U0001d160",
    *"  \n\n\r\t\x0b\x1c\x1f\x85\xa0\u2000\u2028\u3000\u200b\x00",
    *".!?#{}_'-…”•–1½五Ⅷ😀",
    *("...", "lorem ipsum", "Java-Script", "javascript ", " a ", " B "),
]
PIECES = st.lists(st.sampled_from(ODD) | st.characters(codec="utf-8"), max_size=30).map("".join)
# Few words, so that n-grams repeat and tie.
PROSE = st.lists(st.sampled_from(["a", "B", "ccc", "a.", "é\n"]), max_size=60).map(" ".join)
BATCHES = st.lists(PIECES | PROSE, min_size=1, max_size=4)


def check(texts):
    measured = Measurements(
        arrays.strings(["x", *texts])[1:], *map(phrases_of, (STOP_WORDS, BAD_WORDS))
    )
    expected = [plain_signals.signals(text, STOP_WORDS, BAD_WORDS) for text in texts]
    assert set(DEFINITIONS) == set(expected[0])
    for name, definition in DEFINITIONS.items():
        spans = [span for one in expected for span in one[name] if "_doc_" in name or span[1]]
        scores = [math.nan if span[2] is None else span[2] for span in spans]
        np.testing.assert_allclose(definition(measured), scores, 0, 2e-8, err_msg=name)
    assert measured.lengths.tolist() == list(map(len, texts))
    for similarity in plain_signals.BANDING:
        found = bands_of(*signatures_of(measured.words), similarity).to_pylist()
        assert found == [plain_signals.bands(text)[similarity] for text in texts]


@settings(max_examples=400)
@given(BATCHES)
@example(
    ["", "ΟΔΟΣ ΟΔΟΣ. Σ Σ'Α Α-Σ Α\u0301Σ\u0301 ΑΣ-Α", "İSTANBUL", "a\u0301.\u0323 한글", "", "\n"]
)
@example(["x yy x yy zzz w zzz w", "...", "a" * 70 + " b" * 20, "dolorem ipsums lorem\nipsum"])
def test_every_signal_and_band_equals_the_plain_version(texts):
    check(texts)


@pytest.mark.parametrize("pattern", ["{} ", "Α{}Σ ", "ΑΣ{}Α ", "a\u0301{}\u0323 "])
def test_every_character_is_normalised_as_python_does(pattern):
    points = (*range(0xD800), *range(0xE000, 0x33000), *range(0xE0000, 0xE0200), sys.maxunicode)
    text = "".join(pattern.format(chr(point)) for point in points)
    words = words_of(arrays.strings([text]))
    assert bytes(words.data[: words.starts[-1] - 1]).decode() == plain_signals.normalised(text)


def test_sha1_is_right_at_every_length_around_its_blocks():
    data, ends = np.random.default_rng(0).integers(0, 256, 400, np.uint8), np.arange(5, 300)
    digests = (hashlib.sha1(data[5:end]).digest()[:4] for end in ends)
    assert sha1_starts(data, np.full(len(ends), 5), ends).tobytes() == b"".join(digests)


@pytest.mark.parametrize(
    ("unit", "words"),
    [("word ", 1), ("\u0301\u0323", 0), ("ΣΑ'", 0), (".", 0), ("\n", 0)],
    ids=ascii,
)
def test_a_huge_repetitive_document_is_measured(unit, words):
    """With any quadratic step, this would not end."""
    count = 4_000_000 // len(unit)
    measured = Measurements(
        arrays.strings([unit * count]), *map(phrases_of, (STOP_WORDS, BAD_WORDS))
    )
    found = {name: definition(measured) for name, definition in DEFINITIONS.items()}
    assert found["rps_doc_frac_chars_dupe_10grams"].tolist() == [words]
    assert signatures_of(measured.words)[1].tolist() == [bool(words)]


def test_the_words_for_decontamination_equal_the_plain_ones_for_every_character():
    points = [*range(0xD800), *range(0xE000, 0x20000), *range(0xE0000, 0xE0200)]
    texts = ["".join(f"a{chr(point)}\u03a3 " for point in points), "\u0390\u1f82\u1fe2" * 99]
    words = words_of(arrays.strings(texts), folded_characters())
    found = words.data[: words.starts[-1]].tobytes().decode().split()
    assert found == plain_signals.folded_words_of(" ".join(texts))
