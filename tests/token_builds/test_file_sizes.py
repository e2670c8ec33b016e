"""How a build is cut into files, and what large files need."""

import tracemalloc
from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pytest

from rp2_utils.token_builds.formats import BUILD_FORMATS


@pytest.mark.parametrize("kind", ["megatron", "nanotron"])
def test_the_index_of_a_large_file_is_right_and_is_not_held_in_memory(tmp_path, kind):
    lengths = np.arange(999) % 3 + 1
    ids = pa.array([[7] * n for n in lengths], pa.list_(pa.uint16()))
    schema = pa.schema([("input_ids", ids.type)], {"tokenizer_name": "bytes"})
    writer, batch = BUILD_FORMATS[kind], pa.record_batch([ids], schema=schema)
    with ExitStack() as stack:
        files = [stack.enter_context((tmp_path / end).open("w+b")) for end in writer.suffixes]
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        writer.write([batch] * 1500, schema, files)
        peak = tracemalloc.get_traced_memory()[1]
    lengths = np.tile(lengths, 1500)
    assert peak < 4 * len(lengths)
    ends, index = lengths.cumsum(), (tmp_path / writer.suffixes[1]).read_bytes()
    tables = [lengths.astype("<i4"), 2 * (ends - lengths), np.arange(len(ends) + 1)]
    expected = b"".join(map(np.ndarray.tobytes, tables if kind == "megatron" else [ends]))
    is_right = index[34 if kind == "megatron" else 0 :] == expected
    assert is_right
