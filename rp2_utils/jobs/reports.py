"""What each job returns. `--json` prints the same fields."""

from dataclasses import asdict, dataclass
from typing import Any

from rp2_utils.errors import FileError


@dataclass(frozen=True)
class Failure:
    """A file that could not be had, with the cause and the cure."""

    path: str
    error: str

    @classmethod
    def of(cls, error: FileError) -> "Failure":
        return cls(error.path, str(error))

    @classmethod
    def about(cls, path: str, text: str) -> "Failure":
        return cls.of(FileError.about(path, text))


@dataclass(frozen=True)
class Report:
    @property
    def ok(self) -> bool:
        """False if some file could not be had: the command then exits with 1."""
        return not getattr(self, "failed", ())

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]


@dataclass(frozen=True)
class DownloadReport(Report):
    dest: str
    shards: int
    files_fetched: int
    files_present: int
    files_listed: int
    bytes_fetched: int
    failed: list[Failure]


@dataclass(frozen=True)
class VerifyReport(Report):
    """`absent` and `damaged` are what is still wrong, after any repair."""

    target: str
    files_intact: int
    listed: list[str]
    absent: list[str]
    damaged: list[Failure]
    repaired: list[str]
    shards_unfinished: int = 0

    @property
    def ok(self) -> bool:
        return not (self.absent or self.damaged or self.shards_unfinished)


@dataclass(frozen=True)
class ExportReport(Report):
    """The counts cover this rank's shards, those of earlier runs included."""

    dest: str
    shards: int
    shards_reused: int
    shards_outstanding: int
    rows_read: int
    rows_written: int
    dropped: dict[str, int]
    gaps: dict[str, int]
    cluster_sizes: dict[int, int]
    failed: list[Failure]


@dataclass(frozen=True)
class StatsReport(Report):
    """`signals` is by language, then signal; `rules` is by language, then rule."""

    shards: int
    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    gaps: dict[str, int]
    signals: dict[str, dict[str, dict[str, Any]]]
    rules: dict[str, dict[str, dict[str, int]]]
    failed: list[Failure]


@dataclass(frozen=True)
class PlanReport(Report):
    source: str
    shards: int
    files: dict[str, int]
    listed: dict[str, int]
    estimated_bytes: int
    estimated_documents: int
    estimated_tokens: int
    urls: list[str]


@dataclass(frozen=True)
class RefreshReport(Report):
    source: str
    path: str
    files: int
    added: list[str]
    removed: list[str]


@dataclass(frozen=True)
class RecipesReport(Report):
    """Each recipe's description, and the TOML text of the one that was asked for."""

    recipes: dict[str, str]
    text: str | None
