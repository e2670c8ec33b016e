"""The records that `rp2 download` and `rp2 withdraw` leave in a mirror.

They say which files the mirror should have, so that a half-finished mirror is an error and not a
smaller dataset.
"""

import json
from dataclasses import dataclass

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import DOCUMENTS
from rp2_utils.digests import digest_of
from rp2_utils.storage.fetch import fetch_bytes, put_bytes
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import Store
from rp2_utils.stored.versions import load_versioned

FORMAT_VERSION = 1
FOLDER, _WITHDRAWN = f"{RECORDS}/asked", f"{RECORDS}/withdrawn.json"


@dataclass(frozen=True)
class DownloadRequest:
    """The shards and components that one `rp2 download` was asked for."""

    selection: Selection
    components: tuple[str, ...]

    def save(self, mirror: Store) -> str:
        """Write the record into the mirror, and return its path."""
        record = {
            "format_version": FORMAT_VERSION,
            "components": self.components,
            "runs": self.selection.runs,
        }
        put_bytes(mirror, path := f"{FOLDER}/{digest_of(record)}.json", json.dumps(record).encode())
        return path


def download_requests(mirror: Store) -> dict[str, DownloadRequest]:
    """Each request, by the path of its record."""
    found = {}
    for path in mirror.walk(FOLDER):
        if path.endswith(".json"):
            data = fetch_bytes(mirror, path)
            record = load_versioned(
                data, FORMAT_VERSION, f"{mirror.label}/{path}", "runs", "components"
            )
            selection = Selection(map(tuple, record["runs"]))
            found[path] = DownloadRequest(selection, tuple(record["components"]))
    return found


def save_withdrawn(mirror: Store, shards: Selection) -> None:
    """Note the shards whose documents the mirror no longer expects."""
    record = {"format_version": FORMAT_VERSION, "runs": shards.runs}
    put_bytes(mirror, _WITHDRAWN, json.dumps(record).encode())


def withdrawn_shards(mirror: Store) -> Selection:
    """The shards that were withdrawn, except those that a later download asked for again."""
    if not mirror.holds(_WITHDRAWN):
        return Selection(())
    name = f"{mirror.label}/{_WITHDRAWN}"
    record = load_versioned(fetch_bytes(mirror, _WITHDRAWN), FORMAT_VERSION, name, "runs")
    asked = [one for one in download_requests(mirror).values() if DOCUMENTS in one.components]
    return Selection.of(
        shard
        for shard in Selection(map(tuple, record["runs"]))
        if not any(shard in one.selection for one in asked)
    )
