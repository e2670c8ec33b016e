"""What each job returns. `--json` prints the same fields."""

import logging
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from rp2_utils.errors import FileError

# Marks a log record that says what the report says, so that the command prints it only once.
IN_REPORT = "in_report"
# Marks one that says nothing of this run's rows, so that `--quiet` leaves it out.
IS_ADVICE = "is_advice"
# Marks one that changes what the result holds, so that the command's summary says it too.
FOR_SUMMARY = "for_summary"

# The output of `rp2 find` starts with one of these. Users keep it, so they must never change.
FIND_HEADING = "# rp2 find, format 1"
FIND_HEADING_WITH_CLUSTERS = f"{FIND_HEADING}, with clusters"
NO_HIT_CAVEAT = (
    "The URL of a page that was not selected, such as one in tail, has no hit even if its text is "
    "here. For those, exclude what `rp2 find` gives on a mirror, with wider selectors."
)


@dataclass(frozen=True, order=True)
class Failure:
    """A file that could not be had. `error` names it, with the cause and the cure."""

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
    """The base of all reports. A field can also be read as `report["name"]`."""

    @property
    def ok(self) -> bool:
        """False if some file could not be had: the command then exits with 1."""
        return not getattr(self, "failed", ())

    def to_dict(self) -> dict[str, Any]:
        """The fields and `ok`, as `--json` prints them."""
        return asdict(self) | {"ok": self.ok}

    def __getitem__(self, name: str) -> Any:
        return self.to_dict()[name]


@dataclass(frozen=True)
class Seconds:
    """Where this run's time went. `elapsed` is by the clock, and the rest are summed over workers.

    `waiting` is for a remote source, and `reading` is inflating, parsing and checking its files, or
    those of a folder. `steps` and `passes` are by name. A pass is other work on the rows, such as
    clustering or shuffling. `other` is the job's own: setting up, and keeping its records.
    """

    elapsed: float = 0.0
    waiting: float = 0.0
    reading: float = 0.0
    steps: dict[str, float] = field(default_factory=dict)
    passes: dict[str, float] = field(default_factory=dict)
    writing: float = 0.0
    other: float = 0.0

    def parts(self) -> list[tuple[str, float]]:
        """All but `elapsed`, in the order of the work."""
        first = [("waiting for the source", self.waiting), ("reading", self.reading)]
        last = [("writing", self.writing), ("set-up and records", self.other)]
        return [*first, *self.steps.items(), *self.passes.items(), *last]

    def __str__(self) -> str:
        """The elapsed time, and the share of each part that has at least 1%."""
        total = sum(seconds for _, seconds in self.parts()) or 1.0
        shares = [f"{name} {one / total:.0%}" for name, one in self.parts() if one >= total / 100]
        time = f"{self.elapsed:.1f} s"
        if self.elapsed >= 120:
            minutes = self.elapsed / 60
            time = f"{minutes:.1f} min" if minutes < 120 else f"{minutes / 60:.1f} h"
        return f"{time} ({', '.join(shares)})" if shares else time


@dataclass(frozen=True)
class TimedReport(Report):
    """A report that says where the time went. Reports that differ only in that are equal."""

    seconds: Seconds = field(default_factory=Seconds, compare=False, kw_only=True)


@dataclass(frozen=True)
class DownloadReport(TimedReport):
    """What `download` did. Files are left untried only after the whole source has failed."""

    dest: str
    shards: int
    files_fetched: int
    files_present: int
    files_listed: int
    bytes_fetched: int
    failed: list[Failure]
    files_untried: int = 0


@dataclass(frozen=True)
class WithdrawReport(Report):
    """The absent files that the mirror no longer expects."""

    mirror: str
    withdrawn: list[str]


@dataclass(frozen=True)
class VerifyReport(TimedReport):
    """What `verify` found. `absent` and `damaged` are what is still wrong, after any repair.

    `unread` files look like shards, but have names that no job reads. Such a file is also under
    `damaged`, unless the mirror holds the rightly named file as well.
    """

    target: str
    files_intact: int
    listed: list[str]
    absent: list[str]
    damaged: list[Failure]
    repaired: list[str]
    shards_unfinished: int = 0
    unread: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not (self.absent or self.damaged or self.shards_unfinished)


