"""An export's settings and manifest."""

import json
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import ijson

from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.stored import check_version, load_versioned
from rp2_utils.errors import UsageError, storage_errors
from rp2_utils.jobs.card import card_of
from rp2_utils.jobs.ledger import Ledger
from rp2_utils.jobs.share import Share
from rp2_utils.read.request import Request
from rp2_utils.read.tally import Tally
from rp2_utils.transfer.damage import with_file
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.scratch import temporary_file
from rp2_utils.transfer.source import Store

FORMAT_VERSION = 1
MANIFEST, CARD, SETTINGS = "manifest.json", "README.md", f"{RECORDS}/export.json"
RECEIPTS = "exported"
_ENDED = f"{RECORDS}/ended"
_EXAMPLES = 20


def manifest_field(manifest: IO[bytes], name: str) -> Any:
    """One field, read without holding the list of files, which can have millions."""
    manifest.seek(0)
    return next(ijson.items(manifest, name, use_float=True), None)


def adopt(store: Store, settings: dict[str, Any]) -> None:
    """Make the store this export's, or refuse if it holds other rows or other people's files."""
    # Looked at first: a rank writes the settings before any of these.
    taken = [name for name in (MANIFEST, CARD) if store.size(name) is not None]
    taken += ["data/"] * any(store.walk("data"))
    earlier = _earlier_settings(store, MANIFEST in taken)
    if earlier is None and taken:
        raise UsageError(f"{store.label} holds {taken[0]} but no export. Give an empty folder.")
    if changed := [name for name in settings if earlier and earlier.get(name) != settings[name]]:
        raise UsageError(
            f"{store.label} holds an export that differs in {' and '.join(changed)}, so its rows "
            f"would change. Use the options in its {MANIFEST}, or give another DEST."
        )
    if store.size(SETTINGS) is None:
        stored = {"format_version": FORMAT_VERSION, "settings": settings}
        put_bytes(store, SETTINGS, json.dumps(stored).encode())


def _earlier_settings(store: Store, has_manifest: bool) -> Any:
    if store.size(SETTINGS) is not None:
        name = f"{store.label}/{SETTINGS}"
        return load_versioned(fetch_bytes(store, SETTINGS), FORMAT_VERSION, name)["settings"]

    def from_manifest(manifest: IO[bytes]) -> Any:
        with suppress(ijson.JSONError):
            version = {"format_version": manifest_field(manifest, "format_version")}
            check_version(version, FORMAT_VERSION, f"{store.label}/{MANIFEST}")
            return manifest_field(manifest, "settings")
        return None

    if has_manifest:  # a copy of an export, made without its hidden folder
        return with_file(store, MANIFEST, from_manifest)
    return None


class Manifest:
    """Writes the manifest and the card from the receipts of all ranks."""

    def __init__(self, store: Store, request: Request, settings: dict[str, Any]) -> None:
        self.store, self.request, self.settings = store, request, settings
        self.share = Share.of(request.options)

    def finish(self, basis: Callable[[Shard], object]) -> int:
        """Like `write`, but a rank that ends at the same moment cannot leave an older picture."""
        if self.share.world_size == 1:
            return self.write(basis)
        put_bytes(self.store, f"{_ENDED}/{uuid.uuid4().hex}", b"")
        while True:
            ended = list(self.store.walk(_ENDED))
            outstanding = self.write(basis)
            if not outstanding or list(self.store.walk(_ENDED)) == ended:
                return outstanding

    def write(self, basis: Callable[[Shard], object]) -> int:
        """Returns how many shards are outstanding. Receipts on another basis do not count."""
        ledger, total = Ledger(self.store, RECEIPTS, self.share), Tally()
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
                if not receipt or receipt["basis"] != basis(shard):
                    counts["outstanding"] += 1
                    examples += [shard.tag] * (len(examples) < _EXAMPLES)
                    ranks.add(position % self.share.world_size)
                elif receipt["error"]:
                    counts["skipped"] += 1
                    _append(skipped, {"shard": shard.tag, "error": receipt["error"]})
                else:
                    counts["finished"] += 1
                    total.add(Tally.from_json(receipt["tally"]))
                    for entry in receipt["files"]:
                        _append(data if entry["path"].startswith("data/") else clusters, entry)
            head = self._head(counts, total)
            if examples:
                head["outstanding"] = {"ranks": sorted(ranks), "first_shards": examples}
            file.write(json.dumps(head, indent=1).encode().removesuffix(b"\n}"))
            for name, entries in (
                ("skipped", skipped),
                ("files", data),
                ("cluster_files", clusters),
            ):
                file.write(f',\n "{name}": ['.encode())
                entries.seek(0)
                shutil.copyfileobj(entries, file)
                file.write(b"\n ]")
            file.write(b"\n}\n")
            self.store.put(MANIFEST, file)
        put_bytes(self.store, CARD, card_of(head).encode())
        return counts["outstanding"]

    def _head(self, counts: dict[str, int], total: Tally) -> dict[str, Any]:
        options, reader = self.request.options, self.request.reader
        recipe, selected = reader.recipe, len(self.request.selection)
        return {
            "format_version": FORMAT_VERSION,
            "complete": counts["finished"] == selected,
            "options": {
                "name": options.name,
                "source": "demo"
                if (options.source or "").lower() == "demo"
                else reader.source.label,
                "snapshots": options.snapshots,
                "languages": options.languages,
                "partition": options.partition or "all",
                "shards": options.shards,
                "listing": options.listing and str(options.listing),
                "filter": options.filter,
                "layout": options.layout,
                **{
                    key: self.settings[key] for key in ("columns", "dedupe", "format", "similarity")
                },
            },
            "recipe": recipe and {"name": recipe.name, **self.settings["filter"]},
            "settings": self.settings,
            "index": {"digest": reader.index.digest(), "date": reader.index.date},
            "shards": {"selected": selected, **counts},
            **total.to_json(),
        }


def _append(entries: IO[bytes], entry: dict[str, Any]) -> None:
    entries.write((b",\n  " if entries.tell() else b"\n  ") + json.dumps(entry).encode())
