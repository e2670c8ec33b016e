"""Deciding whether DEST may take this export: it must be empty, or hold part of the same one."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Self

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.corrections import earlier_bound_advice, has_earlier_bound
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.provenance import (
    differing_options,
    selectors_of,
    step_advice,
)
from rp2_utils.errors import UsageError
from rp2_utils.exports.shards import ExportShards, shard_of_output
from rp2_utils.read.reader import Reader
from rp2_utils.storage.copies import with_file
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.manifests import (
    CARD,
    EXPORT_SETTINGS,
    FORMAT_VERSION,
    MANIFEST,
    UNREADABLE,
    manifest_head,
)
from rp2_utils.storage.source import Store
from rp2_utils.stored.versions import check_version, load_versioned


@dataclass
class EarlierExport:
    """What DEST says of the export that it holds. Both dicts are empty if it holds none."""

    store: Store
    stored: dict[str, Any]  # from `.rp2/export.json`
    head: dict[str, Any]  # the manifest, without its lists of files and shards
    # Whether this run has other options, which is allowed where no row was written.
    is_replaced: bool = False

    @classmethod
    def of(cls, store: Store) -> Self:
        """Read what DEST holds, and refuse it if that is something other than an export."""
        # Look for these before the settings. Another rank writes the settings first, so if any of
        # these files is an export's, the settings are sure to be found below.
        taken = [name for name in (MANIFEST, CARD) if Destination(store).has(name)]
        taken += ["data/"] if any(store.walk("data")) else []
        head = _manifest_head(store) if store.holds(MANIFEST) else {}
        earlier = cls(store, _stored_settings(store), head)
        if taken and not earlier.settings:
            raise UsageError(f"{store.label} holds {taken[0]} but no export. Give an empty folder.")
        return earlier

    @property
    def settings(self) -> dict[str, Any]:
        return dict((self.stored or self.head).get("settings") or {})

    def with_its_range(self, reader: Reader) -> Reader:
        """The reader with the earlier export's shards, if the same range of numbers now has fewer.

        Users delete a mirror's files to make room for their export.
        """
        options = reader.options
        if options.in_ranges.isdisjoint(options.shards) or not (
            "runs" in self.stored and self.head
        ):
            return reader
        earlier = Selection(map(tuple, self.stored["runs"]))
        is_same = not self._other_selectors(reader) and earlier.covers(reader.selection)
        return replace(reader, selection=earlier) if is_same else reader

    def _other_selectors(self, reader: Reader) -> list[str]:
        """The selectors that were typed otherwise for the earlier export, if that is known."""
        typed, head = json.loads(json.dumps(selectors_of(reader.options))), self.head
        return [name for name in typed if head and head["options"].get(name) != typed[name]]

    def continue_as(self, shards: ExportShards, can_grow: bool) -> None:
        """Record this run's settings in DEST, or refuse if its rows were made with other ones.

        With `can_grow`, the selection may be wider than the earlier one.
        """
        selection = shards.reader.selection
        changed = differing_options(self.settings or shards.settings, shards.settings)
        if changed and self._has_rows(shards):
            is_wider = "shards" in changed and self._loses_nothing(selection)
            if is_wider and can_grow:
                changed.remove("shards")
            if changed:
                raise self._refusal(shards.reader, changed, is_wider)
        shards.dest.start_claims(self._unclaimed_paths(selection))
        if changed:
            self.is_replaced = True
            shards.forget_records()
        if changed or not self.settings:
            save_settings(shards)

    def _has_rows(self, shards: ExportShards) -> bool:
        """Whether the export wrote a data file. A user's file of the same name does not count."""
        may_be_unrecorded = self.head.get("rows_written") or not shards.dest.keeps_claims
        return any(may_be_unrecorded or shards.owns(*file) for file in self._written("data"))

    def _written(self, folder: str) -> Iterator[tuple[Shard, str]]:
        """The files in this folder of DEST that are named as the earlier export names its own."""
        suffix = ".parquet" if folder == "clusters" else f".{self.settings['format']}"
        for path in self.store.walk(folder):
            if path.endswith(suffix) and (shard := shard_of_output(path)):
                yield shard, path

    def _unclaimed_paths(self, selection: Selection) -> Iterator[str]:
        """Files that an earlier release, which made no claims, may have left unrecorded."""
        if not self.stored or self.head.get("complete"):
            return
        if "runs" in self.stored:
            selection = Selection(map(tuple, self.stored["runs"]))
        for folder in ("data", "clusters") if self.settings["similarity"] else ("data",):
            yield from (path for shard, path in self._written(folder) if shard in selection)

    def _loses_nothing(self, selection: Selection) -> bool:
        """Whether the selection is wider, or leaves out only shards that DEST lacks."""
        stored, head = self.stored, self.head
        if "runs" in stored and selection.covers(Selection(map(tuple, stored["runs"]))):
            return True
        if not head or not all(shard in selection for shard, _ in self._written("data")):
            return False
        # An earlier release stored only a digest of the selection, so compare the shard counts.
        is_wider = "runs" not in stored and len(selection) > head["shards"]["selected"]
        return is_wider or not head["complete"]

    def _refusal(self, reader: Reader, changed: list[str], is_wider: bool) -> UsageError:
        """The error that names the options which differ, as the user typed them."""
        label, source = self.store.label, reader.source.label
        if "parent" in changed and "parent" in self.settings and "parent" in reader.identity():
            return UsageError(
                f"{label} was made from an export with other options than {source} has now, so it "
                "may hold rows that are gone from there. Delete it, or give another DEST."
            )
        names, why = [name for name in changed if name != "shards"], "its rows would change"
        if "shards" in changed:
            selectors = self._other_selectors(reader)
            if "filter" in names and "partition" in selectors:  # a filter changes the default
                selectors.remove("partition")
            names = (selectors or ([] if names else ["shards"])) + names
            if names == ["shards"] and not is_wider:
                return UsageError(
                    f"{label} holds shards that {source} or the listing no longer has. Put them "
                    "back, name all the export's shards with --listing, or give another DEST."
                )
            if changed == ["shards"]:
                why = "some of its shards would be left out"
                if is_wider:
                    why = "its rows would change, since they are compared across shards"
        is_corrected = "filter" in names and has_earlier_bound(self.settings["filter"], reader)
        return UsageError(
            f"{label} holds an export that differs in {' and '.join(names)}, so {why}. "
            f"Use the options in its {MANIFEST}, or give another DEST."
            + step_advice(names, self.settings, reader)
            + (earlier_bound_advice(reader) if is_corrected else "")
        )


def save_settings(shards: ExportShards) -> None:
    """Write `.rp2/export.json`, unless it already has these settings."""
    store = shards.dest.store
    if _stored_settings(store).get("settings") != shards.settings:
        stored = {"settings": shards.settings, "runs": shards.reader.selection.runs}
        data = json.dumps({"format_version": FORMAT_VERSION} | stored).encode()
        put_bytes(store, EXPORT_SETTINGS, data)


def _stored_settings(store: Store) -> dict[str, Any]:
    if store.size(EXPORT_SETTINGS) is None:
        return {}
    name = f"{store.label}/{EXPORT_SETTINGS}"
    return load_versioned(fetch_bytes(store, EXPORT_SETTINGS), FORMAT_VERSION, name)


def _manifest_head(store: Store) -> dict[str, Any]:
    """The manifest without its lists. Empty if the file is damaged, or is not an export's."""

    def read(manifest: IO[bytes]) -> dict[str, Any]:
        with suppress(*UNREADABLE):
            if "selected" in (head := manifest_head(manifest))["shards"]:
                return check_version(head, FORMAT_VERSION, f"{store.label}/{MANIFEST}")
        return {}

    return with_file(store, MANIFEST, read)
