"""An export's manifest and card, written from the records of all ranks."""

import hashlib
import json
import shutil
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from itertools import filterfalse, islice
from typing import IO, Any

import pyarrow as pa

from rp2_utils.corpus.selection import Selection, SelectionBuilder
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.cards import data_header, options_table, plain_text, table
from rp2_utils.dest.destination import not_seen
from rp2_utils.dest.provenance import provenance_of
from rp2_utils.dest.records import FileEntry
from rp2_utils.dest.reuse import StoredFiles
from rp2_utils.errors import MissingFileError, storage_errors
from rp2_utils.exports.remembering import PoolIndex, is_remembered_file
from rp2_utils.exports.settings import EarlierExport, save_settings
from rp2_utils.exports.shards import ExportShards, Survey
from rp2_utils.read.rows import Tally
from rp2_utils.steps.exclude import ListSize
from rp2_utils.storage.copies import with_file
from rp2_utils.storage.fetch import put_bytes
from rp2_utils.storage.folder import RECORDS
from rp2_utils.storage.manifests import (
    CARD,
    FORMAT_VERSION,
    MANIFEST,
    UNREADABLE,
    manifest_head,
    manifest_items,
)
from rp2_utils.storage.source import temporary_file

# Each rank leaves a file in this folder when it ends.
_ENDED = f"{RECORDS}/ended"
# How many of the outstanding shards a manifest names.
_EXAMPLES = 20
_LISTS = ("skipped", "files", "cluster_files", "stale_files")


class Manifest:
    """Writes the manifest and the card.

    A run leaves the earlier manifest as it is until it writes a shard, or finds one stale.
    """

    def __init__(self, shards: ExportShards, earlier: EarlierExport) -> None:
        self.shards, self._earlier = shards, earlier
        self._store, self._reader = shards.dest.store, shards.reader
        self._has_changes = False
        self.index = PoolIndex(self._store, self._reader, shards.settings["similarity"])

    def survey(self) -> Survey:
        """Survey the shards, and mark the manifest unfinished if it is absent or untrue."""
        survey, head = self.shards.survey(), self._earlier.head
        # The options may change only if DEST has no data files. If the manifest counts rows all the
        # same, their files were lost.
        lost_all = self._earlier.is_replaced and head.get("rows_written")
        if survey.has_stale or lost_all or not head:
            self.mark_unfinished()
        return survey

    def mark_unfinished(self) -> None:
        """Say that the export is under way, in case this run is killed."""
        if not self._has_changes:
            self._has_changes = True
            save_settings(self.shards)
            self._write()

    def finish_after_failure(self) -> None:
        if self._has_changes:
            self.finish()

    def finish(self) -> int:
        """Write the final manifest, and return how many shards are outstanding."""
        if self.shards.share.world_size == 1:
            return self._write()
        put_bytes(self._store, f"{_ENDED}/{uuid.uuid4().hex}", b"")
        while True:  # repeated if another rank ended meanwhile, so that its shards are not left out
            ended = list(self._store.walk(_ENDED))
            outstanding = self._write()
            if not outstanding or list(self._store.walk(_ENDED)) == ended:
                return outstanding

    def _write(self, lost: Collection[Shard] = ()) -> int:
        """Write the manifest if it has changed, and return how many shards are outstanding.

        `lost` are shards whose records say "finished", but whose files are not there.
        """
        store, dest = self._store, self.shards.dest
        with store.scratch() as file, storage_errors(f"{store.label}/{MANIFEST}"):
            head = self._compose(file, lost)
            if head["complete"] and (unseen_files := dict(self._unseen_files())):
                outstanding = self._write(unseen_files)
                if own := list(filter(self.shards.is_own, unseen_files)):
                    raise not_seen(unseen_files[own[0]], store)
                return outstanding
            if not head["shards"]["outstanding"]:
                records = self.shards.records()
                self.index.write(one for one in records if self.shards.counts_as_finished(*one))
            card = card_of(head, self._reader.schema)
            # A finished export to which nothing was added keeps its manifest, as when a wider
            # selection found no new shard.
            stays_finished = self._earlier.head.get("complete") and not (self._has_changes or lost)
            if not self._has_changes and _substance(file) == self._stored_substance():
                if not dest.has(CARD):
                    dest.write_card(card)
            elif head["complete"] or not stays_finished:
                save_settings(self.shards)
                dest.write_manifest(file, card, head["complete"])
        return int(head["shards"]["outstanding"])

    def _unseen_files(self) -> Iterator[tuple[Shard, FileEntry]]:
        """The recorded files that this process does not find in DEST at their size."""
        place = StoredFiles(self._store)
        for shard, record in self.shards.records():
            yield from (
                (shard, entry) for entry in record.files or () if not place.has_at_its_size(entry)
            )

    def _stored_substance(self) -> str | None:
        with suppress(MissingFileError, *UNREADABLE):
            return with_file(self._store, MANIFEST, _substance)
        return None

    def _compose(self, file: IO[bytes], lost: Collection[Shard]) -> dict[str, Any]:
        """Write the manifest to `file`, and return the fields before its lists."""
        total, counts, settled = Tally(), Counter[str](), SelectionBuilder()
        with ExitStack() as stack:
            # On disk, since a list can have millions of entries.
            lists = {name: stack.enter_context(temporary_file()) for name in _LISTS}
            for shard, record in self.shards.records():
                is_finished = shard not in lost and self.shards.counts_as_finished(shard, record)
                if is_finished:
                    total.add(record.outcome().tally)
                elif record.error:
                    _append(lists["skipped"], {"shard": shard.tag, "error": record.error.error})
                if is_finished or record.error:
                    counts["finished" if is_finished else "skipped"] += 1
                    settled.add(shard)
                for entry in filterfalse(is_remembered_file, record.files or ()):
                    name = "files" if entry.path.startswith("data/") else "cluster_files"
                    _append(lists[name if is_finished else "stale_files"], entry.for_manifest())
            head = self._head(counts, total, settled.build())
            file.write(json.dumps(head, indent=1).encode().removesuffix(b"\n}"))
            for name, entries in lists.items():
                if entries.tell() or name != "stale_files":
                    file.write(f',\n "{name}": ['.encode())
                    entries.seek(0)
                    shutil.copyfileobj(entries, file)
                    file.write(b"\n ]")
            file.write(b"\n}\n")
        return head

    def _head(self, counts: Counter[str], total: Tally, settled: Selection) -> dict[str, Any]:
        """The fields before the lists. `settled` are the finished and the skipped shards."""
        selection = self._reader.selection
        head = {
            "format_version": FORMAT_VERSION,
            "complete": counts["finished"] == len(selection),
            **provenance_of(self._reader, self.shards.settings, ("format", "similarity")),
            "shards": {
                "selected": len(selection),
                "finished": counts["finished"],
                "skipped": counts["skipped"],
                "outstanding": len(selection) - len(settled),
            },
            **ListSize.of(self._reader.steps).manifest_of(total),
        }
        if len(settled) < len(selection):
            size = self.shards.share.world_size
            by_rank = Counter(selection.position(shard) % size for shard in settled)
            ranks = [n for n in range(size) if by_rank[n] < len(range(n, len(selection), size))]
            left = (shard.tag for shard in selection if shard not in settled)
            head["outstanding"] = {"ranks": ranks, "first_shards": list(islice(left, _EXAMPLES))}
        return head


