"""Deciding whether DEST may take this export: it must be empty, or hold part of the same one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.place import open_place
from rp2_utils.dest.provenance import advice_on, describe, files_of_steps, lists_of, selectors_of
from rp2_utils.errors import UsageError
from rp2_utils.exports.shards import ExportShards, shard_of_output
from rp2_utils.read.reader import Reader
from rp2_utils.read.selection import GROWING_BY_LISTING
from rp2_utils.steps.continuing import continuing
from rp2_utils.storage.fetch import fetch_struct, put_struct
from rp2_utils.storage.manifests import CARD, EXPORT_SETTINGS, MANIFEST
from rp2_utils.storage.source import Store
from rp2_utils.stored import migrations
from rp2_utils.stored.manifests import ExportManifest, ExportNote, Selectors
from rp2_utils.stored.settings import Settings


@dataclass
class EarlierExport:
    """What DEST says of the export that it holds, if any."""

    store: Store
    note: ExportNote | None
    head: ExportManifest | None
    # Whether this run has other options, which is allowed where no row was written.
    is_replaced: bool = False

    @classmethod
    def of(cls, store: Store) -> Self:
        """Read what DEST holds, and refuse it if that is something other than an export."""
        return cls(store, *open_place(store).for_export())

    @property
    def settings(self) -> Settings:
        recorded = self.note or self.head
        return recorded.settings if recorded else Settings()

    @property
    def is_complete(self) -> bool:
        return bool(self.head and self.head.complete)

    @property
    def _selection(self) -> Selection | None:
        """None if only its digest is known, as in a copy without `.rp2/`."""
        return Selection(self.note.runs) if self.note and self.note.runs else None

    @property
    def _selectors(self) -> Selectors | None:
        return self.head.options if self.head else self.note.selectors if self.note else None

    def as_source(self, shards: ExportShards) -> str:
        """It stays when a correction changes a setting, so that work from the export goes on."""
        if (
            (head := self.head)
            and not self.is_replaced
            and not head.settings.differences(self.settings)
        ):
            has_stayed_before = head.as_source != self.settings.as_source()
            if has_stayed_before or shards.state.has_superseded_settings:
                return head.as_source
        return shards.settings.as_source()

    def with_its_range(self, reader: Reader) -> Reader:
        """The reader with the earlier export's shards, if the same range of numbers now has fewer.

        Users delete a mirror's files to make room for their export.
        """
        options, earlier = reader.options, self._selection
        if options.in_ranges.isdisjoint(options.shards) or not (earlier and self._selectors):
            return reader
        is_same = not self._other_selectors(reader) and earlier.covers(reader.selection)
        return replace(reader, selection=earlier) if is_same else reader

    def with_its_steps(self, reader: Reader) -> Reader:
        files = (self.note.step_files if self.note else {}) | (
            self.head.step_files if self.head else {}
        )
        has_rows = any(self.store.walk("data"))
        return continuing(reader, self.settings, files, is_replaceable=not has_rows)

    def _other_selectors(self, reader: Reader) -> list[str]:
        """The selectors that were typed otherwise for the earlier export, if that is known."""
        return selectors_of(reader.options).differences(self._selectors) if self._selectors else []

    def continue_as(self, shards: ExportShards) -> None:
        """Record this run's settings in DEST, or refuse if its rows were made with other ones.

        The selection may be wider than the earlier one, unless rows are compared across shards.
        If they are compared within snapshots, it may be wider by whole snapshots.
        """
        selection = shards.reader.selection
        changed = (self.settings or shards.settings).differences(shards.settings)
        shards.dest.start_claims(self._unclaimed_paths(shards))
        if changed and self._has_rows(shards):
            superseded = self._superseded(shards)
            shards.state.has_superseded_settings = bool(superseded)
            changed = [name for name in changed if name not in superseded]
            is_wider = Settings.shards in changed and self._loses_nothing(shards, selection)
            if is_wider and shards.settings.can_grow:
                changed.remove(Settings.shards)
                if shards.settings.within and not changed:
                    self._refuse_changed_snapshots(shards)
            if changed:
                raise self._refusal(shards, changed, is_wider)
        shards.state.keeps_manifest = self.is_complete and shards.dest.has(CARD)
        if changed:
            self.is_replaced = True
            shards.forget_records()
        # A pool that is to grow by snapshots needs the note, which alone names all its shards.
        has_lost_note = not self.note and not self.settings.differences(shards.settings)
        if changed or not self.settings or (has_lost_note and shards.settings.within):
            save_settings(shards)

    def _superseded(self, shards: ExportShards) -> dict[str, str]:
        """The settings that a correction of our rules has changed. Those shards are done again."""
        if not self.head or self.head.settings.differences(self.settings):
            return {}
        now = describe(shards.reader, shards.settings)
        return migrations.superseded(self.head, now, lists_of(shards.reader))

    def _has_rows(self, shards: ExportShards) -> bool:
        """Whether the export wrote a data file. A user's file of the same name does not count."""
        is_counted = self.head and self.head.rows_written
        return any(is_counted or shards.owns(*file) for file in self._data_files(shards))

    def _data_files(self, shards: ExportShards) -> Iterator[tuple[Shard, str]]:
        """The files in DEST, stale ones too, that are named as the earlier export's data files."""
        for paths in (self.store.walk("data"), shards.dest.paths_set_aside()):
            for path in paths:
                is_data = path.startswith("data/") and path.endswith(f".{self.settings.format}")
                if is_data and (shard := shard_of_output(path)):
                    yield shard, path

    def _unclaimed_paths(self, shards: ExportShards) -> Iterator[str]:
        if self.note and not self.is_complete:
            selection = self._selection or shards.reader.selection
            paths = (path for folder in ("data", "clusters") for path in self.store.walk(folder))
            own = (one for one in paths if (shard := shard_of_output(one)) and shard in selection)
            yield from migrations.claims_of_export(own, self.settings)

    def _loses_nothing(self, shards: ExportShards, selection: Selection) -> bool:
        """Whether the selection is wider, or leaves out only shards that DEST lacks."""
        earlier, head = self._selection, self.head
        if earlier and selection.covers(earlier):
            return True
        if not head or not all(shard in selection for shard, _ in self._data_files(shards)):
            return False
        return (not earlier and len(selection) > head.shards.selected) or not head.complete

    def _refuse_changed_snapshots(self, shards: ExportShards) -> None:
        """Refuse a selection that has other shards of a snapshot whose rows are in DEST."""
        label, selection = self.store.label, shards.reader.selection
        written = {shard.snapshot for shard, _ in self._data_files(shards)}
        # A shard that lost all its rows still has a file of clusters.
        found = ((shard_of_output(path), path) for path in self.store.walk("clusters"))
        written |= {shard.snapshot for shard, path in found if shard and shards.owns(shard, path)}
        if not (earlier := self._selection):
            runs = (run for run in selection.runs if Shard.at(run[0]).snapshot in written)
            earlier = Selection(runs)
            if earlier.digest() != self.settings.shards:
                raise UsageError(
                    f"{label}/{EXPORT_SETTINGS} is lost, and this selection may have other shards "
                    "of the snapshots that are finished there. Run once with the options in its "
                    f"{MANIFEST}, and then widen the selection. Or give another DEST."
                )
        for snapshot in sorted(written):
            then, now = (one.having("snapshot", snapshot) for one in (earlier, selection))
            if not then or then.runs == now.runs:
                continue
            added = (one for one in now if one not in then)
            lacking = (one for one in then if one not in now and not shards.was_skipped(one))
            if shard := next(chain(added, lacking), None):
                raise UsageError(
                    f"{label} has rows of snapshot {snapshot}, which were compared among "
                    f"{len(then):,} shard(s). This selection {'adds' if shard in now else 'lacks'} "
                    f"{shard.tag}, so those rows would change. Select the same shards of that "
                    "snapshot, and add only whole snapshots, or give another DEST."
                )

    def _refusal(self, shards: ExportShards, changed: list[str], is_wider: bool) -> UsageError:
        """The error that names the options which differ, as the user typed them."""
        reader, then, now = shards.reader, self.settings, shards.settings
        label, source = self.store.label, reader.source.label
        if Settings.parent in changed and then.parent and now.parent:
            return UsageError(
                f"{label} was made from an export with other options than {source} has now, so it "
                "may hold rows that are gone from there. Delete it, or give another DEST."
            )
        names, why = [name for name in changed if name != Settings.shards], "its rows would change"
        hint = ""
        if Settings.shards in changed:
            selectors = self._other_selectors(reader)
            # A filter changes the default partition.
            if Settings.filter in names and "partition" in selectors:
                selectors.remove("partition")
            names = (selectors or ([] if names else [Settings.shards])) + names
            if names == [Settings.shards] and not is_wider:
                return UsageError(
                    f"{label} holds shards that {source} or the listing no longer has. Put them "
                    "back, name all the export's shards with --listing, or give another DEST."
                )
            if changed == [Settings.shards]:
                why = "some of its shards would be left out"
                if is_wider:
                    why = "its rows would change, since they are compared across shards"
                    hint = " A pool that is made with --within snapshot can grow by snapshots."
                elif now.within:
                    hint = f" {GROWING_BY_LISTING}"
        return UsageError(
            f"{label} holds an export that differs in {' and '.join(names)}, so {why}. "
            f"Use the options in its {MANIFEST}, or give another DEST.{hint}"
            + advice_on(changed, then, now, reader)
        )


def save_settings(shards: ExportShards) -> None:
    """Write `.rp2/export.json`, unless it already has these settings and files of steps."""
    store, reader = shards.dest.store, shards.reader
    runs, selectors = list(reader.selection.runs), selectors_of(reader.options)
    note = ExportNote(shards.settings, runs, selectors, files_of_steps(reader))
    if store.size(EXPORT_SETTINGS) is not None:
        stored = fetch_struct(ExportNote, store, EXPORT_SETTINGS)
        if (stored.settings, stored.step_files) == (note.settings, note.step_files):
            return
    put_struct(store, EXPORT_SETTINGS, note)
