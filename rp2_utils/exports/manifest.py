"""An export's manifest and card, written from the records of all ranks."""

import hashlib
import uuid
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from itertools import filterfalse, islice
from typing import IO

import msgspec
import pyarrow as pa
from msgspec import structs

from rp2_utils.corpus.selection import Selection, SelectionBuilder
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.card_lineage import how_it_was_made
from rp2_utils.dest.cards import UNFINISHED, data_header, plain_text, table, top_of_card
from rp2_utils.dest.destination import not_seen
from rp2_utils.dest.lineage import Lineage
from rp2_utils.dest.provenance import describe
from rp2_utils.dest.publishing import published, withheld_from
from rp2_utils.dest.records import outcome_of
from rp2_utils.dest.reuse import StoredFiles
from rp2_utils.errors import MissingFileError, storage_errors
from rp2_utils.exports.remembering import PoolIndex, is_remembered_file
from rp2_utils.exports.settings import EarlierExport, save_settings
from rp2_utils.exports.shards import Check, ExportShards, Survey
from rp2_utils.read.rows import Tally
from rp2_utils.storage.copies import with_file
from rp2_utils.storage.fetch import put_bytes
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.manifests import CARD, MANIFEST
from rp2_utils.storage.source import temporary_file
from rp2_utils.stored.codec import Damaged
from rp2_utils.stored.manifest_files import (
    ListWriter,
    listed_in,
    read_manifest,
    with_lists,
    write_export,
)
from rp2_utils.stored.manifests import (
    ExportedShards,
    ExportManifest,
    ListedFile,
    Outstanding,
    SkippedShard,
)
from rp2_utils.stored.records import FileEntry

# Each rank leaves a file in this folder when it ends.
_ENDED = f"{RECORDS}/ended"
# How many of the outstanding shards a manifest names.
_EXAMPLES = 20


class ManifestWriter:
    """Writes the manifest and the card.

    A run leaves the earlier manifest as it is until it writes a shard, or finds one stale.
    """

    def __init__(self, shards: ExportShards, earlier: EarlierExport, lineage: Lineage) -> None:
        self.shards, self._earlier, self._lineage = shards, earlier, lineage
        self._store, self._reader = shards.dest.store, shards.reader
        self._has_changes = False
        self.index = PoolIndex(self._store, self._reader, shards.settings.similarity)

    def survey(self, group: str | None = None, check: Check | None = None) -> Survey:
        """Survey the shards, and mark the manifest unfinished if it is absent or untrue."""
        survey, head = self.shards.survey(group, check), self._earlier.head
        # The options may change only if DEST has no data files. If the manifest counts rows all the
        # same, their files were lost.
        lost_all = self._earlier.is_replaced and head and head.rows_written
        if survey.has_stale or lost_all or not head:
            self.mark_unfinished()
        # In a bucket, a move would transfer twice what this run is about to replace.
        if not self._stays_finished and isinstance(self._store, Folder):
            self.shards.set_aside(only_stale=True, group=group)
        return survey

    @property
    def _stays_finished(self) -> bool:
        """A finished export to which nothing was added keeps its manifest."""
        return self._earlier.is_complete and not self._has_changes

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
        if not self._stays_finished:
            self.shards.set_aside()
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
            if head.complete and (unseen_files := dict(self._unseen_files())):
                outstanding = self._write(unseen_files)
                if own := list(filter(self.shards.is_own, unseen_files)):
                    raise not_seen(unseen_files[own[0]], store)
                return outstanding
            if not head.shards.outstanding:
                records = self.shards.records()
                self.index.write(one for one in records if self.shards.counts_as_finished(*one))
            is_same = not self._has_changes and _substance(file) == self._stored_substance()
            # A killed run may have left a card that hides the data of a finished export.
            has_card = dest.has(CARD) and dest.card_hides_data() != head.complete
            stays_finished = self._stays_finished and not lost
            if not (is_same and has_card) and (head.complete or not stays_finished):
                save_settings(self.shards)
                card = card_of(published(head), self._reader.schema)
                dest.write_manifest(file, withheld_from(head), card, head.complete)
        dest.restore_ignore_file()
        return head.shards.outstanding

    def _unseen_files(self) -> Iterator[tuple[Shard, FileEntry]]:
        """The recorded files that this process does not find in DEST at their size."""
        place = StoredFiles(self._store)
        for shard, record in self.shards.records():
            yield from (
                (shard, entry) for entry in record.files or () if not place.has_at_its_size(entry)
            )

    def _stored_substance(self) -> str | None:
        with suppress(MissingFileError, Damaged):
            return with_file(self._store, MANIFEST, _substance)
        return None

    def _compose(self, file: IO[bytes], lost: Collection[Shard]) -> ExportManifest:
        """Write the manifest to `file`, and return its head with nothing withheld."""
        total, settled, finished = Tally(), SelectionBuilder(), 0
        with ExitStack() as stack:
            lists = {
                name: ListWriter(stack.enter_context(temporary_file()))
                for name in ExportManifest.LISTS
            }
            for shard, record in self.shards.records():
                is_finished = shard not in lost and self.shards.counts_as_finished(shard, record)
                if is_finished:
                    total.add(outcome_of(record).tally)
                    finished += 1
                elif record.error:
                    skip = SkippedShard.of(shard.tag, record.error.path, record.skipped_as)
                    lists[ExportManifest.SKIPPED].append(skip)
                if is_finished or record.error:
                    settled.add(shard)
                for entry in filterfalse(is_remembered_file, record.files or ()):
                    is_data = entry.path.startswith("data/")
                    name = ExportManifest.FILES if is_data else ExportManifest.CLUSTER_FILES
                    lists[name if is_finished else ExportManifest.STALE_FILES].append(
                        ListedFile.of(entry)
                    )
            head = with_lists(self._head(finished, total, settled.build()), lists)
            write_export(file, published(head), lists)
        return head

    def _head(self, finished: int, total: Tally, settled: Selection) -> ExportManifest:
        """`settled` are the finished and the skipped shards."""
        selection, settings = self._reader.selection, self.shards.settings
        common, outstanding = describe(self._reader, settings, total), None
        if len(settled) < len(selection):
            size = self.shards.share.world_size
            by_rank = Counter(selection.position(shard) % size for shard in settled)
            ranks = [n for n in range(size) if by_rank[n] < len(range(n, len(selection), size))]
            left = (shard.tag for shard in selection if shard not in settled)
            outstanding = Outstanding(ranks, list(islice(left, _EXAMPLES)))
        common = structs.replace(
            common,
            complete=finished == len(selection),
            lineage=self._lineage.stages(common, len(settled) - finished),
        )
        return ExportManifest(
            **structs.asdict(common),
            as_source=self._earlier.as_source(self.shards),
            shards=ExportedShards(
                len(selection), finished, len(settled) - finished, len(selection) - len(settled)
            ),
            outstanding=outstanding,
        )


