"""Running a finished build again: check that it is intact, and restore any file that is lost.

A finished build never changes. A file is put back only with the bytes that the manifest names.
"""

import logging
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from itertools import filterfalse
from pathlib import Path

from msgspec import structs

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.place import Place
from rp2_utils.dest.provenance import advice_on, describe, lists_of, selectors_of, source_name
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.records import load_record
from rp2_utils.dest.reuse import ShardBases, StoredFiles, can_reuse
from rp2_utils.errors import (
    AccessError,
    CorruptFileError,
    FileError,
    StorageError,
    UsageError,
    storage_errors,
)
from rp2_utils.options.parsed import Options
from rp2_utils.read.export import ExportOrigin
from rp2_utils.read.mirror import MirrorOrigin
from rp2_utils.read.origin import FROM_THE_SOURCE
from rp2_utils.read.reader import Reader
from rp2_utils.read.rows import Tally
from rp2_utils.read.selection import select
from rp2_utils.reports import BuildReport
from rp2_utils.run.loop import job_loop
from rp2_utils.steps.continuing import refuse_unidentified_steps
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.storage.fetch import put_struct
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.manifests import CARD, MANIFEST
from rp2_utils.storage.source import TOKENIZER_FOLDER, Source, Store
from rp2_utils.stored import migrations
from rp2_utils.stored.manifests import BUILD, SOURCE, BuildManifest
from rp2_utils.stored.records import FileEntry, Record
from rp2_utils.stored.settings import Settings
from rp2_utils.token_builds.budget import with_mixed_languages
from rp2_utils.token_builds.copies import with_bounds
from rp2_utils.token_builds.drawing import Drawn, draw_shards
from rp2_utils.token_builds.earlier_builds import FILES_RECORD, inputs_by_shard
from rp2_utils.token_builds.from_options import BuildSetup
from rp2_utils.token_builds.manifest import report_of, write_manifest
from rp2_utils.token_builds.split_files import scratch_for, write_copies, write_splits
from rp2_utils.version import __version__
from rp2_utils.work.folder import has_work, remove_work, work_folder, working_in
from rp2_utils.work.look import after_look

log = logging.getLogger("rp2_utils")


def run_again(place: Place, manifest: BuildManifest, options: Options) -> BuildReport:
    is_default_partition = not options.partition
    partition = options.partition or migrations.default_partition(manifest)
    store, options = place.store, replace(options, partition=partition, is_for_finished_build=True)
    record, stored = _record_of(store, manifest), StoredFiles(store)
    # A copy without `.rp2/` does not say which of the user's places it was built from.
    first = record.source if manifest.options.source == SOURCE else manifest.options.source
    is_same_source = first in (None, source_name(options))
    setup = _same_command(store, manifest, record, options, is_same_source, is_default_partition)
    work = work_folder(store, options.work_dir, BUILD)
    if source_name(options) != first:
        _refuse_other_source(store, first, record, setup.reader, source_name(options))
    lost = list(filterfalse(stored.has_intact, record.files or ()))
    if stored.new_stamps:
        record = structs.replace(record, files=stored.restamped(record.files or ()))
        with suppress(StorageError, AccessError):  # a finished build may be read-only
            put_struct(store, FILES_RECORD, record)
    dest = Destination(store)
    lacks_manifest_or_card = not (place.manifest and dest.has(CARD))
    if lost or lacks_manifest_or_card or has_work(store, work) or dest.claims():
        with RankShare().lock(store) as held, working_in(held, work) as work:
            dest = Destination(held)
            if lost:
                restored = _restore(dest, manifest, lost, setup, options, work)
                files = [restored.get(entry.path, entry) for entry in record.files or ()]
                put_struct(held, FILES_RECORD, structs.replace(record, files=files))
            if lacks_manifest_or_card:
                write_manifest(dest, setup, manifest)
            for path in dest.claims():
                dest.release(path)
            remove_work(held, work)
    Destination(store).restore_ignore_file()
    if lost:
        log.warning("Restored %d lost or damaged file(s), such as %s.", len(lost), lost[0].path)
    elif not place.manifest:
        log.warning("Restored %s/%s, which was lost or damaged.", store.label, MANIFEST)
    else:
        log.warning(
            "%s holds this build, finished and intact, so nothing is done. It takes in nothing "
            "that its source has gained since: for that, build to another DEST.",
            store.label,
        )
    if manifest.skipped:
        log.warning(
            "The shards that this build skipped stay out, even if they can be read again. "
            "To include them, build to another DEST."
        )
    return report_of(store, manifest, record)