@dataclass(frozen=True, kw_only=True)
class ReadReport(Report):
    """What became of the rows of some shards. `dropped` and `gaps` are counts by reason.

    `contaminated` counts rows by file, `edited` rows by step, `masked` addresses by kind, and
    `computed` the rows whose signals or minhash were computed. `excluded` counts rows by the entry
    of an exclusion list that names them or their text, and `entries_without_hits` the entries that
    named none. `entries_unknown` had no hit either, but the source cannot show that they name none.
    """

    shards: int
    rows_read: int
    rows_kept: int
    dropped: dict[str, int]
    gaps: dict[str, int]
    failed: list[Failure]
    contaminated: dict[str, int]
    edited: dict[str, int]
    masked: dict[str, int]
    computed: dict[str, int]
    excluded: dict[str, int] = field(default_factory=dict)
    entries_without_hits: int = 0
    entries_unknown: int = 0


@dataclass(frozen=True, kw_only=True)
class ExportReport(ReadReport, TimedReport):
    """What `export` or `near_dedupe` wrote: this rank's shards, those of earlier runs included."""

    dest: str
    shards_reused: int
    shards_outstanding: int
    rows_written: int
    cluster_sizes: dict[int, int]
    # "snapshot" if rows were compared only within each snapshot.
    within: str | None = None


@dataclass(frozen=True)
class StepOfCopies:
    """One step of `copies` in one language. `start` is its FROM, and `bound` the value there.

    `row_share` is of the selection's rows with a value. Only a rule with a quantile has one.
    """

    language: str
    column: str
    start: str
    copies: float
    bound: float | None
    row_share: float | None


@dataclass(frozen=True, kw_only=True)
class BuildReport(ReadReport, TimedReport):
    """What `build` wrote. `rows` and `tokens` are by split, and then by language.

    `bos_token` starts each document and `eos_token` ends it, unless they are None.
    `shards_used_up` were not drawn, since an excluded build holds all that they would give.

    With `copies`, `rows` and `tokens` count every copy, and `distinct_rows` and `distinct_tokens`
    each document once.
    """

    dest: str
    rows: dict[str, dict[str, int]]
    tokens: dict[str, dict[str, int]]
    files: int
    bos_token: str | None = None
    eos_token: str | None = None
    shards_used_up: int = 0
    distinct_rows: dict[str, dict[str, int]] = field(default_factory=dict)
    distinct_tokens: dict[str, dict[str, int]] = field(default_factory=dict)
    copy_bounds: list[StepOfCopies] = field(default_factory=list)


@dataclass(frozen=True)
class FoundDocument:
    """A document that a list names or, with `is_copy`, one that has the text of such a document.

    A field is None if the source does not hold it.
    """

    digest: str | None
    doc_id: str | None
    url: str | None
    is_copy: bool


@dataclass(frozen=True, kw_only=True)
class FindReport(TimedReport):
    """What `find` found. `hits` counts the documents by entry.

    `entries_without_hits` name nothing in the selection. `entries_unknown` had no hit either, but
    the source cannot show that their text is absent.
    """

    source: str
    shards: int
    documents: list[FoundDocument]
    hits: dict[str, int]
    entries_without_hits: int
    entries_unknown: int
    # Whether the source is a near-deduplicated pool, so that `documents` has clusters' survivors.
    has_clusters: bool
    failed: list[Failure]


@dataclass(frozen=True)
class Amount:
    """An amount of text, and its percentage of all that was read.

    `tokens` and `tokens_percent` are None without a tokenizer.
    """

    rows: int
    characters: int
    tokens: int | None
    rows_percent: float
    characters_percent: float
    tokens_percent: float | None


@dataclass(frozen=True)
class RecipeStats:
    """What an export with one recipe would keep, what each rule removes, and the top domains."""

    kept: Amount
    removed: dict[str, Amount]
    domains: dict[str, int]


