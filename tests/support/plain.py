"""The slow and obvious way to read a mirror, which the product must agree with."""

import gzip
import json
from pathlib import Path

import pyarrow.parquet as pq

ORDER = ("en", "de", "fr", "es", "it", "head", "middle", "tail")


def tags(root):
    def place(tag):
        snapshot, number, name = tag.split("/")
        language, bucket = name.split("_")
        return ORDER.index(language), snapshot, ORDER.index(bucket), number

    folder = Path(root, "documents")
    found = (str(path.relative_to(folder))[: -len(".json.gz")] for path in folder.rglob("*.gz"))
    return sorted(found, key=place)


def json_lines(path):
    if not path.exists():
        return []
    return [json.loads(line) for line in gzip.decompress(path.read_bytes()).split(b"\n")[:-1]]


def records(root):
    """Each document's fields, with its doc_id, signals (or None) and is_duplicate."""
    for tag in tags(root):
        lines = json_lines(root / f"quality_signals/{tag}.signals.json.gz")
        signals = {line["id"]: line["quality_signals"] for line in lines}
        path = root / f"duplicates/{tag}.duplicates.parquet"
        listed = pq.read_table(path)["doc_id"].to_pylist() if path.exists() else []
        for row, document in enumerate(json_lines(root / f"documents/{tag}.json.gz")):
            doc_id = f"{tag}.json.gz/{row}"
            mark = None if tag.endswith("tail") else doc_id in listed
            yield document | {
                "doc_id": doc_id,
                "signals": signals.get(doc_id),
                "is_duplicate": mark,
            }


def rows(root, dedupe=False):
    """The upstream layout, with its JSON columns parsed."""
    kept = (one for one in records(root) if not (dedupe and one["is_duplicate"]))
    fields = ("url", "language", "source_domain", "date_download", "digest")
    return [
        {
            "raw_content": one["raw_content"],
            "doc_id": one["doc_id"],
            "meta": {name: one[name] for name in fields}
            | {"partition": "tail" if one["is_duplicate"] is None else "head_middle"},
            "quality_signals": (one["signals"] or {}) | {"is_duplicate": one["is_duplicate"]},
        }
        for one in kept
    ]


def rows_of(root, *prefixes):
    """The rows whose ids start with a snapshot, a shard's tag or the like."""
    return [row for row in rows(root) if row["doc_id"].startswith(prefixes)]


def parsed(found):
    columns = ("meta", "quality_signals")
    return [row | {name: json.loads(row[name]) for name in columns if name in row} for row in found]


def ids(found):
    return [row["doc_id"] for row in found]


def exported(dest):
    """An export's rows in the manifest's order."""
    found = []
    for entry in json.loads(Path(dest, "manifest.json").read_text())["files"]:
        path = Path(dest, entry["path"])
        if path.suffix == ".jsonl":
            found += map(json.loads, path.read_bytes().split(b"\n")[:-1])
        else:
            found += pq.ParquetFile(path).read().to_pylist()
    return parsed(found)


def files(root, *folders):
    """The bytes of each file that is not one of our records."""
    paths = (path for folder in folders or ("",) for path in Path(root, folder).rglob("*"))
    named = {str(path.relative_to(root)): path for path in paths if path.is_file()}
    return {name: path.read_bytes() for name, path in named.items() if not name.startswith(".rp2")}


def best_first(found):
    """Newest snapshot first, then row order."""
    return sorted(found, key=lambda row: row["doc_id"][:7], reverse=True)


def first_copies(found):
    """What dedupe="selection" keeps."""
    best = {row["meta"]["digest"]: row["doc_id"] for row in reversed(best_first(found))}
    return [row for row in found if best[row["meta"]["digest"]] == row["doc_id"]]


def union_find(count, edges):
    """Each node's component, named by its smallest node."""
    parent = list(range(count))

    def find(node):
        while parent[node] != node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    for a, b in edges:
        low, high = sorted((find(a), find(b)))
        parent[high] = low
    return [find(node) for node in range(count)]


def survivors(root, eligible, similarity):
    """Each eligible id's survivor."""
    signatures = {}
    for path in Path(root, "minhash").rglob("*.parquet"):
        for row in pq.read_table(path).to_pylist():
            signatures[row["id"]] = row[f"signature_sim{similarity}"]
    digests = {row["doc_id"]: row["meta"]["digest"] for row in eligible}
    ranked, first = ids(best_first(eligible)), {}
    edges = [
        (first.setdefault(band, place), place)
        for place, doc_id in enumerate(ranked)
        for band in (digests[doc_id], *enumerate(signatures.get(doc_id) or ()))
    ]
    return {ranked[n]: ranked[root] for n, root in enumerate(union_find(len(ranked), edges))}
