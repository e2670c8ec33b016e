"""An export as a source: the shards and columns that its manifest says it holds."""

import logging
from array import array
from bisect import bisect_left
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial
from typing import IO, Any, Self

from rp2_utils.corpus.columns import ALL_COLUMNS, META_FIELDS, ROW, TEXT, UPSTREAM
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import BANDS, Shard, bands_column
from rp2_utils.corpus.signals import ALL_SIGNALS, FIELD_SIGNALS
from rp2_utils.corpus.versions import check_version, digest_of
from rp2_utils.errors import CorruptFileError, UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.read.selection import check_matched, listed_shards, sample_shards
from rp2_utils.read.signals import WHOLE
from rp2_utils.storage.damage import with_file
from rp2_utils.storage.manifests import (
    BUILD,
    FORMAT_VERSION,
    MANIFEST,
    UNREADABLE,
    manifest_head,
    manifest_items,
)
from rp2_utils.storage.source import Store

_SHA256_BYTES = 32
log = logging.getLogger("rp2_utils")


@dataclass(frozen=True)
class ExportSource:
    store: Store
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
        return cls(store, head, ordinals, bytes(checksums))

    @classmethod
    def as_described(cls, store: Store, child: dict[str, Any]) -> Self:
        """As much of the export as the manifest of a `child` that was made from it tells."""
        head = {"settings": child["parent"]["settings"], "options": child["options"], "gaps": {}}
        head["column_types"] = child.get("column_types", {})
        return cls(store, head, array("I"), b"")

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.head["settings"])

    @property
    def has_edited_text(self) -> bool:
        recipe = self.settings["filter"]
        return bool(self.head.get("edited_text") or (recipe and any(recipe["lines"].values())))

    @property
    def has_computed_signals(self) -> bool:
        return "computed_signals" in self.head

    @property
    def lacks_rows(self) -> bool:
        """Whether a row's place in its file may differ from its number in the shard."""
        head = self.head
        return bool(head["dropped"] or head["gaps"].get("bad_document_lines") or "parent" in head)

    def path(self, shard: Shard) -> str:
        return f"data/{shard.tag}.{self.settings['format']}"

    def sha256(self, shard: Shard) -> str:
        start = bisect_left(self.ordinals, shard.ordinal) * _SHA256_BYTES
        return self.checksums[start : start + _SHA256_BYTES].hex()

    def digest(self) -> str:
        """Of all that decided its rows. It stays the same when the export grows, or is copied."""
        settings = self.settings
        if settings["dedupe"] != "selection" and not settings["similarity"]:
            del settings["shards"]
        del settings["format"]
        return digest_of(settings)

    def select(self, options: Options) -> Selection:
        held, wanted = Selection.of(map(Shard.at, self.ordinals)), options.selector()
        if options.name == "sample":
            held = Selection.of(filter(held.__contains__, sample_shards(options, None, None)))
        if options.listing:
            named = Selection.of(filter(wanted, listed_shards(options.listing, options)))
            self._warn_of_lacking([shard.tag for shard in named if shard not in held])
            held = Selection.of(filter(held.__contains__, named))
        selection = Selection.of(filter(wanted, held))
        check_matched(selection, options, f"the export {self.store.label}")
        if options.shards:
            lacking = set(options.shards) - {shard.number for shard in selection}
            self._warn_of_lacking([f"number {number}" for number in sorted(lacking)])
        return selection

    def _warn_of_lacking(self, names: list[str]) -> None:
        if names:
            log.warning(
                "The export %s has no rows of %d of the shards asked for, such as %s.",
                *(self.store.label, len(names), names[0]),
            )


def _check_finished(store: Store, shards: dict[str, int], options: Options) -> None:
    lacking = shards["selected"] - shards["finished"]
    only_skipped = not shards["outstanding"]
    if lacking and only_skipped and options.on_error == "skip":
        log.warning("The export %s skipped %d shard(s): see its manifest.", store.label, lacking)
    elif lacking:
        other = (
            ', or pass on_error="skip" to do without those that it skipped' if only_skipped else ""
        )
        raise UsageError(
            f"the export {store.label} is not finished: it lacks {lacking:,} of its "
            f"{shards['selected']:,} shards. Run the command that made it again{other}."
        )


