"""Feeds the compiled reader with libFuzzer's inputs, and compares it with the plain one.

`make fuzz` builds the module with AddressSanitizer, and runs this.
"""

import ctypes
import importlib.util
import sys
from pathlib import Path

import atheris
import numpy as np

from rp2_utils.read import compiled
from tests.support import both_paths

module_path, corpus = map(Path, sys.argv[1:3])
scan = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_scan", module_path))
compiled._scan = scan


def exactly(data):
    """A buffer with nothing after it. `bytes` ends in a zero, which would hide a read too far."""
    buffer = np.empty(len(data), np.uint8)
    ctypes.memmove(buffer.ctypes.data, data, len(data))
    return buffer


def try_one(data):
    block, prefix = exactly(data), both_paths.SHARD.id_prefix
    found = [
        scan.documents(
            block, ("raw_content", "title", "length", "perplexity", "line_ids"), "Ssifl"
        ),
        scan.signals(block, both_paths.NAMES, prefix, False),
        scan.signals(block, both_paths.NAMES, prefix, True),
    ]
    # Each converter gets bytes that no scan has checked, and the least room that it accepts.
    spans, ends = np.array([0, len(data)], np.int32), np.empty(1, np.int32)
    scan.texts(block, spans, exactly(data), ends)
    scan.copies(block, spans, exactly(data), ends)
    scan.numbers(block, spans, np.empty(1), ends)
    scan.scores(block, spans, exactly(data * 3), ends)
    document, four = exactly(b'"u"12'), np.array([0, 3, 3, 5], np.int32)
    scan.agreeing(document, four, exactly(b'"u"' + data), np.array([0, 3, 3, 3 + len(data)], "i4"))
    scan.agreeing(block, np.tile(spans, 2), block, np.tile(spans, 2))
    # What the scans refuse goes by the plain path alone, so there is nothing to compare.
    if any(found):
        both_paths.check(data)


corpus.mkdir(exist_ok=True)
lines = both_paths.ordinary_lines()
for number, seed in enumerate([*lines, b"\n".join(lines[1:]), b"[[0,1,0.5], [1,2,null]]"]):
    (corpus / f"seed-{number}").write_bytes(seed)
atheris.Setup([sys.argv[0], str(corpus), *sys.argv[3:]], try_one)
atheris.Fuzz()
