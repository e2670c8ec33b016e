"""Reading the manifest of an export or a build, whose list of files can have millions."""

from collections.abc import Iterator
from typing import IO, Any

import ijson

from rp2_utils.transfer.folder import RECORDS

FORMAT_VERSION = 1
MANIFEST, CARD, EXPORT_SETTINGS = "manifest.json", "README.md", f"{RECORDS}/export.json"
# What reading a manifest that is cut short or altered can raise.
UNREADABLE = (ijson.JSONError, KeyError, TypeError)


def manifest_field(manifest: IO[bytes], name: str) -> Any:
    """None if there is no such field."""
    return next(manifest_items(manifest, name), None)


def manifest_items(manifest: IO[bytes], prefix: str) -> Iterator[Any]:
    manifest.seek(0)
    items: Iterator[Any] = ijson.items(manifest, prefix, use_float=True)
    return items
