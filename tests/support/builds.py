"""Reading a build the slow and obvious way."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


def manifest(dest):
    return json.loads(Path(dest, "manifest.json").read_text())


def llmc_tokens(path):
    """A file's ids, after the checks that llm.c's loaders make of its header and its size."""
    data = Path(path).read_bytes()
    magic, version, count, *rest = np.frombuffer(data, "<i4", 256).tolist()
    width = {(20240520, 1): 2, (20240801, 7): 4}[magic, version]
    assert count > 0 and len(data) == 1024 + count * width and not any(rest)
    return np.frombuffer(data, f"<u{width}", offset=1024)


def rows(dest, split="train"):
    """Each document in the split's order, with `doc_id` and any `input_ids`."""
    found = []
    for path in sorted(Path(dest, split).glob("*")):
        if path.suffix == ".parquet":
            found += pq.ParquetFile(path).read().to_pylist()
        elif path.suffix == ".gz":
            found += map(json.loads, gzip.decompress(path.read_bytes()).split(b"\n")[:-1])
        elif path.suffix in (".bin", ".ds"):
            ids = (
                pq.ParquetFile(Path(dest, "ids", split, f"{path.stem}.parquet")).read().to_pylist()
            )
            described = manifest(dest)
            tokens = np.fromfile(path, f"<u{described['tokenizer']['token_bytes']}")
            if described["settings"]["format"] == "llmc":
                tokens = llmc_tokens(path)
                starts = np.flatnonzero(tokens == described["tokenizer"]["eos_token_id"])
                assert starts[0] == 0
                ends = [*starts[1:], len(tokens)]
            elif path.suffix == ".bin":
                ends = np.fromfile(path.with_suffix(".idx"), "<i4", len(ids), offset=34).cumsum()
            else:
                ends = np.fromfile(f"{path}.index", "<i8")
            parts = np.split(tokens, ends)[:-1]
            found += [
                row | {"input_ids": part.tolist()} for row, part in zip(ids, parts, strict=True)
            ]
    return found


def ids(dest, split="train"):
    return [row["doc_id"] for row in rows(dest, split)]
