"""The kinds of file that a shard has on the host."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS

# How many minhash bands each similarity has.
BANDS = {"0.7": 14, "0.8": 9, "0.9": 5, "1.0": 1}


def bands_column(similarity: str) -> str:
    """Columns that start with an underscore are for the package's own use."""
    return f"_bands_{similarity}"


@dataclass(frozen=True)
class Component:
    """One kind of file. It is fetched only if a job needs one of its `columns`."""

    name: str
    suffix: str
    # The `ComponentFile` that reads and checks it, as "module.Class" within `rp2_utils.read`.
    # It is imported on use, so that planning needs no Arrow.
    reader: str = ""
    # Each column's Arrow type, by name. "list:" before a type makes a list of it.
    columns: Mapping[str, str] = field(default_factory=dict)
    # The host has only documents for tail shards.
    in_tail: bool = False
    # The component whose list of missing files also covers this one.
    lost_with: str | None = None


_SIGNAL_COLUMNS = {
    "quality_signals": "string",
    **dict.fromkeys(DOCUMENT_SIGNALS, "float64"),
    **dict.fromkeys(LINE_SIGNALS, "list:float64"),
}
_DUPLICATE_COLUMNS = {"is_duplicate": "bool", "quality_signals": "string"}
_BAND_COLUMNS = dict.fromkeys(map(bands_column, BANDS), "list:binary")

_ALL = (
    Component("documents", ".json.gz", in_tail=True),
    Component("quality_signals", ".signals.json.gz", "signal_join.SignalsFile", _SIGNAL_COLUMNS),
    Component("duplicates", ".duplicates.parquet", "duplicates.DuplicatesFile", _DUPLICATE_COLUMNS),
    # The producer wrote signals and minhash in one job, and lists only the signals that it lost.
    Component(
        "minhash",
        ".minhash.parquet",
        "minhash.MinhashFile",
        _BAND_COLUMNS,
        lost_with="quality_signals",
    ),
)
COMPONENT_BY_NAME = {component.name: component for component in _ALL}
COMPONENT_COLUMNS = {name: kind for one in _ALL for name, kind in one.columns.items()}
