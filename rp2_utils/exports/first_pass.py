"""Which shards an export must compare before it writes: all at once, or a snapshot at a time."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from rp2_utils.corpus.selection import Selection, SelectionBuilder
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.records import Totals, outcome_of
from rp2_utils.exports.dedupe import (
    Fingerprints,
    Survivors,
    find_survivors,
    stager_of,
    tell_of_first_pass,
)
from rp2_utils.exports.manifest import ManifestWriter
from rp2_utils.exports.shards import Check, ExportShards, Survey
from rp2_utils.run.loop import JobLoop
from rp2_utils.storage.folder import Folder
from rp2_utils.work.folder import clear_work
from rp2_utils.work.staging import Staging, has_staged

# The state of some shards, and their surviving rows if any were compared.
Round = tuple[Survey, Survivors | None]
log = logging.getLogger("rp2_utils")


def across_selection(manifest: ManifestWriter, work: Folder, loop: JobLoop) -> Round:
    """Compare the rows of all shards, unless an earlier run has finished the export."""
    survey = _as_last_compared(manifest)
    if len(survey.finished) == len(survey.selection):
        return survey, None
    tell_of_first_pass(manifest.shards.reader, manifest.shards.settings.similarity, work)
    survivors = _compare(manifest.shards, survey.selection, work, loop)
    return manifest.survey(), survivors


def by_snapshot(manifest: ManifestWriter, work: Folder, loop: JobLoop) -> Iterator[Round]:
    """Compare each unfinished snapshot on its own, after a round for all the finished ones.

    A round must be written before the next is asked for, since they share the work folder.
    """
    shards = manifest.shards

    def check(survey: Survey) -> None:
        for snapshot in sorted(_unfinished_snapshots(survey)):
            if why := shards.why_redone(snapshot, survey.finished):
                _announce_redo(shards, snapshot, why, work)

    whole = _as_last_compared(manifest, check)
    left = _unfinished_snapshots(whole)
    if left:
        to_do = Selection(run for run in whole.selection.runs if Shard.at(run[0]).snapshot in left)
        tell_of_first_pass(
            replace(shards.reader, selection=to_do), shards.settings.similarity, work
        )
    if len(left) < len(shards.groups):
        yield _of_other_snapshots(shards, left), None
    # The snapshot at which a run stopped comes first, since any other would clear its work.
    order = sorted(left, key=lambda snapshot: (not has_staged(work, snapshot), snapshot))
    for snapshot in order:
        if snapshot != order[0] or not has_staged(work, snapshot):
            clear_work(work)
        survivors = _skipped_again(shards, snapshot, whole.finished, work, loop)
        if not survivors:
            _check_can_compare(shards, snapshot, "it is unfinished", work)
            survivors = _compare(shards, shards.selection_of(snapshot), work, loop)
        if 0 < len(survivors.skipped) < len(shards.selection_of(snapshot)):
            log.warning(
                "Keep snapshot %s in the source: all of it is compared again once a skipped shard, "
                "such as %s, can be read. To do without those, leave them out with --listing.",
                *(snapshot, survivors.skipped[0].tag),
            )
        yield manifest.survey(snapshot), survivors


def has_work_for_skipped(shards: ExportShards, work: Folder) -> bool:
    """Whether the snapshot whose work is in the folder has a skipped shard."""
    return any(record.error and has_staged(work, one.snapshot) for one, record in shards.records())


def _unfinished_snapshots(survey: Survey) -> set[str]:
    counts, finished = survey.selection.count_by("snapshot"), survey.finished.count_by("snapshot")
    return {snapshot for snapshot in counts if finished[snapshot] < counts[snapshot]}


def _check_can_compare(
    shards: ExportShards, snapshot: str, why: str, work: Folder, cure: str = ""
) -> None:
    notes = Fingerprints.of(shards.reader, shards.settings.similarity)
    staging = Staging(stager_of(shards.reader, notes, work))
    shards.check_can_compare(snapshot, why, lambda shard: bool(staging.usable_record(shard)), cure)


def _announce_redo(
    shards: ExportShards, snapshot: str, why: str, work: Folder, cure: str = ""
) -> None:
    """Say why a snapshot is compared again, or refuse if it cannot be."""
    _check_can_compare(shards, snapshot, why, work, cure)
    log.warning("Snapshot %s is compared again, since %s.", snapshot, why)


def _as_last_compared(manifest: ManifestWriter, check: Check | None = None) -> Survey:
    """Survey all shards. If a comparison still holds, its finished shards' records agree on it."""
    shards = manifest.shards
    skipped = defaultdict[str | None, SelectionBuilder](SelectionBuilder)
    of_finished, of_any = dict[str | None, str | None](), dict[str | None, str | None]()
    for shard, record in shards.records():
        of_any.setdefault(group := shards.group_of(shard), record.after)
        if record.is_finished:
            of_finished.setdefault(group, record.after)
        if record.error:
            skipped[group].add(shard)
    for group in shards.groups:
        inputs = of_finished.get(group) or of_any.get(group)
        shards.note_comparison(group, skipped[group].build(), inputs)
    return manifest.survey(check=check)


def _compare(shards: ExportShards, selection: Selection, work: Folder, loop: JobLoop) -> Survivors:
    shards.state.keeps_manifest = False
    survivors = _survivors_among(shards, selection, work, loop)
    group = shards.group_of(selection[0])
    shards.note_comparison(group, survivors.skipped, survivors.inputs_digest)
    return survivors


def _survivors_among(
    shards: ExportShards, selection: Selection, work: Folder, loop: JobLoop
) -> Survivors:
    reader = replace(shards.reader, selection=selection)
    return find_survivors(reader, shards.settings.similarity, work, loop)


def _skipped_again(
    shards: ExportShards, snapshot: str, finished: Selection, work: Folder, loop: JobLoop
) -> Survivors | None:
    """If a snapshot lacks only shards that were skipped, try those alone.

    While they all still fail, its comparison holds, and its other shards need not be read again.
    The result then has just their errors. None means that the snapshot must be compared.
    """
    selection = shards.selection_of(snapshot)
    left = Selection.of(shard for shard in selection if shard not in finished)
    skipped = Selection.of(shard for shard, record in shards.records(snapshot) if record.error)
    if left.runs != skipped.runs or len(left) == len(selection):
        return None
    survivors = _survivors_among(shards, left, work, loop)
    if back := next((shard for shard in left if shard not in survivors.skipped), None):
        why = f"{back.tag} was skipped and can be read now"
        _announce_redo(shards, snapshot, why, work, " Or leave that shard out, with --listing.")
        return None
    return survivors


def _of_other_snapshots(shards: ExportShards, left: set[str]) -> Survey:
    """The survey of the snapshots that are not `left`, all of whose shards are finished."""
    finished, totals = SelectionBuilder(), Totals()
    for shard, record in shards.records():
        if shard.snapshot not in left:
            finished.add(shard)
            totals.add(shard, outcome_of(record), is_new=False)
    return Survey(selection := finished.build(), selection, totals, has_stale=False)
