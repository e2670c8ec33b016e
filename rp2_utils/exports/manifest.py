"""An export's manifest and card, written from the receipts of all ranks."""

import json
import shutil
import uuid
from typing import IO, Any

from rp2_utils.errors import storage_errors
from rp2_utils.exports.card import card_of
from rp2_utils.exports.receipts import Receipts
from rp2_utils.read.tally import Tally
from rp2_utils.request.provenance import provenance_of
from rp2_utils.transfer.fetch import put_bytes
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.manifests import CARD, FORMAT_VERSION, MANIFEST
from rp2_utils.transfer.scratch import temporary_file

_ENDED = f"{RECORDS}/ended"
_EXAMPLES = 20


class Manifest:
    def __init__(self, receipts: Receipts, settings: dict[str, Any]) -> None:
        self.receipts, self.settings = receipts, settings
        self.store, self.request = receipts.store, receipts.request

    def finish(self) -> int:
        """Like `write`, but repeated if another rank ended meanwhile, so that none is left out."""
        if self.receipts.share.world_size == 1:
            return self.write()
        put_bytes(self.store, f"{_ENDED}/{uuid.uuid4().hex}", b"")
        while True:
            ended = list(self.store.walk(_ENDED))
            outstanding = self.write()
            if not outstanding or list(self.store.walk(_ENDED)) == ended:
                return outstanding

    def write(self) -> int:
        """Returns how many shards are outstanding."""
        ledger, total = self.receipts.open_ledger(), Tally()
        counts = dict.fromkeys(("finished", "skipped", "outstanding"), 0)
        examples: list[str] = []
        ranks = set()
        with (
            temporary_file() as data,
            temporary_file() as clusters,
            temporary_file() as skipped,
            self.store.scratch() as file,
            storage_errors(f"{self.store.label}/{MANIFEST}"),
        ):
            for position, shard in enumerate(self.request.selection):
                receipt = ledger.get(shard)
                if not self.receipts.applies(shard, receipt):
                    counts["outstanding"] += 1
                    if len(examples) < _EXAMPLES:
                        examples.append(shard.tag)
                    ranks.add(position % self.receipts.share.world_size)
                elif receipt["error"]:
                    counts["skipped"] += 1
                    _append(skipped, {"shard": shard.tag, "error": receipt["error"]})
                else:
                    counts["finished"] += 1
                    total.add(Tally.from_json(receipt["tally"]))
                    for entry in receipt["files"]:
                        listed = {key: entry[key] for key in ("path", "rows", "bytes", "sha256")}
                        _append(data if entry["path"].startswith("data/") else clusters, listed)
            head = self._head(counts, total)
            if examples:
                head["outstanding"] = {"ranks": sorted(ranks), "first_shards": examples}
            file.write(json.dumps(head, indent=1).encode().removesuffix(b"\n}"))
            lists = {"skipped": skipped, "files": data, "cluster_files": clusters}
            for name, entries in lists.items():
                file.write(f',\n "{name}": ['.encode())
                entries.seek(0)
                shutil.copyfileobj(entries, file)
                file.write(b"\n ]")
            file.write(b"\n}\n")
            self.store.put(MANIFEST, file)
        put_bytes(self.store, CARD, card_of(head, self.request.reader.schema).encode())
        return counts["outstanding"]

    def _head(self, counts: dict[str, int], total: Tally) -> dict[str, Any]:
        selected = len(self.request.selection)
        return {
            "format_version": FORMAT_VERSION,
            "complete": counts["finished"] == selected,
            **provenance_of(self.request, self.settings, ("format", "similarity")),
            "shards": {"selected": selected, **counts},
            **total.to_json(),
        }


def _append(entries: IO[bytes], entry: dict[str, Any]) -> None:
    entries.write((b",\n  " if entries.tell() else b"\n  ") + json.dumps(entry).encode())
