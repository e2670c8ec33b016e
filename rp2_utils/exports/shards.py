"""Which shards of an export are finished, and which files in DEST are the export's own."""

import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from rp2_utils.corpus.selection import Selection, SelectionBuilder
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest import records
from rp2_utils.dest.corrections import EDITION, came_from_a_damaged_file
from rp2_utils.dest.destination import Destination, check_seen
from rp2_utils.dest.ledger import Ledger
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.records import FileEntry, Record, Totals
from rp2_utils.dest.reuse import Basis, ShardBases, StoredFiles, can_reuse
from rp2_utils.errors import UsageError
from rp2_utils.exports.dedupe import with_comparison_columns
from rp2_utils.exports.remembering import is_remembered_file
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome
from rp2_utils.reports import Failure
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.manifests import paths_in_manifest

LEDGER = "exported"


@dataclass(frozen=True)
class Survey:
    """The state of one rank's shards before it writes any."""

    finished: Selection
    totals: Totals  # of the finished shards
    # Whether a shard that counted as finished has a file that is lost or stale.
    has_stale: bool


@dataclass
class ExportShards:
    """The records of an export's shards, and the claims on their files in DEST."""

    dest: Destination
    reader: Reader
    settings: dict[str, Any]
    # Set only when rows are compared across shards, since each shard's rows then depend on all the
    # others. See `dedupe.Survivors`.
    gaps_digest: str | None = None
    inputs_digest: str | None = None

    def __post_init__(self) -> None:
        compared = with_comparison_columns(self.reader, self.settings["similarity"])
        self._bases = ShardBases(self.reader, compared)
        self.share = RankShare.of(self.reader.options)
        self._suffixes = {"data": f".{self.settings['format']}"}
        if self.settings["similarity"]:
            self._suffixes["clusters"] = ".parquet"
        self._ledger = self._open_ledger()
        # Paths whose claims can be released once the ledger, which names them, is saved.
        self._recorded_paths: list[str] = []
        self._corrections_told: set[str] = set()

    def _open_ledger(self) -> Ledger:
        return Ledger(self.dest.store, LEDGER, self.share, records.FORMAT_VERSION)

    def paths(self, shard: Shard) -> list[str]:
        return [f"{folder}/{shard.tag}{suffix}" for folder, suffix in self._suffixes.items()]

    def records(self) -> Iterator[tuple[Shard, Record]]:
        """The saved records of the selected shards, from all ranks, in row order."""
        for shard, entry in self._open_ledger().entries():
            if shard in self.reader.selection:
                yield shard, Record.from_json(entry)

    def _basis(self, shard: Shard, **how: bool) -> Basis:
        basis = self._bases.of(shard, **how)
        return replace(basis, listed=self.gaps_digest or basis.listed, after=self.inputs_digest)

    def counts_as_finished(self, shard: Shard, record: Record) -> bool:
        """Whether the manifest may count this shard as finished.

        No file is looked at here: each rank checks the files of its own shards in `survey`.
        """
        basis = self._basis(shard, trusts_mirror=True)
        return record.is_finished and can_reuse(record, basis, None)

    def is_own(self, shard: Shard) -> bool:
        """Whether the shard is this rank's to write."""
        return self.share.has(shard, self.reader.selection)

    def owns(self, shard: Shard, path: str) -> bool:
        """Whether the export has claimed or recorded this path."""
        return self.dest.is_claimed(path) or path in self._paths_in_record(shard)

    def survey(self) -> Survey:
        """Find which of this rank's shards are finished, and correct their records.

        Refuses if a file that is not the export's lies where an unfinished shard must be written.
        """
        # Look at files, then claims, then records. Another run claims a path, writes the file,
        # records it and releases the claim, so in this order each of its files is accounted for.
        present = {folder: self._shards_with_file(folder) for folder in self._suffixes}
        claims, place = set(self.dest.claims()), StoredFiles(self.dest.store)
        finished, misjudged, totals = SelectionBuilder(), SelectionBuilder(), Totals()
        has_stale, corrections = False, Counter[str]()
        for shard, record in self.records():
            if not self.is_own(shard):
                continue
            if record.files is not None and self.reader.unidentified_steps:
                raise self.reader.refusal_to_reuse(f"the export in {self.dest.store.label}")
            basis = self._basis(shard)
            if record.files is not None and (correction := basis.correction_of(record)):
                self._check_can_redo(shard, record, correction)
                corrections[correction] += 1
            if can_reuse(record, basis, place):
                finished.add(shard)
                totals.add(shard, _as_finished(record).outcome(), is_new=False)
                files = record.files or ()
                if not record.is_finished or any(one.path in place.new_stamps for one in files):
                    misjudged.add(shard)
            elif record.is_finished and self._is_stale(shard, record, place):
                misjudged.add(shard)
                has_stale = True
        for correction in corrections.keys() - self._corrections_told:
            self._corrections_told.add(correction)
            logging.getLogger("rp2_utils").warning(
                "%d shard(s) that an earlier release wrote are done again: %s.",
                *(corrections[correction], correction),
            )
        survey = Survey(finished.build(), totals, has_stale)
        if has_stale or len(survey.finished) < self.share.count(self.reader.selection):
            self.dest.check_manifest_and_card()
            self._refuse_files_in_the_way(present, survey.finished, claims)
        self._ledger = self._open_ledger()
        for shard in misjudged.build():
            record = self._record_of(shard)
            if shard in survey.finished:
                files = place.restamped(record.files or ())
                self._put(shard, structs.replace(_as_finished(record), files=files))
            else:
                self._put(shard, structs.replace(record, is_stale=True))
        self.save()
        return survey

    def _is_stale(self, shard: Shard, record: Record, place: StoredFiles) -> bool:
        """Whether a shard that is to be done again must stop counting as finished at once.

        It need not just because this run's source lacks it, or because a rule has been corrected:
        a run that cannot replace it then leaves it readable.
        """
        if record.edition < EDITION and record.tally and came_from_a_damaged_file(record.tally):
            return True
        current = structs.replace(record, edition=EDITION)
        return not can_reuse(current, self._basis(shard, if_absent=True), place)

    def _check_can_redo(self, shard: Shard, record: Record, correction: str) -> None:
        """Refuse to start replacing an earlier release's rows if not all can be replaced."""
        if path := self._bases.absent_input(record):
            raise UsageError(
                f"an earlier release wrote {shard.tag} in {self.dest.store.label}, and it must be "
                f"done again before anything is added: {correction}. But "
                f"{self.reader.source.label} no longer has {path}. Bring the source's files back, "
                "or give another DEST. The export is left as it was."
            )

    def _shards_with_file(self, folder: str) -> Selection:
        found = ((shard_of_output(path), path) for path in self.dest.store.walk(folder))
        return Selection.of(shard for shard, path in found if shard and path in self.paths(shard))

    def _refuse_files_in_the_way(
        self, present: dict[str, Selection], finished: Selection, claims: set[str]
    ) -> None:
        unknown = set()
        for folder, shards in present.items():
            for shard in shards:
                if shard in self.reader.selection and self.is_own(shard) and shard not in finished:
                    path = f"{folder}/{shard.tag}{self._suffixes[folder]}"
                    self.dest.check_no_link(path)
                    if path not in claims and path not in self._paths_in_record(shard):
                        unknown.add(path)
        # In a copy of DEST that was made without `.rp2`, only the manifest names the files.
        if unknown:
            if foreign := unknown.difference(paths_in_manifest(self.dest.store)):
                raise self.dest.in_the_way(min(foreign))
            for path in unknown:
                self.dest.claim(path)

    def unfinished(self, survey: Survey) -> Iterator[Shard]:
        """This rank's shards that are left. Their earlier files are claimed, to be replaced."""
        for shard in self.share.shards(self.reader.selection):
            if shard not in survey.finished:
                for path in self._paths_in_record(shard):
                    self.dest.claim(path)
                yield shard

    def record(self, shard: Shard, outcome: Outcome[list[FileEntry]]) -> None:
        """Note a shard's outcome, and delete any earlier file of it that was not written again."""
        if outcome.error:  # an earlier file stays until it can be replaced
            earlier = self._record_of(shard)
            return self._put(shard, structs.replace(earlier, error=Failure.of(outcome.error)))
        written = _claimed_paths(outcome.value)
        if isinstance(self.dest.store, Folder):
            check_seen(outcome.value or (), self.dest.store)
        for path in self.paths(shard):
            if path not in written:
                self.dest.remove(path)
        self._recorded_paths += written
        return self._put(shard, self._bases.record(self._basis(shard), outcome))

    def _record_of(self, shard: Shard) -> Record:
        return Record.from_json(self._ledger.get(shard))

    def _paths_in_record(self, shard: Shard) -> list[str]:
        return _claimed_paths(self._record_of(shard).files)

    def _put(self, shard: Shard, record: Record) -> None:
        if self._ledger.put(shard, record.to_json()):
            self._release_recorded()

    def save(self) -> None:
        self._ledger.save()
        self._release_recorded()

    def _release_recorded(self) -> None:
        while self._recorded_paths:
            self.dest.release(self._recorded_paths.pop())

    def remove_leftovers(self) -> None:
        """Clear the claims left by runs that were killed or had other options.

        A claimed file stays if its shard's record names it, and is deleted if the export has no use
        for it. Claims on unfinished shards, and on other ranks' shards, are left alone.
        """
        for path in self.dest.claims():
            shard = shard_of_output(path)
            if not (shard and shard in self.reader.selection and path in self.paths(shard)):
                self.dest.remove(path)
            elif self.is_own(shard) and (record := self._record_of(shard)).is_finished:
                if any(entry.path == path for entry in record.files or ()):
                    self.dest.release(path)
                else:
                    self.dest.remove(path)

    def forget_records(self) -> None:
        """Drop all records, when the options have changed.

        Their files are claimed first, so that they can be replaced, or deleted at the end of the
        run.
        """
        self.share.stop_other_world_sizes(self.dest.store)
        for _, entry in self._ledger.entries():
            for path in filter(self.dest.has, _claimed_paths(Record.from_json(entry).files)):
                self.dest.claim(path)
        self._ledger.clear()


def shard_of_output(path: str) -> Shard | None:
    """The shard for which an export of some format would write this path, if there is one."""
    folder, stem = path.partition("/")[0], path.rpartition(".")[0]
    shard = Shard.named(stem)
    is_ours = folder in ("data", "clusters") and path.endswith((".parquet", ".jsonl"))
    return shard if shard and is_ours and stem == f"{folder}/{shard.tag}" else None


def _claimed_paths(files: list[FileEntry] | None) -> list[str]:
    """A file in `.rp2/` needs no claim."""
    return [entry.path for entry in files or () if not is_remembered_file(entry)]


def _as_finished(record: Record) -> Record:
    return structs.replace(record, error=None, is_stale=False)
