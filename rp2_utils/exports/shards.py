"""Which shards of an export are finished, and which files in DEST are the export's own."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from msgspec import structs

from rp2_utils.corpus.selection import Selection, SelectionBuilder
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.destination import Destination, check_seen
from rp2_utils.dest.ledger import Ledger
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.records import Totals, outcome_of, skip_of
from rp2_utils.dest.reuse import Basis, DestState, ShardBases, StoredFiles, can_reuse
from rp2_utils.digests import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.exports.dedupe import gaps_digest, with_comparison_columns
from rp2_utils.exports.remembering import is_remembered_file
from rp2_utils.read.json_lines import are_too_many
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Outcome
from rp2_utils.steps.continuing import refuse_unidentified_steps
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.manifests import paths_in_manifest
from rp2_utils.stored import migrations
from rp2_utils.stored.records import FileEntry, Record
from rp2_utils.stored.settings import Settings

LEDGER = "exported"
_OTHER_TEXTS = "the exclusion names other texts now that more shards were looked at"


@dataclass(frozen=True)
class Survey:
    """The state of one rank's shards before it writes any."""

    # The shards that were surveyed, those of other ranks included.
    selection: Selection
    finished: Selection
    totals: Totals  # of the finished shards
    # Whether a shard that counted as finished has a file that is lost or stale.
    has_stale: bool


# It may refuse what a survey has found, before any record is corrected or file set aside.
Check = Callable[[Survey], None]


