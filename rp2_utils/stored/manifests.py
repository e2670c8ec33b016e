"""The manifests of exports and builds. docs/formats.md says what each field means."""

from collections import Counter
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any, ClassVar, Self
from urllib.parse import urlsplit

from msgspec import UNSET, Struct, UnsetType

from rp2_utils.reports import Failure
from rp2_utils.stored.records import Counts, FileEntry, Runs
from rp2_utils.stored.settings import Settings

# What stands for the user's own places, in a command and in a manifest's options.
SOURCE, DEST = "SOURCE", "DEST"
BUILD = "build"
ALL_STRINGS = "all strings"


class ListedFile(Struct, frozen=True, gc=False):
    path: str
    rows: int | None
    bytes: int
    sha256: str

    @classmethod
    def of(cls, entry: FileEntry) -> Self:
        assert entry.sha256
        return cls(entry.path, entry.rows, entry.bytes, entry.sha256)


class SkippedShard(Struct, frozen=True):
    shard: str
    path: str
    error: str

    @classmethod
    def of(cls, shard: str, path: str, kind: str | None) -> Self:
        """An error's text can name the user's folders and servers, so only its kind is given."""
        return cls(shard, path, f"{path}: {kind or 'it could not be had'}.")


class Selectors(Struct, frozen=True, kw_only=True):
    """The options that choose shards, as they were typed."""

    name: str
    snapshots: list[str]
    languages: list[str]
    partition: str
    shards: list[int]
    listing: str | None

    def differences(self, other: "Selectors") -> list[str]:
        """A listing is compared by its base name, which is all that a manifest has of it."""
        return [
            name
            for name in Selectors.__struct_fields__
            if _comparable(getattr(self, name)) != _comparable(getattr(other, name))
        ]


def _comparable(selector: object) -> object:
    return base_name(selector) if isinstance(selector, str) else selector


class Asked(Selectors, frozen=True, kw_only=True):
    """The main options. Those that only one kind of job has are for people to read."""

    source: str
    filter: str | None
    layout: str
    columns: list[str]
    dedupe: bool | str
    format: str
    similarity: str | UnsetType | None = UNSET
    within: str | UnsetType = UNSET
    validation: float | UnsetType = UNSET
    tokens: int | UnsetType | None = UNSET
    rows: int | UnsetType | None = UNSET
    mix: list[str] | UnsetType = UNSET
    spread: bool | UnsetType = UNSET
    seed: int | UnsetType = UNSET
    file_size: int | UnsetType = UNSET
    split: str | UnsetType = UNSET
    doc_tokens: list[int | None] | UnsetType = UNSET


class NamedRules(Struct, frozen=True):
    """A recipe's name, with the fields of its `settings.FilterRules`."""

    name: str
    rules: dict[str, Any]
    lines: dict[str, Any]
    allow: str | None
    block: str | None


class IndexUsed(Struct, frozen=True):
    digest: str
    date: str


class Parent(Struct, frozen=True, omit_defaults=True):
    """The export that was the source."""

    settings: Settings
    has_every_row: bool
    # Whether near-dedupe may have gone into it, or into an export before it.
    has_clusters: bool
    column_types: dict[str, str] = {}


class ComputedSignals(Struct, frozen=True):
    mode: str
    # For each signal that needs a list, the languages that had one.
    word_lists: dict[str, list[str]]


class TextsUsed(Struct, frozen=True):
    """How many texts of a test set were used, and how many were too short."""

    texts: int
    not_used: int


class Exclusion(Struct, frozen=True, omit_defaults=True):
    """A build or a list. It gets published, so it names no entry."""

    kind: str
    digest: str
    documents: int | None = None
    entries: int | None = None

    @classmethod
    def of_build(cls, digest: str, documents: int) -> Self:
        return cls(BUILD, digest, documents=documents)

    @classmethod
    def of_list(cls, digest: str, entries: int) -> Self:
        return cls("list", digest, entries=entries)


class TokenizerUsed(Struct, frozen=True):
    name: str
    sha256: str
    vocabulary_size: int
    token_bytes: int
    eos_token: str
    eos_token_id: int
    bos_token: str | None
    bos_token_id: int | None


class StepFiles(Struct, frozen=True, omit_defaults=True):
    """The files that a step was seen to read, with their digests, and the inputs that it wrote."""

    read: dict[str, str] = {}
    written: list[str] = []


class InputFile(Struct, frozen=True):
    name: str
    # None if the content could not be read a second time, as from a pipe.
    sha256: str | None


class Stage(Struct, frozen=True, omit_defaults=True):
    """One job in the making of a set. It names none of the user's places."""

    # This and the others that may be None are so if the stage did not record them.
    version: str | None
    command: list[str]
    inputs: list[InputFile]
    settings: Settings | None = None
    rows_read: int | None = None
    rows_written: int | None = None
    is_of_demo: bool = False
    shards_skipped: int = 0
    # The shards that it took from a mirror, if the command's selectors would take more from the
    # whole corpus: ranges of numbers, by their tag with {} for the number.
    shards: dict[str, list[tuple[int, int]]] = {}
    test_set_fields: list[str] = []
    recipe: str | None = None
    test_sets: list[str] = []
    exclusions: list[Exclusion] = []
    mask_covers: str | None = None
    tokenizer: str | None = None