def _append(entries: IO[bytes], entry: dict[str, Any]) -> None:
    entries.write((b",\n  " if entries.tell() else b"\n  ") + json.dumps(entry).encode())


def _substance(manifest: IO[bytes]) -> str:
    """A digest of what a manifest says about the rows, leaving out which source they came from."""
    head, digest = manifest_head(manifest), hashlib.sha256()
    facts = [head[key] for key in ("settings", "complete", "shards", "rows_read", "dropped")]
    digest.update(json.dumps(facts, sort_keys=True).encode())
    for prefix in ("skipped.item.shard", "files.item.sha256", "cluster_files.item.sha256"):
        for value in manifest_items(manifest, prefix):
            digest.update(str(value).encode())
    return digest.hexdigest()


def card_of(manifest: dict[str, Any], schema: pa.Schema) -> str:
    options = manifest["options"]
    dropped = {f"dropped: {reason}": count for reason, count in manifest["dropped"].items()}
    counts = {"read": manifest["rows_read"], **dropped, "written": manifest["rows_written"]}
    lines = [
        "---",
        *data_header({"train": f"data/*/*/*.{options['format']}"}, schema),
        "---",
        "",
        "# A subset of RedPajama-Data-V2",
        "",
        "Exported with rp2_utils. RedPajama-Data-V2 is by Together Computer, and its text is",
        "Common Crawl's, under Common Crawl's terms of use."
        if options["source"] != "demo"
        else "Common Crawl's. This export is of the demo source, whose text is made up.",
        "",
        _status(manifest),
        "",
        *table("Rows | Count", counts),
        *table("Gap | Count", manifest["gaps"]),
        *options_table(options),
    ]
    return "\n".join(lines)


def _status(manifest: dict[str, Any]) -> str:
    shards = manifest["shards"]
    if manifest["complete"]:
        return f"Complete: all {shards['selected']:,} shards."
    text = f"**Incomplete**: {shards['finished']:,} of {shards['selected']:,} shards are finished."
    if shards["skipped"]:
        text += f" {shards['skipped']:,} could not be had: see `skipped` in `manifest.json`."
    if outstanding := manifest.get("outstanding"):
        text += (
            f" {shards['outstanding']:,} are outstanding, from {outstanding['first_shards'][0]} on,"
            f" with rank(s) {plain_text(outstanding['ranks'])}."
        )
    return text
