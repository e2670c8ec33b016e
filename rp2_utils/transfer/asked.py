"""The record that `rp2 download` leaves of what it was asked for.

It is what makes a half-finished mirror an error, and not a smaller dataset.
"""

import json
from dataclasses import dataclass

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.stored import digest_of, load_versioned
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.source import Store

FORMAT_VERSION = 1
FOLDER = f"{RECORDS}/asked"


@dataclass(frozen=True)
class Asked:
    selection: Selection
    components: tuple[str, ...]

    def save(self, mirror: Store) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "components": self.components,
            "runs": self.selection.runs,
        }
        put_bytes(mirror, f"{FOLDER}/{digest_of(record)}.json", json.dumps(record).encode())


def asked_of(mirror: Store) -> list[Asked]:
    records = (
        load_versioned(fetch_bytes(mirror, path), FORMAT_VERSION, f"{mirror.label}/{path}")
        for path in mirror.walk(FOLDER)
        if path.endswith(".json")
    )
    return [
        Asked(Selection(map(tuple, record["runs"])), tuple(record["components"]))
        for record in records
    ]