def record_for(drawn: list[Drawn], files: list[FileEntry], source: Source, tally: Tally) -> Record:
    """What a build that has just finished saves as FILES_RECORD."""
    inputs = {path: found for one in drawn for path, found in (one.record.inputs or {}).items()}
    return Record(
        files,
        source=source.label,
        inputs=inputs,
        tally=tally.to_counts(),
        edition=migrations.EDITION,
    )


def _record_of(store: Store, manifest: BuildManifest) -> Record:
    """The stored record, listing the manifest's files, each with any stamp recorded for it."""
    record = load_record(store, FILES_RECORD)
    stamps = {(entry.path, entry.sha256): entry.stamp for entry in record.files or ()}
    # In a folder, a file with no recorded stamp gets one that never matches, so it is read and
    # checked. In a bucket, only its size is checked.
    unknown = -1 if isinstance(store, Folder) else None
    files = [
        FileEntry(**structs.asdict(one), stamp=stamps.get((one.path, one.sha256), unknown))
        for one in manifest.all_files
    ]
    return structs.replace(record, files=files)


def _refuse_other_source(
    store: Store, first: str | None, record: Record, reader: Reader, label: str
) -> None:
    """Refuse the reader's source, unless it is a true copy of the one that the build used."""
    if record.inputs is None:
        log.warning(
            "%s was built from %s, which cannot be compared with %s.",
            *(store.label, first or "a source that it does not name", label),
        )
        return
    bases = ShardBases(reader)
    for shard, made_from in inputs_by_shard(record).items():
        if not can_reuse(made_from, bases.of(shard), None):
            raise UsageError(
                f"{store.label} holds a finished build from {first}, and {label} does not have the "
                f"same files of {shard.tag}. Give that source, or another DEST."
            )


def _same_command(
    store: Store,
    manifest: BuildManifest,
    record: Record,
    options: Options,
    is_same_source: bool,
    is_default_partition: bool,
) -> BuildSetup:
    """The build's setup, after refusing options that would give another build.

    The source is opened only if the options name another source or other shards.
    """
    stand_in = _stand_in(manifest, with_mixed_languages(options)) if is_same_source else None
    setup, shortfalls = _set_up(manifest, options, stand_in)
    then, now = manifest.settings, setup.settings
    shortfalls |= migrations.superseded_in_build(
        manifest, describe(setup.reader, now), lists_of(setup.reader), record.edition
    )
    ignored = (*shortfalls, *(FROM_THE_SOURCE if stand_in else ()))
    if changed := [name for name in then.differences(now) if name not in ignored]:
        raise UsageError(
            f"{store.label} holds a finished build that differs in {' and '.join(changed)}. "
            f"Give another DEST, or the options that its {MANIFEST} and {CARD} record."
            + advice_on(changed, then, now, setup.reader)
        )
    takes_copies = bool((exclusion := exclusion_in(setup.reader.steps)) and exclusion.takes_copies)
    others = migrations.shortfalls_of_build(
        manifest, record.edition, takes_copies, is_default_partition
    )
    if shortfalls or others:
        log.warning("%s", migrations.warning_of_build(store.label, [*shortfalls.values(), *others]))
    refuse_unidentified_steps(setup.reader, f"the build in {store.label}")
    return setup


def _set_up(
    manifest: BuildManifest, options: Options, stand_in: Reader | None
) -> tuple[BuildSetup, dict[str, str]]:
    """The setup and, if the test sets cannot be compared with the build's, a sentence on that."""
    given, doubt = options.decontaminate, None
    if given and manifest.departures:
        from rp2_utils.test_sets.files import files_found_by

        names = {
            path.name for one in given for path in ([one] if one.is_file() else files_found_by(one))
        }
        doubt = migrations.unread_test_sets(manifest, all(map(os.path.isfile, given)), names)
    if not doubt:
        return BuildSetup.of(options, manifest, stand_in), {}
    with suppress(UsageError):
        setup = BuildSetup.of(options, manifest, stand_in)
        if setup.settings.decontaminate == manifest.settings.decontaminate:
            return setup, {}
    without = replace(options, decontaminate=(), decontaminate_fields=())
    return BuildSetup.of(without, manifest, stand_in), {Settings.decontaminate: doubt}


