"""The record that `rp2 download` leaves of what it was asked for.

It is what makes a half-finished mirror an error, and not a smaller dataset.
"""

import json
from dataclasses import dataclass

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.versions import digest_of, load_versioned
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.source import Store

FORMAT_VERSION = 1
FOLDER = f"{RECORDS}/asked"


@dataclass(frozen=True)
class DownloadRequest:
    selection: Selection
    components: tuple[str, ...]

    def save(self, mirror: Store) -> str:
        """Returns the record's path."""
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
            record = load_versioned(data, FORMAT_VERSION, f"{mirror.label}/{path}")
            selection = Selection(map(tuple, record["runs"]))
            found[path] = DownloadRequest(selection, tuple(record["components"]))
    return found
