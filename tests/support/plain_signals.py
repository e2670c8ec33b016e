"""The signals and minhash, straight from their definitions in docs/computing.md."""

import hashlib
import math
import re
import string
import unicodedata
from collections import Counter

import numpy as np

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
BULLETS = tuple("\u2022\u2023\u25b6\u25c0\u25e6\u25a0\u25a1\u25aa\u25ab\u2013")
BANDING = {"1.0": (1, 128), "0.9": (5, 25), "0.8": (9, 13), "0.7": (14, 9)}
PRIME = 2**61 - 1
_random = np.random.RandomState(42)
A, B = np.array(
    [[_random.randint(low, PRIME, dtype=np.uint64) for low in (1, 0)] for _ in range(128)]
).T


def normalised(text):
    return unicodedata.normalize("NFD", " ".join(text.translate(NO_PUNCTUATION).lower().split()))


def words_of(text):
    return normalised(text).split()


def grams(words, n):
    return [tuple(words[start : start + n]) for start in range(len(words) - n + 1)]


def ratio(amount, whole, if_none=None):
    return round(amount / whole, 8) if whole else if_none


def top_letters(words, n):
    gram, count = next(iter(Counter(grams(words, n)).most_common(1)), ((), 0))
    return sum(map(len, gram)) * count if count > 1 else 0


def duplicated_letters(words, n):
    found = grams(words, n)
    counts = Counter(found)
    covered = {start + k for start, gram in enumerate(found) if counts[gram] > 1 for k in range(n)}
    return sum(len(words[place]) for place in covered)


def document_signals(text, stop_words=None, bad_words=None):
    words, pieces = words_of(text), re.findall(r"\w+|[^\w\s]+", text)
    lines, letters = re.findall(r"[^\n]*\n|[^\n]+", text), sum(map(len, words))
    shares = [count / len(words) for count in Counter(words).values()]
    symbols = text.count("#") + text.count("...") + text.count("…")
    found = {
        "word_count": len(words),
        "mean_word_length": ratio(letters, len(words)),
        "frac_unique_words": ratio(len(shares), len(words)),
        "unigram_entropy": round(sum(-p * math.log(p) for p in shares), 8) if words else None,
        "num_sentences": len(re.findall(r"\b[^.!?]+[.!?]*", text)),
        "symbol_to_word_ratio": ratio(symbols, len(pieces)),
        "frac_no_alph_words": ratio(
            sum(not re.search("[a-zA-Z]", one) for one in pieces), len(pieces)
        ),
        "frac_all_caps_words": ratio(sum(map(str.isupper, pieces)), len(pieces)),
        "frac_lines_end_with_ellipsis": ratio(
            sum(line.rstrip().endswith(("...", "…")) for line in lines), len(lines)
        ),
        "lorem_ipsum": ratio(" ".join(words).count("lorem ipsum"), len(" ".join(words)), 0),
        "curly_bracket": ratio(text.count("{") + text.count("}"), len(text), 0),
    }
    for n in range(2, 5):
        found[f"frac_chars_top_{n}gram"] = ratio(top_letters(words, n), letters, 0)
    for n in range(5, 11):
        found[f"frac_chars_dupe_{n}grams"] = ratio(duplicated_letters(words, n), letters, 0)
    if stop_words:
        stops = sum(piece in stop_words for piece in pieces)
        found["stop_word_fraction"] = ratio(stops, len(pieces)) if words else 0
    if bad_words:
        lengths = {entry.count(" ") + 1 for entry in bad_words}
        runs = (" ".join(gram) for n in lengths for gram in grams(words, n))
        found["ldnoobw_words"] = sum(run in bad_words for run in runs)
    return {f"rps_doc_{name}": [[0, len(text), value]] for name, value in found.items()}


def line_signals(text):
    names = ["num_words", "javascript_counts", "numerical_chars_fraction"]
    names += ["uppercase_letter_fraction", "ending_with_terminal_punctution_mark"]
    found = {f"rps_lines_{name}": [] for name in (*names, "start_with_bulletpoint")}
    for match in re.finditer(r"[^\n]*\n|[^\n]+", text):
        line, plain = match[0], normalised(match[0])
        scores = (
            len(plain.split()),
            plain.split().count("javascript"),
            ratio(sum(map(str.isnumeric, plain)), len(plain), 0),
            ratio(sum(map(str.isupper, line)), len(line)),
            float(line.rstrip().endswith((".", "!", "?", "”"))),
            float(line.lstrip().startswith(BULLETS)),
        )
        for spans, score in zip(found.values(), scores, strict=True):
            spans.append([*match.span(), score])
    return found | ({} if text else {"rps_lines_start_with_bulletpoint": [[0, 0, None]]})


def signals(text, stop_words=None, bad_words=None):
    return document_signals(text, stop_words, bad_words) | line_signals(text)


def bands(text):
    """By similarity. They are empty for a text with no signature."""
    least = np.full(128, 2**32 - 1, np.uint64)
    shingles = {" ".join(gram).encode() for gram in grams(words_of(text), 13)}
    for shingle in shingles:
        value = np.uint64(int.from_bytes(hashlib.sha1(shingle).digest()[:4], "little"))
        least = np.minimum(least, (A * value + B) % np.uint64(PRIME) & np.uint64(2**32 - 1))
    return {
        name: [
            least[n * width : (n + 1) * width].astype(">u4").tobytes()
            for n in range(count if shingles else 0)
        ]
        for name, (count, width) in BANDING.items()
    }


def folded_words_of(text):
    """The words that decontamination compares."""
    text = re.sub(r"--|\.\.|[\u2014\u2015\u2026]", " ", text)
    ignored = {
        ord(char): None
        for char in set(text)
        if unicodedata.category(char).startswith(("P", "Cf"))
        or char in "\xb4\u02b9\u02bb\u02bc\u2212"
    }
    text = text.translate(NO_PUNCTUATION).translate(ignored)
    return unicodedata.normalize("NFD", text.casefold()).split()


class PhraseSet:
    """Decontamination with a set of tuples."""

    def __init__(self, texts):
        cut = [words for words in map(folded_words_of, texts) if len(words) >= 8]
        self.phrases = {gram for words in cut for gram in grams(words, min(len(words), 13))}
        self.lengths = set(map(len, self.phrases))

    def is_in(self, text):
        words = folded_words_of(text)
        runs = (zip(*(words[k:] for k in range(n)), strict=False) for n in self.lengths)
        return not all(map(self.phrases.isdisjoint, runs))
