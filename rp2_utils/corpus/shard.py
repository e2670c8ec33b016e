"""The corpus's coordinates: snapshots, languages, buckets, shards, and the files of a shard."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from rp2_utils.corpus.signals import DOCUMENT_SIGNALS, LINE_SIGNALS

PUBLIC_HOST = "https://data.together.xyz/redpajama-data-v2/v1.0.0"
HUB_REPOSITORY = "togethercomputer/RedPajama-Data-V2"

_WEEKS = {
    2014: (15, 23, 35, 41, 42, 49, 52),
    2015: (14, 22, 27, 32, 35, 40, 48),
    2016: (7, 18, 22, 26, 30, 36, 40, 44, 50),
    2017: (4, 9, 17, 22, 26, 30, 34, 39, 43, 47, 51),
    2018: (5, 9, 13, 17, 22, 26, 30, 34, 39, 43, 47, 51),
    2019: (4, 9, 13, 18, 22, 26, 30, 35, 39, 43, 47, 51),
    2020: (5, 10, 16, 24, 29, 34, 40, 45, 50),
    2021: (4, 10, 17, 21, 25, 31, 39, 43, 49),
    2022: (5, 21, 27, 33, 40, 49),
    2023: (6, 14),
}
SNAPSHOTS = tuple(f"{year}-{week:02d}" for year, weeks in _WEEKS.items() for week in weeks)
LANGUAGES = ("en", "de", "fr", "es", "it")
BUCKETS = ("head", "middle", "tail")
NUMBERS = 5000
SHARD_COUNT = len(LANGUAGES) * len(SNAPSHOTS) * len(BUCKETS) * NUMBERS
# A block is the 5,000 shards that differ only in their number. These are in row order.
_BLOCKS = [(language, s, bucket) for language in LANGUAGES for s in SNAPSHOTS for bucket in BUCKETS]
_BLOCK_NUMBERS = {block: number for number, block in enumerate(_BLOCKS)}

DOCUMENTS, SIGNALS, DUPLICATES, MINHASH = "documents", "quality_signals", "duplicates", "minhash"
DEFAULT_COMPONENTS = (DOCUMENTS, SIGNALS, DUPLICATES)
# How many minhash bands each similarity has.
BANDS = {"0.7": 14, "0.8": 9, "0.9": 5, "1.0": 1}


def bands_column(similarity: str) -> str:
    """The column of minhash bands. Its underscore marks it as for the package's own use."""
    return f"_bands_{similarity}"


@dataclass(frozen=True)
class Component:
    """One kind of file. It is fetched only if a job needs one of its `columns`."""

    name: str
    suffix: str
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
    Component(DOCUMENTS, ".json.gz", in_tail=True),
    Component(SIGNALS, ".signals.json.gz", _SIGNAL_COLUMNS),
    Component(DUPLICATES, ".duplicates.parquet", _DUPLICATE_COLUMNS),
    # The producer wrote signals and minhash in one job, and lists only the signals that it lost.
    Component(MINHASH, ".minhash.parquet", _BAND_COLUMNS, lost_with=SIGNALS),
)
COMPONENT_BY_NAME = {component.name: component for component in _ALL}
COMPONENTS = tuple(COMPONENT_BY_NAME)
COMPONENT_COLUMNS = {name: kind for one in _ALL for name, kind in one.columns.items()}


_ANY_SUFFIX = "|".join(re.escape(component.suffix) for component in _ALL)
_TAG = re.compile(
    rf"(?:^|/)(\d{{4}})-(\d\d?)/(\d{{1,4}})/([a-z]{{2}})_([a-z]+)(?:{_ANY_SUFFIX})?$", re.ASCII
)


@dataclass(frozen=True, slots=True)
class Shard:
    """Some thousands of documents, with one file for each component.

    Jobs divide their work, fail and resume shard by shard.
    """

    language: str
    snapshot: str
    bucket: str
    number: int

    @classmethod
    def at(cls, ordinal: int) -> Self:
        """The shard whose `ordinal` this is."""
        block, number = divmod(ordinal, NUMBERS)
        return cls(*_BLOCKS[block], number)

    @classmethod
    def named(cls, text: str) -> Self | None:
        """The shard that a tag, path or URL ends in, if the corpus has one."""
        if match := _TAG.search(text):
            year, week, number, language, bucket = match.groups()
            block = (language, f"{year}-{int(week):02d}", bucket)
            if block in _BLOCK_NUMBERS and int(number) < NUMBERS:
                return cls(*block, int(number))
        return None

    @property
    def ordinal(self) -> int:
        """The shard's place in row order: language, snapshot, bucket, number."""
        return _BLOCK_NUMBERS[self.language, self.snapshot, self.bucket] * NUMBERS + self.number

    @property
    def tag(self) -> str:
        return f"{self.snapshot}/{self.number:04d}/{self.language}_{self.bucket}"

    @property
    def id_prefix(self) -> str:
        """A document's id is this, then its row number."""
        return f"{self.tag}.json.gz/"

    @property
    def is_tail(self) -> bool:
        return self.bucket == "tail"

    def has(self, component: str) -> bool:
        """Whether the host publishes this component for shards of this bucket."""
        return COMPONENT_BY_NAME[component].in_tail or not self.is_tail

    def path(self, component: str) -> str:
        return f"{component}/{self.tag}{COMPONENT_BY_NAME[component].suffix}"


def shard_of_file(path: str) -> Shard | None:
    """The shard, if `path` is exactly where the host keeps one of its files."""
    shard, component = Shard.named(path), path.partition("/")[0]
    return shard if shard and component in COMPONENTS and shard.path(component) == path else None
