"""The records that `rp2 download` and `rp2 withdraw` leave in a mirror.

They say which files the mirror should have, so that a half-finished mirror is an error and not a
smaller dataset.
"""

from dataclasses import dataclass

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import DOCUMENTS
from rp2_utils.digests import digest_of
from rp2_utils.storage.fetch import fetch_struct, put_struct
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.source import Store
from rp2_utils.stored.codec import to_json
from rp2_utils.stored.records import AskedFor, Withdrawn

FOLDER, _WITHDRAWN = f"{RECORDS}/asked", f"{RECORDS}/withdrawn.json"


@dataclass(frozen=True)
class DownloadRequest:
    """The shards and components that one `rp2 download` was asked for."""

    selection: Selection
    components: tuple[str, ...]

    def save(self, mirror: Store) -> str:
        """Write the record into the mirror, and return its path."""
        record = AskedFor(list(self.components), list(self.selection.runs))
        put_struct(mirror, path := f"{FOLDER}/{digest_of(to_json(record))}.json", record)
        return path


def download_requests(mirror: Store) -> dict[str, DownloadRequest]:
    """Each request, by the path of its record."""
    found = {}
    for path in mirror.walk(FOLDER):
        if path.endswith(".json"):
            record = fetch_struct(AskedFor, mirror, path)
            found[path] = DownloadRequest(Selection(record.runs), tuple(record.components))
    return found


def save_withdrawn(mirror: Store, shards: Selection) -> None:
    """Note the shards whose documents the mirror no longer expects."""
    put_struct(mirror, _WITHDRAWN, Withdrawn(list(shards.runs)))


def withdrawn_shards(mirror: Store) -> Selection:
    """The shards that were withdrawn, except those that a later download asked for again."""
    if not mirror.holds(_WITHDRAWN):
        return Selection(())
    record = fetch_struct(Withdrawn, mirror, _WITHDRAWN)
    asked = [one for one in download_requests(mirror).values() if DOCUMENTS in one.components]
    return Selection.of(
        shard
        for shard in Selection(record.runs)
        if not any(shard in one.selection for one in asked)
    )
