"""Made-up shards in the host's formats, for the demo, the tests and the benchmarks.

The signals are simple stand-ins that follow the text. They are not the producer's algorithms.
"""

import base64
import gzip
import hashlib
import json
import math
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rp2_utils.corpus.shard import BUCKETS, DOCUMENTS, DUPLICATES, MINHASH, SIGNALS, Shard
from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, exists_in

Record = dict[str, Any]
# Similarity to (bands, hashes in a band).
BANDING = {"1.0": (1, 128), "0.9": (5, 25), "0.8": (9, 13), "0.7": (14, 9)}
_SALTS = np.frombuffer(hashlib.shake_128(b"made up").digest(8 * 128), np.uint64) | np.uint64(1)


def _share(text: str, salt: str) -> float:
    """A number in [0, 1) that stands in for a model's score."""
    return zlib.crc32((salt + text).encode()) / 2**32


def document(shard: Shard, row: int, text: str) -> Record:
    lines, domain = text.split("\n"), f"site{row % 5}.example"
    return {
        "url": f"https://{domain}/{shard.tag}/{row}",
        "date_download": f"{shard.snapshot[:4]}-02-01T10:00:00Z",
        "digest": "sha1:" + base64.b32encode(hashlib.sha1(text.encode()).digest()).decode(),
        "length": len(text),
        "nlines": len(lines),
        "source_domain": domain,
        "title": lines[0][:60],
        "raw_content": text,
        "cc_segment": f"crawl-data/CC-MAIN-{shard.snapshot}/segments/0/wet/made-up.warc.wet.gz",
        "original_nlines": len(lines) + 7,
        "original_length": len(text) + 300,
        "line_ids": list(range(3, 3 + len(lines))),
        "language": shard.language,
        "language_score": round(0.6 + 0.4 * _share(text, "language"), 2),
        "perplexity": round(50 + 900 * _share(text, "perplexity"), 1),
        "bucket": shard.bucket,
    }


def _document_scores(doc: Record) -> dict[str, float | None]:
    text, words = doc["raw_content"], re.findall(r"\w+", doc["raw_content"].lower())
    letters, counts = sum(map(len, words)), Counter(words)

    def per(amount: float, total: float) -> float | None:
        return round(amount / total, 8) if total else None

    def repeated(n: int) -> list[int]:
        grams = Counter(zip(*(words[k:] for k in range(n)), strict=False))
        return [count * sum(map(len, gram)) for gram, count in grams.items() if count > 1]

    scores: dict[str, float | None] = {
        name: round(_share(text, name), 8) if exists_in(name, doc["language"]) else None
        for name in DOCUMENT_SIGNALS
    }
    fields = (
        "length",
        "original_length",
        "nlines",
        "original_nlines",
        "language_score",
        "perplexity",
    )
    scores |= {f"ccnet_{name}": float(doc[name]) for name in fields}
    scores["ccnet_bucket"] = float(BUCKETS.index(doc["bucket"]))
    own = {
        "curly_bracket": per(text.count("{") + text.count("}"), len(text)),
        "ldnoobw_words": 0.0,
        "lorem_ipsum": per(text.lower().count("lorem ipsum"), len(text)),
        "ut1_blacklist": None,
        "frac_all_caps_words": per(sum(map(str.isupper, text.split())), len(words)),
        "frac_lines_end_with_ellipsis": per(len(re.findall(r"(?m)\.\.\.$", text)), doc["nlines"]),
        "frac_no_alph_words": per(sum(map(str.isdigit, words)), len(words)),
        "frac_unique_words": per(len(counts), len(words)),
        "mean_word_length": per(letters, len(words)),
        "num_sentences": float(len(re.findall(r"\w[.!?]", text))),
        "symbol_to_word_ratio": per(text.count("#") + text.count("..."), len(words)),
        "unigram_entropy": per(
            sum(n * math.log(len(words) / n) for n in counts.values()), len(words)
        ),
        "word_count": len(words),
    }
    for n in range(2, 5):
        own[f"frac_chars_top_{n}gram"] = per(max(repeated(n), default=0), letters)
    for n in range(5, 11):
        own[f"frac_chars_dupe_{n}grams"] = per(min(letters, sum(repeated(n)) / n), letters)
    return scores | {f"rps_doc_{name}": score for name, score in own.items()}


_LINE_SCORES = {
    "ending_with_terminal_punctution_mark": lambda line: float(line.rstrip()[-1:] in tuple(".!?")),
    "javascript_counts": lambda line: float(line.lower().count("javascript")),
    "num_words": lambda line: len(line.split()),
    "numerical_chars_fraction": lambda line: round(sum(map(str.isdigit, line)) / len(line), 8),
    "start_with_bulletpoint": lambda line: float(line.startswith("•")),
    "uppercase_letter_fraction": lambda line: round(sum(map(str.isupper, line)) / len(line), 8),
}


