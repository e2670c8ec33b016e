"""Reading the manifest of an export or a build as a stream: it can list millions of files."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import IO, Any

import ijson
import msgspec

from rp2_utils.corpus.shard import DOCUMENTS, shard_of_file
from rp2_utils.errors import MissingFileError, UsageError
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.fetch import fetch_bytes
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import BUILD_FOLDERS, Source, Store
from rp2_utils.stored.versions import check_version

FORMAT_VERSION = 1
MANIFEST, CARD, EXPORT_SETTINGS = "manifest.json", "README.md", f"{RECORDS}/export.json"
# The `kind` in a build's manifest. An export's has none.
BUILD = "build"
FILE_LISTS = ("files", "cluster_files", "stale_files")
_LISTS = ("used_shards", "skipped", *FILE_LISTS)
# What reading a manifest that is cut short or altered can raise.
UNREADABLE = (ijson.JSONError, KeyError, TypeError)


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
    return source.holds(MANIFEST) and not any(source.walk(DOCUMENTS))


def holds_our_manifest(store: Store) -> bool:
    """Whether rp2_utils wrote an export or a build here.

    Unlike `has_manifest`, this reads the file, so it is false for a folder that holds nothing but a
    user's own manifest.json.
    """
    with suppress(MissingFileError, *UNREADABLE), local_copy(store, MANIFEST) as manifest:
        return {"format_version", "settings"} <= manifest_head(manifest).keys()
    return store.holds(EXPORT_SETTINGS)


def is_build(store: Store) -> bool:
    """Whether the store's manifest is a build's. Only its head is decoded."""
    with suppress(MissingFileError, *UNREADABLE):
        if has_manifest(store):
            with local_copy(store, MANIFEST) as manifest:
                return manifest_head(manifest).get("kind") == BUILD
    return False


def finished_build(store: Store, without: Collection[str] = ()) -> dict[str, Any] | None:
    """The manifest of the build in the store, or None if it holds none. It must be finished.

    The fields named in `without` are not decoded, which saves the time and memory of long lists.
    """
    name = f"{store.label}/{MANIFEST}"
    try:
        fields = msgspec.json.decode(fetch_bytes(store, MANIFEST), type=dict[str, msgspec.Raw])
    except MissingFileError:
        # A job takes its lock and opens its claims before it writes a manifest.
        if any(store.walk(RECORDS)) and not _has_files(store, DOCUMENTS, "data", *BUILD_FOLDERS):
            raise _unfinished(f"the job in {store.label} stopped before it wrote a row") from None
        return None
    except msgspec.ValidationError:  # it is JSON, but no object
        return None
    except msgspec.DecodeError as error:
        raise UsageError(f"{name} is damaged ({error}). Restore it from a copy.") from None
    manifest = {key: msgspec.json.decode(raw) for key, raw in fields.items() if key not in without}
    if manifest.get("kind") != BUILD:
        return None
    if not check_version(manifest, FORMAT_VERSION, name)["complete"]:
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


def manifest_head(manifest: IO[bytes]) -> dict[str, Any]:
    """The fields that come before the long lists."""
    manifest.seek(0)
    builder = ijson.ObjectBuilder()
    for prefix, event, value in ijson.parse(manifest, use_float=True):
        if (prefix, event) == ("", "map_key") and value in _LISTS:
            break
        builder.event(event, value)
    return dict(builder.value) if isinstance(builder.value, dict) else {}


def manifest_items(manifest: IO[bytes], prefix: str) -> Iterator[Any]:
    """The values at an ijson prefix, such as "files.item", one at a time."""
    manifest.seek(0)
    items: Iterator[Any] = ijson.items(manifest, prefix, use_float=True)
    return items


def paths_in_manifest(store: Store) -> Iterator[str]:
    """The files that the store's manifest names. An absent or damaged manifest ends the list."""
    with suppress(MissingFileError, *UNREADABLE), local_copy(store, MANIFEST) as manifest:
        for name in FILE_LISTS:
            yield from manifest_items(manifest, f"{name}.item.path")
