"""An export as a source: the shards and columns that its manifest says it holds."""

import logging
from array import array
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import IO, Self

from msgspec import structs

from rp2_utils.corpus.columns import ALL_COLUMNS, TEXT, TEXT_ALIAS, TYPED, UPSTREAM
from rp2_utils.corpus.estimates import Counts, counts_of, documents_and_tokens
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import MINHASH, NUMBERS, SIGNALS, Shard
from rp2_utils.errors import CorruptFileError, UsageError, storage_errors
from rp2_utils.options.parsed import Options, expand
from rp2_utils.options.values import unknown
from rp2_utils.read.arrays import schema_of
from rp2_utils.read.export_rows import ExportColumns, rows_from_batch, stored_batches
from rp2_utils.read.joins import signal_fields
from rp2_utils.read.origin import Origin, Wanted, unknown_duplicates
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.selection import (
    Demands,
    check_matched,
    listed_shards,
    refuse_export,
    sample_shards,
    tail_refusal,
    tell_of_published_dedupe,
)
from rp2_utils.read.signals import WHOLE
from rp2_utils.reports import tell
from rp2_utils.storage.copies import with_file
from rp2_utils.storage.damage import Files
from rp2_utils.storage.manifests import MANIFEST, manifest_name
from rp2_utils.storage.source import Store, sha256_of
from rp2_utils.stored.manifest_files import (
    damage_to_manifest,
    damaged_manifest,
    listed_in,
    read_manifest,
)
from rp2_utils.stored.manifests import (
    ALL_STRINGS,
    BuildManifest,
    ExportedShards,
    ExportManifest,
    Manifest,
)
from rp2_utils.stored.records import Fingerprint
from rp2_utils.stored.settings import Settings