def signals(shard: Shard, row: int, doc: Record) -> Record:
    text, doc_id = doc["raw_content"], f"{shard.id_prefix}{row}"
    spans = {name: [[0, len(text), score]] for name, score in _document_scores(doc).items()}
    lines = list(re.finditer(r"[^\n]*\n|[^\n]+", text))
    for name, score in _LINE_SCORES.items():
        spans[f"rps_lines_{name}"] = [[*line.span(), score(line[0])] for line in lines]
    metadata = {key: doc[key] for key in ("cc_segment", "url", "source_domain", "language")}
    metadata |= {"cc_net_source": shard.id_prefix[:-1], "snapshot_id": shard.snapshot}
    return {"id": doc_id, "id_int": _id_int(doc_id), "metadata": metadata, "quality_signals": spans}


def _id_int(doc_id: str) -> int:
    return int.from_bytes(hashlib.sha1(doc_id.encode()).digest()[:8], "little")


def signature(text: str) -> dict[str, list[bytes] | None]:
    """A real minhash of the text's 13-word shingles, cut into each similarity's bands."""
    words = re.findall(r"\w+", text.lower())
    shingles = [zlib.crc32(" ".join(words[n : n + 13]).encode()) for n in range(len(words) - 12)]
    if not shingles:
        return dict.fromkeys(BANDING)
    least = (np.outer(np.array(shingles, np.uint64), _SALTS).min(axis=0) >> 32).astype(">u4")
    return {
        name: [least[n * width : (n + 1) * width].tobytes() for n in range(count)]
        for name, (count, width) in BANDING.items()
    }


def _place(root: Path, shard: Shard, component: str) -> Path:
    path = root / shard.path(component)
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_lines(root: Path, shard: Shard, component: str, lines: Iterable[Record | bytes]) -> None:
    """Signals are compact and documents are spaced, as the producer's are."""
    separators = (",", ":") if component == SIGNALS else None
    with gzip.GzipFile(_place(root, shard, component), "wb", 6, mtime=0) as file:
        for line in lines:
            if not isinstance(line, bytes):
                line = json.dumps(line, ensure_ascii=False, separators=separators).encode()
            file.write(line + b"\n")


def write_duplicates(root: Path, shard: Shard, digests: dict[int, str]) -> None:
    columns = {
        "shard_id": [shard.id_prefix[:-1]] * len(digests),
        "doc_id": [f"{shard.id_prefix}{row}" for row in digests],
        "digest": [digest.removeprefix("sha1:") for digest in digests.values()],
    }
    table = pa.table(columns, pa.schema([(name, pa.string()) for name in columns]))
    pq.write_table(table, _place(root, shard, DUPLICATES))


def write_minhash(root: Path, shard: Shard, signatures: dict[int, Record]) -> None:
    ids = [f"{shard.id_prefix}{row}" for row in signatures]
    columns = {
        "shard_id": pa.array([shard.id_prefix[:-1]] * len(ids), pa.string()),
        "id": pa.array(ids, pa.string()),
        "id_int": pa.array(map(_id_int, ids), pa.uint64()),
    }
    for name in BANDING:
        bands = [found.get(name) for found in signatures.values()]
        columns[f"signature_sim{name}"] = pa.array(bands, pa.list_(pa.binary()))
    pq.write_table(pa.table(columns), _place(root, shard, MINHASH), write_statistics=False)


def write_corpus(root: Path, texts: dict[str, Sequence[str]]) -> None:
    """All components for these tags. Repeats are listed as duplicates, newest snapshot first."""
    seen: set[str] = set()
    shards = sorted(filter(None, map(Shard.named, texts)), key=lambda shard: shard.ordinal)
    for shard in sorted(shards, key=lambda shard: shard.snapshot, reverse=True):
        docs = [document(shard, row, text) for row, text in enumerate(texts[shard.tag])]
        write_lines(root, shard, DOCUMENTS, docs)
        if shard.is_tail:
            continue
        write_lines(root, shard, SIGNALS, (signals(shard, *pair) for pair in enumerate(docs)))
        write_minhash(root, shard, {n: signature(doc["raw_content"]) for n, doc in enumerate(docs)})
        repeats = {}
        for row, doc in enumerate(docs):
            if doc["digest"] in seen:
                repeats[row] = doc["digest"]
            seen.add(doc["digest"])
        write_duplicates(root, shard, repeats)
