"""Finding the manifest of an export or a build in a folder or a bucket."""

from collections.abc import Collection
from contextlib import suppress

from rp2_utils.corpus.shard import DOCUMENTS, shard_of_file
from rp2_utils.errors import MissingFileError, UsageError
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import BUILD_FOLDERS, Source, Store
from rp2_utils.stored.codec import Damaged
from rp2_utils.stored.manifest_files import damaged_manifest, listed_in, read_manifest
from rp2_utils.stored.manifests import BuildManifest, ExportManifest

MANIFEST, CARD, EXPORT_SETTINGS = "manifest.json", "README.md", f"{RECORDS}/export.json"
WITHHELD = f"{RECORDS}/withheld.json"


def has_manifest(source: Source) -> bool:
    """Whether the source is an export or a build.

    A manifest.json is not proof, since a mirror may hold a user's own file of that name.
    """
    if not isinstance(source, Store):
        return False
    if source.holds(EXPORT_SETTINGS):
        if any(map(shard_of_file, source.walk(DOCUMENTS))):
            raise UsageError(
                f"{source.label} holds both a mirror and an export. Move data/, clusters/, "
                f"{MANIFEST} and {CARD} to a folder of their own, and delete {EXPORT_SETTINGS}."
            )
        return True
    return (source.holds(MANIFEST) or source.holds(WITHHELD)) and not any(source.walk(DOCUMENTS))


def manifest_name(store: Store) -> str:
    return f"{store.label}/{MANIFEST}"


def manifest_in(
    store: Store, without: Collection[str] = ()
) -> ExportManifest | BuildManifest | None:
    """None if there is no manifest.json, or it is the user's own. Raises Damaged or TooNew."""
    with suppress(MissingFileError), local_copy(store, MANIFEST) as file:
        manifest = read_manifest(file, manifest_name(store), without)
        if not manifest and store.holds(WITHHELD):
            raise damaged_manifest(manifest_name(store), "it is not that of an export or a build")
        return manifest
    return None


def holds_our_manifest(store: Store) -> bool:
    """Whether rp2_utils wrote an export or a build here, and no user a manifest.json alone."""
    with suppress(Damaged):
        if manifest_in(store, BuildManifest.LISTS):
            return True
    return store.holds(EXPORT_SETTINGS)


def paths_in_manifest(store: Store) -> set[str]:
    """The files that an export's manifest names. There are none if it is absent or damaged."""
    with suppress(MissingFileError, Damaged), local_copy(store, MANIFEST) as file:
        if isinstance(head := read_manifest(file, name := manifest_name(store)), ExportManifest):
            lists = (head.FILES, head.CLUSTER_FILES, head.STALE_FILES)
            return {entry.path for key in lists for entry in listed_in(file, name, head, key)}
    return set()


def finished_build(store: Store, without: Collection[str] = ()) -> BuildManifest | None:
    """The manifest of the build in the store, or None if it holds none. It must be finished.

    The lists named in `without` are left empty, which saves time and memory.
    """
    if not isinstance(manifest := manifest_in(store, without), BuildManifest):
        # A job takes its lock and opens its claims before it writes a manifest.
        is_begun = not store.holds(MANIFEST) and any(store.walk(RECORDS))
        if is_begun and _has_files(store, *BUILD_FOLDERS):
            raise UsageError(f"{manifest_name(store)} is lost. Run the same build again.")
        if is_begun and not _has_files(store, DOCUMENTS, "data", *BUILD_FOLDERS):
            raise _unfinished(f"the job in {store.label} stopped before it wrote a row")
        return None
    if not manifest.complete:
        if _has_files(store, *BUILD_FOLDERS):
            cure = "Run the same build again."
            raise UsageError(f"the build in {store.label} is not finished. {cure}")
        raise _unfinished(f"the build in {store.label} is not finished, and holds no row")
    return manifest


def _has_files(store: Store, *folders: str) -> bool:
    return any(path for folder in folders for path in store.walk(folder))


def _unfinished(cause: str) -> UsageError:
    """What stopped it may be its options, so the same command need not do."""
    return UsageError(
        f"{cause}. Leave it out, or finish it first: if it failed, mend the cause that its error "
        "names, which may take other options, and build into that DEST again."
    )
