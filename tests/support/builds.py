"""Reading a build the slow and obvious way."""

import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq


def manifest(dest):
    return json.loads(Path(dest, "manifest.json").read_text())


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
            tokens = np.fromfile(path, f"<u{manifest(dest)['tokenizer']['token_bytes']}")
            if path.suffix == ".bin":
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