@dataclass(frozen=True)
class FailedRule:
    """A rule that a document fails. A line rule lists the `lines` it removes, counted from 1."""

    rule: str
    value: float | str | None
    asks: str
    lines: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class ShowReport(Report):
    """One document. `fails` has every rule of the `recipe` that it fails, not only the first."""

    doc_id: str
    text: str | None
    fields: dict[str, Any]
    signals: dict[str, Any]
    recipe: str | None
    fails: list[FailedRule]


@dataclass(frozen=True, kw_only=True)
class StatsReport(ReadReport, TimedReport):
    """What `stats` measured. `signals` and `rules` are by language, and then by name.

    `recipes` has an entry for each recipe that was given. `rules`, `rows_kept` and the other counts
    of rows describe the first recipe.
    """

    total: Amount
    domains: dict[str, int]
    recipes: dict[str, RecipeStats]
    signals: dict[str, dict[str, dict[str, Any]]]
    rules: dict[str, dict[str, dict[str, int]]]


@dataclass(frozen=True, kw_only=True)
class InspectReport(Report):
    """A blend of `tokens` tokens. `length` is its number of items, if seq_len was given.

    `parts` has each part's `tokens`, `tokens_given`, `share` and `epochs`. `tokenizer` is as in a
    build's manifest. Of the rest, only what was asked for is filled:

    - `languages`, `snapshots` and `lengths` are shares of the tokens. If `is_sampled`, the last two
      are from each part's first documents.
    - `items` has the documents in each item, as `TokenDataset.documents` does, with their `text`.
    - `arguments` is the text for the trainer.
    """

    split: str
    tokens: int
    length: int | None
    tokenizer: dict[str, Any] | None
    parts: dict[str, dict[str, Any]]
    languages: dict[str, float] = field(default_factory=dict)
    snapshots: dict[str, float] = field(default_factory=dict)
    lengths: dict[str, float] = field(default_factory=dict)
    is_sampled: bool = False
    items: dict[int, list[dict[str, Any]]] = field(default_factory=dict)
    arguments: str | None = None


@dataclass(frozen=True)
class PlanReport(Report):
    """The size of a selection. `files` and `listed` are exact counts, by component."""

    source: str
    shards: int
    files: dict[str, int]
    listed: dict[str, int]
    estimated_bytes: int
    estimated_documents: int
    estimated_tokens: int
    urls: list[str]
    # With a budget, all fields are for the shards that a build would draw, and these are filled.
    estimated_build_bytes: int | None = None
    estimated_disk_bytes: int | None = None
    estimated_shortfall: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class RefreshReport(Report):
    """The new index of missing files, and how it differs from the old one."""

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


def lines_by_cause(failures: Iterable[Failure]) -> list[str]:
    """One line for each cause: the error of its first file, and how many more files share it."""
    groups: dict[str, list[Failure]] = {}
    for failure in failures:
        # Errors have the same cause if they differ only in paths and numbers, HTTP statuses apart.
        cause = re.sub(r"\S*/\S*|(?<!HTTP )\b\d+", "", failure.error)
        groups.setdefault(cause, []).append(failure)
    return [
        first.error
        + (f" The same for {len(rest):,} more: {1 + len(rest):,} files." if rest else "")
        for first, *rest in groups.values()
    ]


def warn_of_failures(lead: str, failed: Iterable[Failure]) -> None:
    for line in lines_by_cause(failed):
        logging.getLogger("rp2_utils").warning("%s %s", lead, line, extra={IN_REPORT: True})


def advise(message: str, *values: object) -> None:
    """Log a hint, or news of progress. Anything that bears on the rows is a plain warning."""
    logging.getLogger("rp2_utils").warning(message, *values, extra={IS_ADVICE: True})


def tell(message: str, *values: object) -> None:
    """Warn that the result holds less than the options suggest. A summary repeats this."""
    logging.getLogger("rp2_utils").warning(message, *values, extra={FOR_SUMMARY: True})