# A shard's name gives these.
FROM_SHARD = ("language", "bucket")
FROM_TEXT = ("length", "nlines")
_COMPUTED = (*ALL_SIGNALS, WHOLE, *map(bands_column, BANDS))
# A row has signals if and only if it has any one of these.
NEVER_NULL_SIGNALS = (
    "ccnet_length",
    "ccnet_nlines",
    "ccnet_bucket",
    "rps_doc_word_count",
    "rps_doc_num_sentences",
)


@dataclass(frozen=True)
class ExportColumns:
    export: ExportSource
    compute: str | None = None

    @property
    def held(self) -> list[str]:
        return list(self.export.settings["columns"])

    def _holders(self, column: str) -> list[str] | None:
        """The stored columns to read for this one, or None if the export cannot give it."""
        if not (self.compute and column in _COMPUTED and TEXT in self.held):
            return self._stored_in(column)
        fields = [*FIELD_SIGNALS, *FIELD_SIGNALS.values()]
        return [
            TEXT,
            *(self._stored_in(column) or ()),
            *(one for one in fields if one in self.held),
        ]

    def stores(self, column: str) -> bool:
        return self._stored_in(column) is not None

    def _stored_in(self, column: str) -> list[str] | None:
        held = self.held
        if column in held:
            return [column]
        if column == ROW:  # without ids, a row's place in its file stands in for its number
            return ["doc_id"] if "doc_id" in held else []
        if column in FROM_SHARD or (
            column == "is_duplicate" and self.export.settings["dedupe"] is True
        ):
            return []
        if column in META_FIELDS and "meta" in held:
            return ["meta"]
        if column in (*ALL_SIGNALS, "is_duplicate") and WHOLE in held:
            return [WHOLE]
        if column == "meta" and all(name in (*held, *FROM_SHARD) for name in META_FIELDS):
            return [name for name in META_FIELDS if name in held]
        return None

    def offers(self, column: str) -> bool:
        return self._holders(column) is not None

    def to_read(self, columns: Collection[str]) -> list[str]:
        wanted = {name for column in (*columns, ROW) for name in self._holders(column) or ()}
        if WHOLE not in wanted and wanted & set(ALL_SIGNALS) and (witness := self._witness()):
            wanted.add(witness)
        return [name for name in self.held if name in wanted] or self.held[:1]

    @property
    def shows_who_lacks_signals(self) -> bool:
        return bool(self._witness()) or not self.export.head["gaps"].get("rows_without_signals")

    def _witness(self) -> str | None:
        """A column that tells a row with no signals from one with a signal that is null."""
        return next((name for name in (*NEVER_NULL_SIGNALS, WHOLE) if name in self.held), None)

    def check(self, columns: Collection[str], for_rules: Collection[str] = ()) -> None:
        """Refuse the columns that cannot be had, and say how to export them."""
        lacking = [name for name in columns if not self.offers(name)]
        # Computing cannot make up for a field that the export has in no form.
        for signal, name in FIELD_SIGNALS.items():
            is_lost = not (name in FROM_TEXT or self.stores(name) or self.stores(signal))
            if self.compute and signal in for_rules and is_lost:
                lacking.append(name)
        if for_rules and not self.compute and not lacking and not self.shows_who_lacks_signals:
            lacking = [NEVER_NULL_SIGNALS[0]]
        if not lacking:
            return
        shown = ", ".join(lacking[:5]) + (f" and {len(lacking) - 5} more" if lacking[5:] else "")
        wanted = [name for name in (*self.held, *lacking) if name in (*ALL_COLUMNS, *self.held)]
        layout = "" if set(wanted) <= set(UPSTREAM) else "--layout typed "
        raise UsageError(
            f"the export {self.export.store.label} does not hold {shown}, which this job needs. "
            f"Export again to a new DEST with {layout}--columns {','.join(wanted)}, or use the "
            "export's own source."
        )
