"""An export as a source: the shards and columns that its manifest says it holds."""

import logging
from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING, Any, Self

from rp2_utils.corpus.columns import ALL_COLUMNS, TEXT, TYPED, UPSTREAM
from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import MINHASH, SIGNALS, Shard
from rp2_utils.digests import digest_of
from rp2_utils.errors import CorruptFileError, UsageError, storage_errors
from rp2_utils.options.parsed import Options, expand
from rp2_utils.options.values import unknown
from rp2_utils.read.arrays import schema_of
from rp2_utils.read.export_rows import ExportColumns, rows_from_batch, stored_batches
from rp2_utils.read.joins import signal_fields
from rp2_utils.read.origin import NO_DUPLICATES, Origin, unknown_duplicates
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
from rp2_utils.storage.manifests import (
    BUILD,
    FORMAT_VERSION,
    MANIFEST,
    UNREADABLE,
    manifest_head,
    manifest_items,
)
from rp2_utils.storage.source import Fingerprint, Store, end_of, sha256_of
from rp2_utils.stored.versions import check_version

if TYPE_CHECKING:
    from rp2_utils.read.reader import Reader

_SHA256_BYTES = 32
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class ExportOrigin(Origin):
    source: Store
    index: Index
    compute: str | None
    head: dict[str, Any]  # the manifest, without its lists
    # For each shard that has a file, in row order. Packed, since there can be millions.
    ordinals: "array[int]"
    checksums: bytes

    @classmethod
    def open(cls, store: Store, options: Options) -> Self:
        cure = "Run the command that made it again."
        if not store.holds(MANIFEST):
            raise UsageError(f"the export {store.label} has no {MANIFEST} yet. {cure}")
        try:
            return with_file(store, MANIFEST, partial(cls._read, store, options))
        except UNREADABLE as error:
            cause = f"damaged ({str(error).splitlines()[0]}). {cure}"
            raise CorruptFileError.about(f"{store.label}/{MANIFEST}", cause) from None

    @classmethod
    def _read(cls, store: Store, options: Options, manifest: IO[bytes]) -> Self:
        head = check_version(manifest_head(manifest), FORMAT_VERSION, f"{store.label}/{MANIFEST}")
        if head.get("kind") == BUILD:
            raise UsageError(
                f"{store.label} is a build, which is no source. Read it with TokenDataset or "
                "datasets.load_dataset."
            )
        _check_finished(store, head["shards"], options)
        ordinals, checksums = array("I"), bytearray()
        for entry in manifest_items(manifest, "files.item"):
            if (shard := Shard.named(entry["path"].rpartition(".")[0])) is None:
                raise KeyError(f"{entry['path']} is no path of an export")
            ordinals.append(shard.ordinal)
            checksums += bytes.fromhex(entry["sha256"])
        return cls(store, Index.in_force(), options.compute, head, ordinals, bytes(checksums))

    @classmethod
    def as_described(cls, store: Store, child: dict[str, Any], options: Options) -> Self:
        """As much of the export as the manifest of a `child` that was made from it tells."""
        head = {
            "settings": child["parent"]["settings"],
            "options": child["options"],
            "gaps": {},
            "dropped": {},
        }
        head["column_types"] = child["parent"].get("column_types") or child.get("column_types", {})
        return cls(store, Index.in_force(), options.compute, head, array("I"), b"")

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.head["settings"])

    @cached_property
    def shards(self) -> Selection:
        """Those that have a file."""
        return Selection.of(map(Shard.at, self.ordinals))

    @property
    def has_edited_text(self) -> bool:
        recipe = self.settings["filter"]
        return bool(self.head.get("edited_text") or (recipe and any(recipe["lines"].values())))

    @property
    def may_have_masked_ips(self) -> bool:
        parent = self.head.get("parent", {}).get("settings", {})
        own = self.settings if "mask_covers" in self.head else {}
        # A manifest tells nothing of the exports before its parent.
        return "parent" in parent or any("ips" in (one.get("mask") or ()) for one in (own, parent))

    @property
    def computed_with(self) -> Mapping[str, Collection[str]] | None:
        computed = self.head.get("computed_signals")
        return dict(computed["word_lists"]) if computed else None

    @property
    def layout(self) -> str:
        return str(self.head["options"]["layout"])

    @property
    def stored_columns(self) -> Sequence[str]:
        return self._columns.held

    @property
    def column_types(self) -> Mapping[str, str]:
        return dict(self.head.get("column_types", {}))

    @property
    def _columns(self) -> ExportColumns:
        return ExportColumns(self.head, self.source.label, self.compute)

    def offers(self, column: str) -> bool:
        return self._columns.offers(column)

    @property
    def lacks_rows(self) -> bool:
        """Whether a row's place in its file may differ from its number in the shard."""
        head = self.head
        is_parent_whole = "parent" not in head or head["parent"].get("has_every_row")
        return bool(
            head["dropped"] or head["gaps"].get("bad_document_lines") or not is_parent_whole
        )

    def identity(self) -> dict[str, Any]:
        """It stays the same when the export grows, or is copied."""
        settings = self.settings
        if settings["dedupe"] != "selection" and not settings["similarity"]:
            del settings["shards"]
        del settings["format"]
        return {"parent": digest_of(settings)}

    def manifest_fields(self) -> dict[str, Any]:
        return {
            "parent": {
                "source": self.source.label,
                "settings": self.settings,
                "has_every_row": not self.lacks_rows,
                "has_clusters": bool(self.settings["similarity"]) or parent_has_clusters(self.head),
                **({"column_types": self.column_types} if self.column_types else {}),
            },
            "computed_signals": self.head.get("computed_signals"),
        }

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
            named = Selection.of(filter(wanted, listed_shards(options.listing, options)))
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
            if column not in (*ALL_COLUMNS, *valid):
                raise UsageError(f"columns: {unknown(column, valid)}")
        return columns

    def for_measuring(
        self, selection: Selection, needed: Collection[str], has_line_rules: bool
    ) -> tuple[Origin, list[str]]:
        held, has_tail = self.stored_columns, "tail" in selection.count_by("bucket")
        lacks_signals = has_tail or self.head["gaps"].get("rows_without_signals")
        if TEXT in needed or self.has_edited_text or (TEXT in held and lacks_signals):
            return self, [TEXT]
        if WHOLE in held and not has_tail:
            return self, [WHOLE]
        return self, ["length" if "length" in held and not has_line_rules else TEXT]

    def refuse_lacking(self, reader: "Reader") -> None:
        if reader.options.dedupe is True and NO_DUPLICATES in self.settings:
            raise unknown_duplicates(f"the export {self.source.label}")
        added = {name for step in reader.steps for name in step.adds}
        for shard in reader.selection.examples():
            needed = sorted(reader.needs(shard) - added)
            judged = [name for step in reader.steps for name in step.judges(shard.language)]
            self._columns.check(needed, [name for name in judged if name in needed])

    def warn_of_gaps(self, reader: "Reader") -> None:
        if self.settings["dedupe"] is not True:  # or else the lists have been applied already
            tell_of_published_dedupe(reader.options, reader.selection)
        _, *kinds = self.settings.get("mask") or [None]  # its version comes first
        if self.ordinals and "mask_covers" not in self.head and {*kinds} - {*reader.options.mask}:
            log.warning(
                "An earlier release made the export %s, and masked only plainly written addresses "
                "in the text. Its other columns may hold addresses, and its text escaped ones. To "
                "mask those too, run the command that made it again, or add --mask %s to this one.",
                *(self.source.label, ",".join(kinds)),
            )

    def paths(self, shard: Shard, columns: Collection[str]) -> list[str]:
        return [f"data/{shard.tag}.{self.settings['format']}"]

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
        # An earlier release recorded the file's end, which says nothing of earlier JSON lines.
        if path.endswith(".jsonl") and end_of(path, recorded[0]) > 0:
            return False
        return super().is_unchanged(path, recorded)


def parent_has_clusters(manifest: Mapping[str, Any]) -> bool:
    """Whether near-dedupe may have gone into the source of an export or a build."""
    parent = manifest.get("parent", {})
    settings = parent.get("settings", {})
    # An earlier release did not record it, and described no pool but the last.
    return bool(parent.get("has_clusters", settings.get("similarity") or "parent" in settings))


def _check_finished(store: Store, shards: dict[str, int], options: Options) -> None:
    lacking = shards["selected"] - shards["finished"]
    only_skipped = not shards["outstanding"]
    if lacking and only_skipped and options.on_error == "skip":
        log.warning("The export %s skipped %d shard(s): see its manifest.", store.label, lacking)
    elif lacking:
        can_skip = only_skipped and "on_error" in options.accepted
        other = ', or pass on_error="skip" to do without those that it skipped' if can_skip else ""
        raise UsageError(
            f"the export {store.label} is not finished: it lacks {lacking:,} of its "
            f"{shards['selected']:,} shards. Run the command that made it again{other}."
        )