def _substance(file: IO[bytes]) -> str | None:
    """A digest of what a manifest says about the rows, leaving out which source they came from."""
    if not isinstance(head := read_manifest(file, MANIFEST), ExportManifest):
        return None
    facts = head.settings.published(), head.complete, head.shards, head.rows_read, head.dropped
    digest = hashlib.sha256(msgspec.json.encode(facts, order="deterministic"))
    for skipped in listed_in(file, MANIFEST, head, head.SKIPPED):
        digest.update(skipped.shard.encode())
    for key in (head.FILES, head.CLUSTER_FILES, head.STALE_FILES):
        for entry in listed_in(file, MANIFEST, head, key):
            digest.update(entry.sha256.encode())
    return digest.hexdigest()


def card_of(manifest: ExportManifest, schema: pa.Schema) -> str:
    dropped = {f"dropped: {reason}": count for reason, count in manifest.dropped.items()}
    counts = {"read": manifest.rows_read, **dropped, "written": manifest.rows_written}
    pattern = f"data/*/*/*.{manifest.settings.format}" if manifest.complete else UNFINISHED
    header = data_header({"train": pattern}, schema)
    lines = [
        *top_of_card("A subset of RedPajama-Data-V2", header, manifest),
        _status(manifest),
        "",
        *table("Rows | Count", counts),
        *table("Gap | Count", manifest.gaps),
        *how_it_was_made(manifest.lineage),
    ]
    return "\n".join(lines)


def _status(manifest: ExportManifest) -> str:
    shards = manifest.shards
    if manifest.complete:
        return f"Complete: all {shards.selected:,} shards."
    text = f"**Incomplete**: {shards.finished:,} of {shards.selected:,} shards are finished."
    if shards.skipped:
        text += f" {shards.skipped:,} could not be had: see `skipped` in `manifest.json`."
    if outstanding := manifest.outstanding:
        text += (
            f" {shards.outstanding:,} are outstanding, from {outstanding.first_shards[0]} on,"
            f" with rank(s) {plain_text(outstanding.ranks)}."
        )
    return text
