"""The formats, by the names that users give them. Each is "module.Class" within this folder."""

import importlib
from collections.abc import Mapping

from rp2_utils.options import values
from rp2_utils.options.parsed import parse_value
from rp2_utils.writers.writer import Writer

# A shard of an export is one file, whose suffix is the format's name.
EXPORT_FORMATS = {
    "parquet": "parquet.Parquet",
    "jsonl": "jsonl.JsonLines",
}
BUILD_FORMATS = {
    "megatron": "megatron.Megatron",
    "nanotron": "nanotron.Nanotron",
    "parquet": "parquet.ParquetByBatch",
    "jsonl": "jsonl.GzippedJsonLines",
}


def writer_for(written: str, formats: Mapping[str, str]) -> tuple[str, Writer]:
    """The format's proper name, and its writer."""
    name = parse_value("format", written, values.choice(*formats))
    module, _, writer = formats[name].partition(".")
    return name, getattr(importlib.import_module(f"{__package__}.{module}"), writer)()
