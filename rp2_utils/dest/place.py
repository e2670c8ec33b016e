"""Opening a folder or a bucket, and saying what it holds."""

from dataclasses import dataclass
from enum import Enum

from rp2_utils.corpus.shard import COMPONENTS, shard_of_file
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.publishing import with_withheld
from rp2_utils.errors import UsageError
from rp2_utils.storage.copies import with_file
from rp2_utils.storage.download_requests import FOLDER as DOWNLOAD_REQUESTS
from rp2_utils.storage.fetch import fetch_struct
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.manifests import (
    CARD,
    EXPORT_SETTINGS,
    MANIFEST,
    WITHHELD,
    has_manifest,
    manifest_in,
)
from rp2_utils.storage.source import BUILD_FOLDERS, Store
from rp2_utils.stored.codec import Damaged
from rp2_utils.stored.manifest_files import M, read_manifest
from rp2_utils.stored.manifests import BuildManifest, ExportManifest, ExportNote, Withheld

# A build has no record for each shard from which to make its manifest again, so it keeps a copy.
MANIFEST_COPY = f"{RECORDS}/manifest.copy"


class Holds(Enum):
    NOTHING = "nothing of ours"
    MIRROR = "a mirror"
    EXPORT = "an export"
    BUILD = "a build"


@dataclass(frozen=True)
class Place:
    store: Store
    holds: Holds
    # An export's head, or a build's whole manifest. None if there is none, or it is damaged.
    manifest: ExportManifest | BuildManifest | None
    damage: Damaged | None
    # For a mirror, a file that shows it. Otherwise the names of ours that are in use.
    found: list[str]

    @property
    def is_finished(self) -> bool:
        return bool(self.manifest and self.manifest.complete)

    def for_export(self) -> tuple[ExportNote | None, ExportManifest | None]:
        """What DEST says of the export that it holds, if any. Refuses one with other data."""
        self._refuse_mirror()
        if self.holds is not Holds.EXPORT:
            if self.damage and self.holds is Holds.NOTHING:
                raise self._without_records()
            if self.found:
                raise UsageError(
                    f"{self.store.label} holds {self.found[0]} but no export. Give an empty folder."
                )
            return None, None
        has_note = self.store.size(EXPORT_SETTINGS) is not None
        note = fetch_struct(ExportNote, self.store, EXPORT_SETTINGS) if has_note else None
        head = self.manifest
        return note, self._whole(head) if isinstance(head, ExportManifest) else None

    def for_build(self) -> BuildManifest | None:
        """The manifest of the build that DEST holds, if any. Refuses one with other data."""
        self._refuse_mirror()
        if self.holds is Holds.BUILD:
            return self._whole(
                self.manifest if isinstance(self.manifest, BuildManifest) else self._copy()
            )
        if self.damage and self.holds is Holds.NOTHING:
            raise self._without_records()
        claims = set(Destination(self.store).claims())
        if self.store.holds(EXPORT_SETTINGS):
            raise UsageError(
                f"{self.store.label} holds an export. To build from it, make it the source. Give "
                "an empty folder as DEST."
            )
        taken = [name for name in self.found if name in (MANIFEST, CARD)]
        taken += [
            one for name in BUILD_FOLDERS for one in self.store.walk(name) if one not in claims
        ]
        if taken:
            raise UsageError(
                f"{self.store.label} holds {taken[0]} but no build with a sound {MANIFEST}. "
                "Give an empty folder."
            )
        return None

    def _copy(self) -> BuildManifest:
        name = f"{self.store.label}/{MANIFEST_COPY}"
        try:
            copy = with_file(self.store, MANIFEST_COPY, lambda file: read_manifest(file, name))
        except Damaged:
            copy = None
        if not isinstance(copy, BuildManifest):
            raise self._without_records()
        return copy

    def _whole(self, manifest: M) -> M:
        if not self.store.holds(WITHHELD):
            return manifest
        return with_withheld(manifest, fetch_struct(Withheld, self.store, WITHHELD))

    def _without_records(self) -> UsageError:
        return UsageError(
            f"{self.store.label} has no sound {MANIFEST}, and no record in {RECORDS}/ from which "
            f"to make one. Restore {self.store.label}/{MANIFEST} from a copy, or give an empty "
            "folder."
        )

    def _refuse_mirror(self) -> None:
        """A manifest in a mirror would make every job read it as an export."""
        if self.holds is Holds.MIRROR:
            raise UsageError(
                f"{self.store.label} is a mirror (it holds {self.found[0]}), so it cannot be DEST "
                "too. Give another DEST."
            )


def open_place(store: Store) -> Place:
    """Raises TooNew for the manifest of a later release."""
    of_mirror = (path for name in COMPONENTS for path in store.walk(name) if shard_of_file(path))
    if path := next(of_mirror, None) or next(store.walk(DOWNLOAD_REQUESTS), None):
        has_manifest(store)  # raises if it holds an export too
        return Place(store, Holds.MIRROR, None, None, [path])
    # Look for these before an export's settings. Another rank writes the settings first, so if any
    # of these files is an export's, the settings are sure to be found below.
    found = [name for name in (MANIFEST, CARD) if Destination(store).has(name)]
    found += ["data/"] if any(store.walk("data")) else []
    manifest, damage = None, None
    try:
        manifest = manifest_in(store) if store.holds(MANIFEST) else None
    except Damaged as error:
        damage = error
    # With nothing but `.rp2/` left, the user has emptied DEST to start over.
    has_files = found or any(path for name in BUILD_FOLDERS for path in store.walk(name))
    is_lost = damage or (has_files and MANIFEST not in found)
    if isinstance(manifest, ExportManifest) or store.holds(EXPORT_SETTINGS):
        holds = Holds.EXPORT
    elif manifest or (is_lost and store.holds(MANIFEST_COPY)):
        holds = Holds.BUILD
    else:
        holds = Holds.NOTHING
    return Place(store, holds, manifest, damage, found)