@dataclass
class ExportShards:
    """The records of an export's shards, and the claims on their files in DEST."""

    dest: Destination
    reader: Reader
    settings: Settings
    state: DestState = field(default_factory=DestState)

    def __post_init__(self) -> None:
        self._compared = with_comparison_columns(self.reader, self.settings.similarity)
        self._bases = ShardBases(self.reader, self._compared, self.state)
        self.share = RankShare.of(self.reader.options.running)
        self._suffixes = {"data": f".{self.settings.format}"}
        if self.settings.similarity:
            self._suffixes["clusters"] = ".parquet"
        self._ledger = self._open_ledger()
        # Paths whose claims can be released once the ledger, which names them, is saved.
        self._recorded_paths: list[str] = []
        # Where rows are compared across shards, each shard's rows depend on all those of its group.
        # This has each group's digests of its gaps and of its inputs. See `dedupe.Survivors`.
        self._comparisons: dict[str | None, tuple[str, str | None]] = {}
        self._told: set[str] = set()
        # This rank's unfinished shards that have earlier files, and the paths that are set aside.
        self._with_old_files, self._set_aside = Selection(()), set[str]()

    def _open_ledger(self) -> Ledger[Record]:
        return Ledger(self.dest.store, LEDGER, self.share, Record)

    def paths(self, shard: Shard) -> list[str]:
        return [f"{folder}/{shard.tag}{suffix}" for folder, suffix in self._suffixes.items()]

    @property
    def groups(self) -> list[str | None]:
        """A group is the shards that are compared with each other: a snapshot, or None for all."""
        return [*self.reader.selection.count_by("snapshot")] if self.settings.within else [None]

    def group_of(self, shard: Shard) -> str | None:
        return shard.snapshot if self.settings.within else None

    def selection_of(self, group: str | None) -> Selection:
        return _in_group(self.reader.selection, group)

    def note_comparison(self, group: str | None, skipped: Selection, inputs: str | None) -> None:
        """From now on, a shard of the group is finished only if it was compared under these."""
        selection = self.selection_of(group)
        if group and skipped:  # to skip a shard gives the same rows as to leave it out
            selection = Selection.of(shard for shard in selection if shard not in skipped)
            skipped = Selection(())
        gaps = gaps_digest(replace(self.reader, selection=selection), skipped)
        # The settings cannot vouch for a snapshot's shards, since the selection may change.
        self._comparisons[group] = digest_of([gaps, selection.digest()]) if group else gaps, inputs

    def records(self, group: str | None = None) -> Iterator[tuple[Shard, Record]]:
        """The saved records of the selected shards, from all ranks, in row order."""
        ledger = self._open_ledger()
        if group:
            return ((one, found) for one in self.selection_of(group) if (found := ledger.get(one)))
        return (one for one in ledger.entries() if one[0] in self.reader.selection)

    def _basis(self, shard: Shard, **how: bool) -> Basis:
        basis = self._bases.of(shard, **how)
        gaps, inputs = self._comparisons.get(self.group_of(shard), (None, None))
        return replace(basis, listed=gaps or basis.listed, after=inputs)

    def counts_as_finished(self, shard: Shard, record: Record) -> bool:
        """Whether the manifest may count this shard as finished.

        No file is looked at here: each rank checks the files of its own shards in `survey`.
        """
        basis = self._basis(shard, trusts_mirror=True)
        return record.is_finished and can_reuse(record, basis, None)

    def is_own(self, shard: Shard) -> bool:
        """Whether the shard is this rank's to write."""
        return self.share.has(shard, self.reader.selection)

    def was_skipped(self, shard: Shard) -> bool:
        """Whether the latest try skipped the shard, which need not be selected now."""
        return bool(self._record_of(shard).error)

    def owns(self, shard: Shard, path: str) -> bool:
        """Whether the export has claimed or recorded this path, even in a damaged record."""
        is_recorded = path in self._paths_in_record(shard) or self._ledger.lost_in(shard)
        return bool(is_recorded) or self.dest.is_claimed(path)

    def survey(self, group: str | None = None, check: Check | None = None) -> Survey:
        """Find which of this rank's shards are finished, and correct their records.

        Refuses if a file that is not the export's lies where an unfinished shard must be written.
        The survey of one `group` looks at no other, and comes after one of all shards.
        """
        # Look at files, then claims, then records. Another run claims a path, writes the file,
        # records it and releases the claim, so in this order each of its files is accounted for.
        present = {folder: self._shards_with_file(folder, group) for folder in self._suffixes}
        claims, place = set(self.dest.claims()), StoredFiles(self.dest.store)
        finished, misjudged, totals = SelectionBuilder(), SelectionBuilder(), Totals()
        has_stale, corrections, with_old_files = False, Counter[str](), SelectionBuilder()
        if not group:
            self._set_aside = self.dest.paths_set_aside()
        for shard, record in self.records(group):
            if not self.is_own(shard):
                continue
            if record.files is not None:
                refuse_unidentified_steps(self.reader, f"the export in {self.dest.store.label}")
            basis = self._basis(shard)
            if record.files is not None and (correction := basis.correction_of(record)):
                self._check_can_redo(shard, record, correction)
                corrections[correction] += 1
            elif record.is_finished and not self.settings.compares_shards:
                self._check_can_exclude_more(shard, record, basis, place)
            self._bring_back_if_usable(record, basis)
            if can_reuse(record, basis, place):
                finished.add(shard)
                totals.add(shard, outcome_of(_as_finished(record)), is_new=False)
                files = record.files or ()
                if not record.is_finished or any(one.path in place.new_stamps for one in files):
                    misjudged.add(shard)
                continue
            if record.files:
                with_old_files.add(shard)
            if record.is_finished and self._is_stale(shard, record, place):
                misjudged.add(shard)
                has_stale = True
        for correction, count in corrections.items():
            self._tell_once(migrations.REDONE % (count, correction), about=correction)
        others = set(self._with_old_files.runs) - set(_in_group(self._with_old_files, group).runs)
        self._with_old_files = Selection(sorted([*others, *with_old_files.build().runs]))
        survey = Survey(self.selection_of(group), finished.build(), totals, has_stale)
        if check:
            check(survey)
        if has_stale or len(survey.finished) < self.share.count(survey.selection):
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
        if are_too_many(*migrations.bad_lines(record)):
            return True
        basis = self._basis(shard, if_absent=True)
        if basis.correction_of(record):
            record = structs.replace(record, edition=migrations.EDITION, identity=None)
        return not can_reuse(record, basis, place)

    def _check_can_redo(self, shard: Shard, record: Record, correction: str) -> None:
        """Refuse to start replacing the rows that a correction outdates if not all can be."""
        if path := self._bases.absent_input(record):
            dest, source = self.dest.store.label, self.reader.source.label
            raise UsageError(migrations.cannot_redo(shard.tag, dest, correction, source, path))

    def _names_other_texts(self, record: Record, basis: Basis) -> bool:
        """The settings vouch for all of a shard's identity, except for what the look found."""
        is_other = record.identity not in (None, basis.identity)
        return is_other and bool(exclusion_in(self.reader.steps))

    def _absent_input(self, shard: Shard, record: Record) -> str | None:
        """A file that the shard was made from and still needs, and that the source lacks."""
        needed = self._compared.paths(shard)
        inputs = {path: one for path, one in (record.inputs or {}).items() if path in needed}
        return self._bases.absent_input(structs.replace(record, inputs=inputs))

    def _check_can_exclude_more(
        self, shard: Shard, record: Record, basis: Basis, place: StoredFiles
    ) -> None:
        """Refuse to give up a file that the look has outdated if it could not be made again."""
        if not self._names_other_texts(record, basis):
            return
        if (path := self._absent_input(shard, record)) and _has_output(record, place):
            raise UsageError(
                f"{shard.tag} of {self.dest.store.label} must be done again, since {_OTHER_TEXTS}. "
                f"But {self.reader.source.label} no longer has {path}. Bring the source's files "
                "back, as with `rp2 download`, or select only the new shards and give another "
                "DEST. The export is left as it was."
            )

    def why_redone(self, snapshot: str, finished: Selection) -> str | None:
        """What has outdated a snapshot's comparison. None if its shards are merely unwritten."""
        place = StoredFiles(self.dest.store)
        for shard, record in self.records(snapshot):
            if shard in finished or record.files is None or record.error:
                continue
            basis = self._basis(shard)
            if correction := basis.correction_of(record):
                return correction
            if record.is_stale:
                return "an earlier run found it out of date"
            if self._names_other_texts(record, basis):
                return _OTHER_TEXTS
            if lost := next((one for one in record.files if not place.has_intact(one)), None):
                return f"{lost.path} is lost or changed"
            if not basis.has_same_inputs(record):
                return f"the source's files of {shard.tag} are not those that were read"
            return "the shards that can be compared have changed"
        return None

    def check_can_compare(
        self, snapshot: str, why: str, is_staged: Callable[[Shard], bool], cure: str = ""
    ) -> None:
        """Refuse to compare a snapshot again if its files in DEST could not be made again."""
        records, place = list(self.records(snapshot)), StoredFiles(self.dest.store)
        if not any(_has_output(record, place) for _, record in records):
            return
        for shard, record in records:
            path = self._absent_input(shard, record)
            if path and not record.error and not is_staged(shard):
                raise UsageError(
                    f"snapshot {snapshot} of {self.dest.store.label} must be compared again, since "
                    f"{why}. But {self.reader.source.label} no longer has {path}. Bring that "
                    "snapshot's files back, as with `rp2 download`, or give a source that has "
                    f"them.{cure} Or select only the other snapshots, and give another DEST. The "
                    "snapshot is left as it was."
                )

    def _tell_once(self, warning: str, about: str | None = None) -> None:
        if (about := about or warning) not in self._told:
            self._told.add(about)
            logging.getLogger("rp2_utils").warning("%s", warning)

    def _bring_back_if_usable(self, record: Record, basis: Basis) -> None:
        paths = self._set_aside and self._set_aside.intersection(_claimed_paths(record.files))
        if paths and can_reuse(record, basis, None):
            for path in paths:
                self.dest.bring_back(path)
            self._set_aside -= paths

    def set_aside(self, only_stale: bool = False, group: str | None = None) -> None:
        """Move the earlier files of this rank's unfinished shards into `.rp2/`.

        The manifest and the card must already say that the export is unfinished.
        """
        for shard in _in_group(self._with_old_files, group):
            record = self._record_of(shard)
            if record.is_stale if only_stale else not self.counts_as_finished(shard, record):
                for path in filter(self.dest.has, _claimed_paths(record.files)):
                    self.dest.set_aside(path)
                    self._set_aside.add(path)
                if not record.is_stale:
                    self._put(shard, structs.replace(record, is_stale=True))
        self.save()

    def _shards_with_file(self, folder: str, group: str | None) -> Selection:
        paths = self.dest.store.walk(f"{folder}/{group}" if group else folder)
        found = ((shard_of_output(path), path) for path in paths)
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
                        if damaged := self._ledger.lost_in(shard):
                            self._tell_once(f"{damaged} is damaged, so some shards are done again.")
                            self.dest.claim(path)
                        else:
                            unknown.add(path)
        # In a copy of DEST that was made without `.rp2`, only the manifest names the files.
        if unknown:
            if foreign := unknown.difference(paths_in_manifest(self.dest.store)):
                raise self.dest.in_the_way(min(foreign))
            for path in unknown:
                self.dest.claim(path)

    def unfinished(self, survey: Survey) -> Iterator[Shard]:
        """This rank's shards that are left. Their earlier files are claimed, to be replaced."""
        for shard in self.share.shards(survey.selection):
            if shard not in survey.finished:
                for path in self._paths_in_record(shard):
                    self.dest.claim(path)
                yield shard

    def record(self, shard: Shard, outcome: Outcome[list[FileEntry]]) -> None:
        """Note a shard's outcome, and delete any earlier file of it that was not written again."""
        if outcome.error:  # an earlier file stays until it can be replaced
            skip, earlier = skip_of(outcome.error), self._record_of(shard)
            return self._put(
                shard, structs.replace(earlier, error=skip.error, skipped_as=skip.skipped_as)
            )
        written = _claimed_paths(outcome.value)
        if isinstance(self.dest.store, Folder):
            check_seen(outcome.value or (), self.dest.store)
        for path in self.paths(shard):
            if path not in written:
                self.dest.remove(path)
            if path in self._set_aside:
                self.dest.discard(path)
        self._recorded_paths += written
        return self._put(shard, self._bases.record(self._basis(shard), outcome))

    def _record_of(self, shard: Shard) -> Record:
        return self._ledger.get(shard) or Record()

    def _paths_in_record(self, shard: Shard) -> list[str]:
        return _claimed_paths(self._record_of(shard).files)

    def _put(self, shard: Shard, record: Record) -> None:
        if self._ledger.put(shard, record):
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
        for _, record in self._ledger.entries():
            for path in filter(self.dest.has, _claimed_paths(record.files)):
                self.dest.claim(path)
        for path in self.dest.paths_set_aside():
            self.dest.discard(path)
        self._ledger.clear()


def shard_of_output(path: str) -> Shard | None:
    """The shard for which an export of some format would write this path, if there is one."""
    folder, stem = path.partition("/")[0], path.rpartition(".")[0]
    shard = Shard.named(stem)
    is_ours = folder in ("data", "clusters") and path.endswith((".parquet", ".jsonl"))
    return shard if shard and is_ours and stem == f"{folder}/{shard.tag}" else None


def _in_group(selection: Selection, group: str | None) -> Selection:
    return selection.having("snapshot", group) if group else selection


def _claimed_paths(files: list[FileEntry] | None) -> list[str]:
    """A file in `.rp2/` needs no claim."""
    return [entry.path for entry in files or () if not is_remembered_file(entry)]


def _has_output(record: Record, place: StoredFiles) -> bool:
    """Whether one of the record's files outside `.rp2/` is intact."""
    return any(place.has_intact(one) for one in record.files or () if not is_remembered_file(one))


def _as_finished(record: Record) -> Record:
    return structs.replace(record, error=None, skipped_as=None, is_stale=False)