class Manifest(Counts, frozen=True, omit_defaults=True, kw_only=True):
    """The fields that exports and builds share. The counts are totals of the finished shards."""

    complete: bool
    options: Asked
    recipe: NamedRules | None
    settings: Settings
    index: IndexUsed
    lineage: list[Stage]
    parent: Parent | None = None
    edited_text: bool = False
    column_types: dict[str, str] = {}
    computed_signals: ComputedSignals | None = None
    decontamination: dict[str, TextsUsed] = {}
    exclusions: list[Exclusion] = []
    list_entries: int = 0
    entries_with_hits: int = 0
    entries_unknown: int = 0
    mask_covers: str | None = None
    # The next two are never written to manifest.json, but to the file of `Withheld`.
    step_files: dict[str, StepFiles] = {}
    failures: list[Failure] = []
    # A digest of each of the long lists, which are checked as they are read.
    list_checksums: dict[str, str] = {}
    # Set by a migration: the earlier defaults and digests that this work may have been made with.
    departures: list[str] = []

    @property
    def may_have_masks(self) -> bool:
        return any(one.settings is None or one.settings.mask for one in self.lineage)

    @property
    def may_have_edited_text(self) -> bool:
        return self.edited_text or may_edit_text(self.lineage)

    @property
    def may_have_clusters(self) -> bool:
        return bool(self.settings.similarity or (self.parent and self.parent.has_clusters))


class ExportedShards(Struct, frozen=True):
    selected: int
    finished: int
    skipped: int
    outstanding: int


class Outstanding(Struct, frozen=True):
    ranks: list[int]
    first_shards: list[str]


class ExportManifest(Manifest, frozen=True, omit_defaults=True, kw_only=True):
    """The head alone. Its lists can have millions of entries, so they are read one by one."""

    FILES: ClassVar = "files"
    CLUSTER_FILES: ClassVar = "cluster_files"
    STALE_FILES: ClassVar = "stale_files"
    SKIPPED: ClassVar = "skipped"
    LISTS: ClassVar = {
        SKIPPED: SkippedShard,
        FILES: ListedFile,
        CLUSTER_FILES: ListedFile,
        STALE_FILES: ListedFile,
    }

    # `Settings.as_source` of the settings before they were published.
    as_source: str
    shards: ExportedShards
    outstanding: Outstanding | None = None


class BuiltShards(Struct, frozen=True, omit_defaults=True):
    used: int
    skipped: int
    used_up: int | None = None


class CopyBound(Struct, frozen=True):
    """One step of `copies` in one language."""

    language: str
    column: str
    start: str  # FROM, with any %
    copies: float
    # The least value that reaches the step. None for a quantile, if no row has a value.
    bound: float | None
    # Of the selection's rows with a value, the share whose last step this is. Only a rule with a
    # quantile reads them all, so for any other it is None.
    row_share: float | None


class BuildManifest(Manifest, frozen=True, omit_defaults=True, kw_only=True):
    """Until the build is complete, its counts are 0 and its lists are empty."""

    USED_SHARDS: ClassVar = "used_shards"
    LISTS: ClassVar = {
        USED_SHARDS: str,
        "skipped": SkippedShard,
        "files": ListedFile,
        "tokenizer_files": ListedFile,
    }

    kind: str
    tokenizer: TokenizerUsed | None
    id_columns: list[str]
    shards: BuiltShards
    # By split and language.
    rows: dict[str, dict[str, int]]
    tokens: dict[str, dict[str, int]]
    used_shards: list[str]
    skipped: list[SkippedShard]
    files: list[ListedFile]
    tokenizer_files: list[ListedFile] = []
    # With `copies`: `rows` and `tokens` with each document counted once, and the steps.
    distinct_rows: dict[str, dict[str, int]] = {}
    distinct_tokens: dict[str, dict[str, int]] = {}
    copy_bounds: list[CopyBound] = []

    @property
    def all_files(self) -> list[ListedFile]:
        return [*self.files, *self.tokenizer_files]


class ExportNote(Struct, frozen=True):
    """What an export writes first, so that ranks and reruns know what DEST is for.

    It repeats what a rerun needs of the manifest and of `Withheld`, in case those are lost.
    """

    HAS_CHECKSUM: ClassVar = True

    settings: Settings
    runs: Runs | None = None
    selectors: Selectors | None = None
    step_files: dict[str, StepFiles] = {}


class Withheld(Struct, frozen=True):
    """What a manifest leaves out or shortens, since it may name the user's places."""

    HAS_CHECKSUM: ClassVar = True

    source: str
    tokenizer: str | None
    settings: Settings
    step_files: dict[str, StepFiles]
    failures: list[Failure]


def may_edit_text(stages: Iterable[Stage]) -> bool:
    return any(
        not settings
        or settings.mask
        or settings.removes_lines
        or any(step.kind == "Edit" for _, step in settings.steps.values())
        for settings in (stage.settings for stage in stages)
    )


def base_name(place: str) -> str:
    """The last part of a path, or of a URL's path. It is never a host or a bucket."""
    path = urlsplit(place).path if "://" in place else place
    return _as_text(PurePath(path).name or "unnamed")


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Each path's base name. A second of the same name is 2/NAME, since folders can be private."""
    names, seen = {}, Counter[str]()
    for path in dict.fromkeys(paths):
        seen[name := base_name(path)] += 1
        names[path] = numbered(name, seen[name])
    return names


def numbered(name: str, number: int) -> str:
    return _as_text(name if number == 1 else f"{number}/{name}")


def _as_text(name: str) -> str:
    """A file's name need not be UTF-8."""
    return name.encode(errors="replace").decode()
