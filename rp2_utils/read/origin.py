"""What a source holds: a mirror's files, or an export's. No other code tells the two apart."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from rp2_utils.corpus.estimates import Counts
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS
from rp2_utils.errors import AccessError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.arrays import schema_of
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.selection import Demands
from rp2_utils.read.step import Step
from rp2_utils.storage.damage import Files
from rp2_utils.storage.manifests import MANIFEST
from rp2_utils.storage.source import Source, Store, fingerprint_of
from rp2_utils.stored.manifests import ExportManifest
from rp2_utils.stored.records import Fingerprint
from rp2_utils.stored.settings import Settings

# The keys of an identity that depend on what the source holds.
FROM_THE_SOURCE = (Settings.shards, Settings.parent, Settings.NO_DUPLICATES)
# The way to dedupe that every job can take, whatever its source holds.
THROUGH_AN_EXPORT = (
    "Run `rp2 export NEW --dedupe selection` with this source and these selectors, and give NEW "
    "as the source, with no dedupe"
)


def unknown_duplicates(what: str) -> UsageError:
    return UsageError(
        f"{what} comes from a mirror with no duplicates files, so dedupe=True (--dedupe) could "
        f"drop nothing. {THROUGH_AN_EXPORT}. Or download those files, and export the mirror again."
    )


@dataclass(frozen=True)
class Wanted:
    """What a job asks of its source."""

    options: Options
    selection: Selection
    columns: Sequence[str]
    steps: Sequence[Step]

    @property
    def languages(self) -> Collection[str]:
        return self.selection.count_by("language").keys()

    def needs(self, shard: Shard) -> set[str]:
        return set(self.columns).union(*(step.needs(shard) for step in self.steps))


class Origin(ABC):
    """Where a method takes `columns`, they are all those that the job and its steps need.

    The defaults are true of the host's own files.
    """

    source: Source
    index: Index

    # What it holds.

    @property
    def manifest(self) -> ExportManifest | None:
        """None for a mirror."""
        return None

    @property
    def layout(self) -> str:
        return "upstream"

    @property
    def stored_columns(self) -> Sequence[str]:
        """The columns that an earlier job wrote."""
        return ()

    @property
    def column_types(self) -> Mapping[str, str]:
        """The type names of those that are not the corpus's own."""
        return {}

    @property
    def numeric_columns(self) -> list[str]:
        """The stored columns of numbers, other than the signals and the fields that they repeat."""
        schema = schema_of(self.stored_columns, self.column_types)
        return [
            field.name
            for field in schema
            if (pa.types.is_integer(field.type) or pa.types.is_floating(field.type))
            and field.name.lower() not in (*ALL_SIGNALS, *FIELD_SIGNALS.values())
        ]

    @property
    def has_edited_text(self) -> bool:
        """Whether the text was edited, so that its line signals do not match it."""
        return False

    @property
    def may_have_masked_ips(self) -> bool:
        return False

    @property
    def computed_with(self) -> Mapping[str, Collection[str]] | None:
        """If an earlier job computed the signals: the languages that had each word list."""
        return None

    def offers(self, column: str) -> bool:
        return True

    @abstractmethod
    def identity(self) -> Settings:
        """What it adds to the options that decide the rows."""

    # Setting a job up.

    @abstractmethod
    def select(self, options: Options, demands: Demands) -> tuple[Options, Selection]:
        """The options with the partition that applies, and their shards."""

    @abstractmethod
    def choose_columns(
        self, options: Options, added: Sequence[str], optional: Sequence[str]
    ) -> tuple[str, ...]:
        """Steps give the `added` columns. The `optional` ones are there only if they are named."""

    @abstractmethod
    def for_measuring(
        self, selection: Selection, needed: Collection[str], has_line_rules: bool
    ) -> tuple["Origin", list[str]]:
        """The cheapest way to learn each text's length: an origin, and the columns to ask for."""

    @abstractmethod
    def refuse_lacking(self, wanted: Wanted) -> None:
        """Refuse what the job needs and the source is known not to have."""

    def warn_of_gaps(self, wanted: Wanted) -> None:  # noqa: B027
        """Say what the index of missing files will do to the rows."""

    # Estimates, for the notices before a large job.

    @abstractmethod
    def estimated_bytes(self, counts: Counts, needs: Callable[[Shard], Collection[str]]) -> float:
        """The size of the files to fetch for so many shards. `needs` gives a shard's columns."""

    @abstractmethod
    def fullness(self, selection: Selection) -> float:
        """How much text its shards have, where the corpus's average is 1."""

    # Reading a shard.

    @abstractmethod
    def paths(self, shard: Shard, columns: Collection[str]) -> list[str]:
        """The files to fetch."""

    def listed(self, shard: Shard, columns: Collection[str]) -> list[str]:
        """The components that would be read, were they not in the index of missing files."""
        return []

    @abstractmethod
    def rows(
        self, shard: Shard, files: Files, columns: Collection[str], tally: Tally, sort: bool
    ) -> Iterator[Rows]:
        """The shard's rows. They are known to be right only once the last has come."""

    # Telling whether a file has changed.

    def checksum(self, shard: Shard) -> str | None:
        """A checksum of the shard's files, if that is known without reading them."""
        return None

    @cached_property
    def can_compare_files(self) -> bool:
        """Whether a file can be told from another without fetching it whole."""
        if not isinstance(self.source, Store):
            return False
        try:
            self.source.size(MANIFEST)
        except AccessError:  # a bucket may allow reading, and no listing
            return False
        return True

    def fingerprints(self, shard: Shard, files: Files) -> dict[str, Fingerprint]:
        """What to record of the files that have been read."""
        checksum = self.checksum(shard)
        return {path: checksum or fingerprint_of(file, path) for path, file in files.items()}

    def is_unchanged(self, path: str, recorded: Fingerprint) -> bool | None:
        """None if the source has no such file."""
        assert isinstance(self.source, Store)
        return not isinstance(recorded, str) and self.source.is_unchanged(path, recorded)
