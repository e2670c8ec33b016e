"""What the reader of a component offers: joining its file to the documents, and checking it."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import IO

from rp2_utils.corpus.shard import COMPONENT_BY_NAME, Shard
from rp2_utils.read.rows import Rows
from rp2_utils.read.tally import Tally


class OutOfOrder(Exception):
    """A file's lines are not in row order, so the shard must be read again with `sort`."""


@dataclass
class ComponentFile(ABC):
    """One shard's file. Every method may raise Damage."""

    file: IO[bytes] | None  # None where the source has none
    shard: Shard
    columns: Collection[str] = ()  # all that the job needs, of any component
    sort: bool = False
    is_computed: bool = False  # whether a step will fill in the rows that the file lacks
    is_unread: bool = False  # whether the file may exist, and was not requested

    def __post_init__(self) -> None:
        self.open()

    @abstractmethod
    def open(self) -> None:
        """Prepare to read. A small file may be read whole here."""

    @abstractmethod
    def join(self, rows: Rows, stop: int, tally: Tally) -> Rows:
        """The rows with this component's columns. No row before `stop` comes again."""

    @abstractmethod
    def finish(self, document_lines: int | None, tally: Tally) -> None:
        """Check the rest of the file, after the last `join`."""

    @abstractmethod
    def check_alone(self) -> int:
        """Check the whole file without joining it, and return the highest row that it names."""

    def check_digests(self, digests: Mapping[int, str]) -> None:  # noqa: B027
        """Compare with the documents' digests, if the file repeats them."""


def reader_of(component: str) -> type[ComponentFile]:
    module, _, name = COMPONENT_BY_NAME[component].reader.rpartition(".")
    reader: type[ComponentFile] = getattr(importlib.import_module(f"rp2_utils.read.{module}"), name)
    return reader