def _stand_in(manifest: BuildManifest, options: Options) -> Reader | None:
    """A reader made from the manifest alone, so that checking a build reads no source.

    None if the options name other shards.
    """
    default = "all" if manifest.parent else "head_middle"
    options = replace(options, partition=options.partition or default)
    if selectors_of(options).differences(manifest.options):
        return None
    # The listing itself may have been edited.
    if options.listing and select(options, None).digest() != manifest.settings.shards:
        return None
    nothing = Folder(source_name(options), 0.0, 0.0, Path(os.devnull))
    tags = [*manifest.used_shards, *(one.shard for one in manifest.skipped)]
    selection = Selection.of(filter(None, map(Shard.named, tags)))
    if manifest.parent:
        origin = ExportOrigin.as_described(nothing, manifest, options.compute)
        return Reader(options, origin, selection)
    return Reader(options, MirrorOrigin.open(nothing, options), selection)


def _restore(
    dest: Destination,
    manifest: BuildManifest,
    lost: list[FileEntry],
    setup: BuildSetup,
    options: Options,
    work: Folder,
) -> dict[str, FileEntry]:
    """Make the files again in the work folder, and move them to DEST only if all are right."""
    for entry in lost:
        dest.check_no_link(entry.path)
    made = replace(work, label=str(work.root / "restored"), root=work.root / "restored")
    shutil.rmtree(made.root, ignore_errors=True)
    with storage_errors(made.root):
        (made.root / made.temporary).mkdir(parents=True)
    try:
        paths, into = {entry.path for entry in lost}, Destination(made)
        copies = {path: data for path, data in setup.tokenizer_copies().items() if path in paths}
        entries = write_copies(copies, into)
        if any(not path.startswith(f"{TOKENIZER_FOLDER}/") for path in paths):
            entries += _made_again(manifest, paths, options, work, into)
    except (FileError, UsageError) as error:
        cause = f"{error.path}: {error.cause}" if isinstance(error, FileError) else error
        raise _cannot_restore(dest.store, lost[0], f"Reading the source failed: {cause}") from None
    checksums = {entry.path: entry.sha256 for entry in entries}
    for entry in lost:
        if checksums.get(entry.path) != entry.sha256:
            remove_work(dest.store, work)
            cause = (
                "The source, the index of missing files, the tokenizer, rp2_utils or a library has "
                "changed since, or the build has the random ids of BPE dropout."
            )
            if manifest.lineage and (then := manifest.lineage[-1].version) not in (
                None,
                __version__,
            ):
                cause += f" It was made by rp2_utils {then}, so run the command with that version."
            raise _cannot_restore(dest.store, entry, f"It comes out with other bytes. {cause}")
    files = {}
    for entry in lost:
        with (
            made.open_in_place(entry.path) as source,
            scratch_for(dest.store, work) as file,
            storage_errors(f"{dest.store.label}/{entry.path}"),
        ):
            shutil.copyfileobj(source, file)
            dest.claim(entry.path)
            files[entry.path] = dest.write(entry.path, file, entry.rows)
    return files


def _made_again(
    manifest: BuildManifest, paths: set[str], options: Options, work: Folder, into: Destination
) -> list[FileEntry]:
    """Make these files of the splits again, from the shards that the build used."""
    setup = BuildSetup.of(replace(options, on_error="raise", accepted=()), manifest)
    setup.reader.origin.refuse_lacking(setup.reader.wanted())
    used = list(filter(None, map(Shard.named, manifest.used_shards)))
    quotas = [quota.drawing_only(used) for quota in setup.quotas]
    setup = replace(setup, quotas=quotas)
    with job_loop(options.running) as loop:
        loop.check_workers_see(setup.reader.source, into.store, work)
        # With a budget, URLs are looked for in no more of a mirror than the build has read.
        has_budget, is_pool = options.tokens or options.rows, manifest.parent
        within = Selection.of(used) if has_budget and not is_pool else None
        reader = after_look(setup.reader, loop, within=within, may_skip=True)
        setup = replace(setup, reader=with_bounds(reader, manifest.copy_bounds))
        drawn = draw_shards(setup, work, loop)
        return write_splits(setup, drawn, work, loop, into, only=paths)


def _cannot_restore(store: Store, entry: FileEntry, cause: str) -> CorruptFileError:
    return CorruptFileError.about(
        f"{store.label}/{entry.path}",
        f"lost or damaged, and it cannot be made again with the bytes that {MANIFEST} names. "
        f"{cause} The build is left as it was. Bring back the file or the source as it was, or "
        "build to another DEST.",
    )
