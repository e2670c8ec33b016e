"""Feeds libFuzzer's inputs to the parser of models, and to both scorers, which must agree.

`make fuzz` builds the compiled scorer with AddressSanitizer, and runs this.
"""

import ctypes
import importlib.util
import io
import struct
import sys
from pathlib import Path

import atheris
import numpy as np
import pyarrow as pa

with atheris.instrument_imports(include=["rp2_utils.classifiers"]):
    from rp2_utils.classifiers.folding import fold
    from rp2_utils.classifiers.model_file import ModelFile

from rp2_utils.errors import UsageError
from rp2_utils.kernels import scoring

module_path, corpus = map(Path, sys.argv[1:3])
spec = importlib.util.spec_from_file_location("_score", module_path)
scoring._score = importlib.util.module_from_spec(spec)


def small_model(word_ngrams, shortest, longest):
    entries = [(b"</s>", 0), (b"a", 0), ("é".encode(), 0), (b"__label__x", 1), (b"y", 1)]
    head = (793712314, 12, 2, 5, 5, 1, 5, word_ngrams, 3, 3, 7, shortest, longest, 100, 0.1)
    parts = [struct.pack("<14id", *head), struct.pack("<3i2q", 5, 3, 2, 9, -1)]
    parts += [word + struct.pack("<xq?", 1, is_label) for word, is_label in entries]
    for rows in (10, 2):
        parts += [struct.pack("<?2q", False, rows, 2), np.sin(np.arange(rows * 2, dtype="f4")).data]
    return b"".join(parts)


def folded(data):
    model, table = ModelFile(io.BytesIO(data), "model"), io.BytesIO()
    sizes = fold(model, model.labels[0].removeprefix("__label__"), table)
    return scoring.Folded.of(sizes, table.getvalue())


def exactly(data):
    """An array whose buffer has nothing after the text, which would hide a read too far."""
    buffer = np.empty(len(data), np.uint8)
    ctypes.memmove(buffer.ctypes.data, data, len(data))
    ends = pa.py_buffer(np.array([0, len(data)], np.int32))
    return pa.Array.from_buffers(pa.string(), 1, [None, ends, pa.py_buffer(buffer)])


def compare(table, data):
    table.compiled_sums(exactly(data))  # also bytes that are no UTF-8
    text = exactly(data.decode(errors="ignore").encode())
    for compiled, plain in zip(table.compiled_sums(text), table.plain_sums(text), strict=True):
        assert np.array_equal(compiled, plain)


MODELS = [small_model(1, 0, 0), small_model(3, 1, 3)]
TABLES = list(map(folded, MODELS))


def try_one(data):
    for table in TABLES:
        compare(table, data)
    try:
        compare(folded(data), "a é y b </s> c".encode())
    except UsageError:
        return


corpus.mkdir(exist_ok=True)
for number, seed in enumerate([*MODELS, "\u3000a é\u2028__label__x\x85y </s> a\xa0".encode()]):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup([sys.argv[0], str(corpus), *sys.argv[3:]], try_one)
atheris.Fuzz()
