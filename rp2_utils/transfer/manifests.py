"""Reading the manifest of an export or a build, whose list of files can have millions."""

from collections.abc import Iterator
from typing import IO, Any

import ijson

from rp2_utils.corpus.shard import DOCUMENTS
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.source import Source, Store

FORMAT_VERSION = 1
MANIFEST, CARD, EXPORT_SETTINGS = "manifest.json", "README.md", f"{RECORDS}/export.json"
# The `kind` in a build's manifest, and its folders. An export's manifest has no kind.
BUILD, BUILD_FOLDERS = "build", ("train", "validation", "ids")
_LISTS = ("used_shards", "skipped", "files", "cluster_files")
# What reading a manifest that is cut short or altered can raise.
UNREADABLE = (ijson.JSONError, KeyError, TypeError)


def has_manifest(source: Source) -> bool:
    """Whether the source is an export or a build. A mirror may hold a user's own manifest.json."""
    if not isinstance(source, Store):
        return False
    if source.holds(EXPORT_SETTINGS):
        return True
    return source.holds(MANIFEST) and not any(source.walk(DOCUMENTS))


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
    manifest.seek(0)
    items: Iterator[Any] = ijson.items(manifest, prefix, use_float=True)
    return items
