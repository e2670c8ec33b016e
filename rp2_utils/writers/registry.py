"""The formats, by the names that users give them."""

from rp2_utils.writers.jsonl import JsonLines
from rp2_utils.writers.parquet import Parquet
from rp2_utils.writers.writer import Writer

# A shard of an export is one file, whose suffix is the format's name.
EXPORT_FORMATS: dict[str, Writer] = {
    "parquet": Parquet(),
    "jsonl": JsonLines(),
}
