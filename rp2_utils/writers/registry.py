"""The formats, by the names that users give them."""

from rp2_utils.writers.jsonl import GzippedJsonLines, JsonLines
from rp2_utils.writers.megatron import Megatron
from rp2_utils.writers.nanotron import Nanotron
from rp2_utils.writers.parquet import Parquet, ParquetByBatch
from rp2_utils.writers.writer import Writer

# A shard of an export is one file, whose suffix is the format's name.
EXPORT_FORMATS: dict[str, Writer] = {
    "parquet": Parquet(),
    "jsonl": JsonLines(),
}
BUILD_FORMATS: dict[str, Writer] = {
    "megatron": Megatron(),
    "nanotron": Nanotron(),
    "parquet": ParquetByBatch(),
    "jsonl": GzippedJsonLines(),
}