_SHA256_BYTES = 32
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class ExportOrigin(Origin):
    source: Store
    index: Index
    compute: str | None
    head: ExportManifest
    # For each shard that has a file, in row order. Packed, since there can be millions.
    ordinals: "array[int]"
    checksums: bytes
    # The size of all those files.
    size: int = 0

    @classmethod
    def open(cls, store: Store, options: Options) -> Self:
        if not store.holds(MANIFEST):
            raise UsageError(
                f"{store.label} has no {MANIFEST} yet, or has lost it. Run the command that made "
                "it again."
            )
        return with_file(store, MANIFEST, partial(cls._read, store, options))

    @classmethod
    def _read(cls, store: Store, options: Options, file: IO[bytes]) -> Self:
        head = read_manifest(file, name := manifest_name(store), BuildManifest.LISTS)
        if isinstance(head, BuildManifest):
            raise UsageError(
                f"{store.label} is a build, which is no source. Read it with TokenDataset or "
                "datasets.load_dataset."
            )
        if not head:
            raise damaged_manifest(name, "it is not that of an export")
        _check_finished(store, head.shards, options)
        ordinals, checksums, size = array("I"), bytearray(), 0
        with damage_to_manifest(name):
            for entry in listed_in(file, name, head, ExportManifest.FILES):
                ordinals.append(_ordinal_of(entry.path))
                checksums += bytes.fromhex(entry.sha256)
                size += entry.bytes
        return cls(store, Index.in_force(), options.compute, head, ordinals, bytes(checksums), size)

    @classmethod
    def as_described(cls, store: Store, child: Manifest, compute: str | None) -> Self:
        """As much of the export as the manifest of a `child` that was made from it tells."""
        assert child.parent
        head = ExportManifest(
            **structs.asdict(Tally().to_counts()),
            complete=True,
            options=child.options,
            recipe=None,
            settings=child.parent.settings,
            index=child.index,
            lineage=child.lineage[:-1],
            column_types=child.parent.column_types or child.column_types,
            as_source=child.settings.parent,
            shards=ExportedShards(0, 0, 0, 0),
        )
        return cls(store, Index.in_force(), compute, head, array("I"), b"")

    @property
    def manifest(self) -> ExportManifest:
        return self.head

    @property
    def settings(self) -> Settings:
        return self.head.settings

    @cached_property
    def shards(self) -> Selection:
        """Those that have a file."""
        return Selection.of(map(Shard.at, self.ordinals))

    @property
    def has_edited_text(self) -> bool:
        return self.head.edited_text or self.settings.removes_lines

    @property
    def may_have_masked_ips(self) -> bool:
        # A mask that covered only the text has left the URLs as they were.
        stages = (one for one in self.head.lineage if one.mask_covers in (None, ALL_STRINGS))
        return any(one.settings is None or "ips" in one.settings.masks for one in stages)

    @property
    def computed_with(self) -> Mapping[str, Collection[str]] | None:
        computed = self.head.computed_signals
        return computed.word_lists if computed else None

    @property
    def layout(self) -> str:
        return self.head.options.layout

    @property
    def stored_columns(self) -> Sequence[str]:
        return self._columns.held

    @property
    def column_types(self) -> Mapping[str, str]:
        return self.head.column_types

    @property
    def _columns(self) -> ExportColumns:
        return ExportColumns(self.head, self.source.label, self.compute)

    def offers(self, column: str) -> bool:
        return self._columns.offers(column)

    @property
    def lacks_rows(self) -> bool:
        """Whether a row's place in its file may differ from its number in the shard."""
        head = self.head
        is_parent_whole = not head.parent or head.parent.has_every_row
        return bool(head.dropped or head.gaps.get("bad_document_lines") or not is_parent_whole)

    def identity(self) -> Settings:
        return Settings.of(parent=self.head.as_source)

    def select(self, options: Options, demands: Demands) -> tuple[Options, Selection]:
        """By default all that it holds."""
        if demands.component == MINHASH:
            if not options.compute:
                refuse_export(self.source, f"{demands.job} without compute")
            if self.lacks_rows:  # `clusters/` names documents by their ids
                self._columns.check(["doc_id"])
        held, wanted = self.shards, options.selector()
        if options.name == "sample":
            held = Selection.of(filter(held.__contains__, sample_shards(options, None, None)))
        if options.listing:
            named = Selection.of(filter(wanted, listed_shards(options.listing, options.network)))
            self._warn_of_lacking([shard.tag for shard in named if shard not in held])
            held = Selection.of(filter(held.__contains__, named))
        selection = Selection.of(filter(wanted, held))
        check_matched(selection, options, f"the export {self.source.label}")
        if options.shards:
            lacking = set(options.shards) - {shard.number for shard in selection}
            self._warn_of_lacking([f"number {number}" for number in sorted(lacking)])
        buckets = selection.count_by("bucket")
        has_bare_tail = "tail" in buckets and self.computed_with is None
        if has_bare_tail and demands.has_rules_that_tail_cannot_serve(options):
            subject = f"the export {self.source.label} holds tail shards, which"
            raise tail_refusal(subject, options, demands, len(buckets) > 1, self.offers(TEXT))
        return options, selection

    def _warn_of_lacking(self, names: list[str]) -> None:
        if names:
            tell(
                "The export %s has no rows of %d of the shards asked for, such as %s.",
                *(self.source.label, len(names), names[0]),
            )

    def choose_columns(
        self, options: Options, added: Sequence[str], optional: Sequence[str]
    ) -> tuple[str, ...]:
        """By default those that the export holds. Any column may be named, whatever the layout."""
        default = held = self.stored_columns
        if options.layout not in (None, self.layout):
            default = TYPED if options.layout == "typed" else UPSTREAM
        columns, valid = expand(options.columns, (*default, *added)), (*held, *added, *optional)
        for column in columns:
            if column not in (*ALL_COLUMNS, TEXT_ALIAS, *valid):
                raise UsageError(f"columns: {unknown(column, valid)}")
        return columns

    def for_measuring(
        self, selection: Selection, needed: Collection[str], has_line_rules: bool
    ) -> tuple[Origin, list[str]]:
        held, has_tail = self.stored_columns, "tail" in selection.count_by("bucket")
        lacks_signals = has_tail or self.head.gaps.get("rows_without_signals")
        if TEXT in needed or self.has_edited_text or (self.offers(TEXT) and lacks_signals):
            return self, [TEXT]
        if WHOLE in held and not has_tail:
            return self, [WHOLE]
        return self, ["length" if "length" in held and not has_line_rules else TEXT]

    def refuse_lacking(self, wanted: Wanted) -> None:
        if wanted.options.dedupe is True and Settings.NO_DUPLICATES in self.settings:
            raise unknown_duplicates(f"the export {self.source.label}")
        added = {name for step in wanted.steps for name in step.adds}
        for shard in wanted.selection.examples():
            needed = sorted(wanted.needs(shard) - added)
            judged = [name for step in wanted.steps for name in step.judges(shard.language)]
            self._columns.check(needed, [name for name in judged if name in needed])

    def warn_of_gaps(self, wanted: Wanted) -> None:
        if self.settings.dedupe is not True:  # or else the lists have been applied already
            tell_of_published_dedupe(wanted.options, wanted.selection)
        kinds, is_partial = self.settings.masks, self.head.mask_covers != ALL_STRINGS
        if self.ordinals and is_partial and {*kinds} - {*wanted.options.mask}:
            log.warning(
                "The export %s has only plainly written addresses in the text masked. Its other "
                "columns may hold addresses, and its text escaped ones. To mask those too, run "
                "the command that made it again, or add --mask %s to this one.",
                *(self.source.label, ",".join(kinds)),
            )

    @cached_property
    def _rows_by_averages(self) -> float:
        """What its shards would have if they were the corpus's own."""
        return documents_and_tokens(counts_of(self.shards), False)[0] or 1.0

    def estimated_bytes(self, counts: Counts, needs: Callable[[Shard], Collection[str]]) -> float:
        """A file comes whole, whatever columns are read of it."""
        return self.size * documents_and_tokens(counts, False)[0] / self._rows_by_averages

    def fullness(self, selection: Selection) -> float:
        return self.head.rows_written / self._rows_by_averages

    def paths(self, shard: Shard, columns: Collection[str]) -> list[str]:
        return [f"data/{shard.tag}.{self.settings.format}"]

    def rows(
        self, shard: Shard, files: Files, columns: Collection[str], tally: Tally, sort: bool
    ) -> Iterator[Rows]:
        [(path, file)], offered = files.items(), self._columns
        schema = schema_of(offered.to_read(columns), self.column_types)
        with storage_errors(path):
            if sha256_of(file) != self.checksum(shard):
                raise CorruptFileError.about(
                    path,
                    f"its SHA-256 is not the one in the manifest of {self.source.label}. "
                    "Delete it, and run the command that made the export again.",
                )
            for batch in stored_batches(file, path, schema):
                rows = rows_from_batch(batch, shard, offered, columns, tally.rows_read)
                tally.rows_read += len(rows)
                if signal_fields(columns) and shard.has(SIGNALS) and not self.compute:
                    tally.gaps["rows_without_signals"] += int((~rows.scores.present).sum())
                yield rows

    def checksum(self, shard: Shard) -> str:
        start = bisect_left(self.ordinals, shard.ordinal) * _SHA256_BYTES
        return self.checksums[start : start + _SHA256_BYTES].hex()

    def is_unchanged(self, path: str, recorded: Fingerprint) -> bool | None:
        if isinstance(recorded, str):
            shard = Shard.named(path.rpartition(".")[0])
            return shard is not None and self.checksum(shard) == recorded
        return super().is_unchanged(path, recorded)


def _ordinal_of(path: str) -> int:
    """Of the shard whose data file this is. Only the first path of each block is parsed."""
    try:
        _, snapshot, number, name = path.split("/")
        if not 0 <= int(number) < NUMBERS:
            raise ValueError
        return _first_ordinal(snapshot, name) + int(number)
    except ValueError:
        raise ValueError(f"{path} is no path of an export") from None


@cache
def _first_ordinal(snapshot: str, name: str) -> int:
    if not (shard := Shard.named(f"{snapshot}/0/{name.rpartition('.')[0]}")):
        raise ValueError
    return shard.ordinal


def _check_finished(store: Store, shards: ExportedShards, options: Options) -> None:
    lacking = shards.selected - shards.finished
    only_skipped = not shards.outstanding
    if lacking and only_skipped and options.on_error == "skip":
        log.warning("The export %s skipped %d shard(s): see its manifest.", store.label, lacking)
    elif lacking:
        can_skip = only_skipped and "on_error" in options.accepted
        other = ', or pass on_error="skip" to do without those that it skipped' if can_skip else ""
        raise UsageError(
            f"the export {store.label} is not finished: it lacks {lacking:,} of its "
            f"{shards.selected:,} shards. Run the command that made it again{other}."
        )
