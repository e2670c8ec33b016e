"""Running a finished build again: check that it is intact, and restore any file that is lost.

A finished build never changes. A file is put back only with the bytes that the manifest names.
"""

import json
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
from rp2_utils.dest.corrections import (
    EDITION,
    earlier_bound_advice,
    has_earlier_bound,
    left_copies_in,
)
from rp2_utils.dest.destination import Destination
from rp2_utils.dest.provenance import differing_options, selectors_of, source_name, step_advice
from rp2_utils.dest.ranks import RankShare
from rp2_utils.dest.records import FileEntry, Record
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
from rp2_utils.steps.decontaminate import with_recorded_test_sets
from rp2_utils.steps.exclude import exclusion_in
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.manifests import BUILD, CARD, MANIFEST
from rp2_utils.storage.source import TOKENIZER_FOLDER, Source, Store
from rp2_utils.token_builds.budget import with_mixed_languages
from rp2_utils.token_builds.drawing import Drawn, draw_shards
from rp2_utils.token_builds.earlier_builds import FILES_RECORD, inputs_by_shard
from rp2_utils.token_builds.from_options import BuildSetup
from rp2_utils.token_builds.manifest import Manifest, card_of, files_in, report_of
from rp2_utils.token_builds.split_files import write_copies, write_splits
from rp2_utils.work.folder import has_work, remove_work, work_folder, working_in
from rp2_utils.work.look import after_look

log = logging.getLogger("rp2_utils")


def run_again(store: Store, manifest: Manifest, options: Options) -> BuildReport:
    options = with_recorded_test_sets(options, manifest)
    record, stored = _record_of(store, manifest), StoredFiles(store)
    setup = _same_command(store, manifest, record, options)
    work = work_folder(store, options.work_dir, BUILD)
    if source_name(options) != manifest["options"]["source"]:
        _refuse_other_source(store, manifest, record, setup.reader)
    lost = list(filterfalse(stored.has_intact, record.files or ()))
    if stored.new_stamps:
        record = structs.replace(record, files=stored.restamped(record.files or ()))
        with suppress(StorageError, AccessError):  # a finished build may be read-only
            record.save(store, FILES_RECORD)
    dest = Destination(store)
    if lost or has_work(store, work) or dest.claims() or not dest.has(CARD):
        with RankShare().lock(store) as held, working_in(held, work) as work:
            dest = Destination(held)
            if lost:
                restored = _restore(dest, manifest, lost, setup, options, work)
                files = [restored.get(entry.path, entry) for entry in record.files or ()]
                structs.replace(record, files=files).save(held, FILES_RECORD)
            if not dest.has(CARD):
                dest.write_card(card_of(manifest, setup.writer, setup.schema))
            for path in dest.claims():
                dest.release(path)
            remove_work(held, work)
    if lost:
        log.warning("Restored %d lost or damaged file(s), such as %s.", len(lost), lost[0].path)
    else:
        log.warning("%s holds this build, finished and intact, so nothing is done.", store.label)
    if manifest["skipped"]:
        log.warning(
            "The shards that this build skipped stay out, even if they can be read again. "
            "To include them, build to another DEST."
        )
    return report_of(store, manifest, record)


def record_for(drawn: list[Drawn], files: list[FileEntry], source: Source, tally: Tally) -> Record:
    """What a build that has just finished saves as FILES_RECORD."""
    inputs = {path: found for one in drawn for path, found in (one.record.inputs or {}).items()}
    return Record(files, source=source.label, inputs=inputs, tally=tally.to_json(), edition=EDITION)


def _record_of(store: Store, manifest: Manifest) -> Record:
    """The stored record, listing the manifest's files, each with any stamp recorded for it."""
    record = Record.load(store, FILES_RECORD)
    stamps = {(entry.path, entry.sha256): entry.stamp for entry in record.files or ()}
    # In a folder, a file with no recorded stamp gets one that never matches, so it is read and
    # checked. In a bucket, only its size is checked.
    unknown = -1 if isinstance(store, Folder) else None
    files = [
        FileEntry(**one, stamp=stamps.get((one["path"], one["sha256"]), unknown))
        for one in files_in(manifest)
    ]
    return structs.replace(record, files=files)


def _refuse_other_source(store: Store, manifest: Manifest, record: Record, reader: Reader) -> None:
    """Refuse the reader's source, unless it is a true copy of the one that the build used."""
    first, label = manifest["options"]["source"], reader.source.label
    if record.inputs is None:
        log.warning(
            "%s was built from %s, which cannot be compared with %s.", store.label, first, label
        )
        return
    bases = ShardBases(reader)
    for shard, made_from in inputs_by_shard(record).items():
        if not can_reuse(made_from, bases.of(shard), None):
            raise UsageError(
                f"{store.label} holds a finished build from {first}, and {label} does not have the "
                f"same files of {shard.tag}. Give that source, or another DEST."
            )


def _same_command(store: Store, manifest: Manifest, record: Record, options: Options) -> BuildSetup:
    """The build's setup, after refusing options that would give another build.

    The source is opened only if the options name another source or other shards.
    """
    recorded, stand_in = manifest["settings"], _stand_in(manifest, with_mixed_languages(options))
    setup = BuildSetup.of(options, manifest, stand_in).as_finished(manifest)
    changed = differing_options(recorded, json.loads(json.dumps(setup.settings)))
    advice = ""
    if "filter" in changed and has_earlier_bound(recorded["filter"], setup.reader):
        advice = earlier_bound_advice(setup.reader)
        if record.edition < EDITION and options.filter == manifest["options"]["filter"]:
            changed.remove("filter")  # it is the same command
    if changed := [name for name in changed if not (stand_in and name in FROM_THE_SOURCE)]:
        raise UsageError(
            f"{store.label} holds a finished build that differs in {' and '.join(changed)}. "
            f"Use the options in its {MANIFEST}, or give another DEST."
            + step_advice(changed, recorded, setup.reader)
            + (advice if "filter" in changed else "")
        )
    if advice:
        log.warning("%s keeps the filter that it was built with.%s", store.label, advice)
    if record.tally and left_copies_in(record.edition, exclusion_in(setup.reader.steps)):
        log.warning(
            "%s was built when exclude left the copies of a text in, and matched fewer addresses. "
            "To apply the exclusion in full, build to another DEST.",
            store.label,
        )
    setup.reader.warn_of_outdated_steps()
    if setup.reader.unidentified_steps:
        raise setup.reader.refusal_to_reuse(f"the build in {store.label}")
    return setup


def _stand_in(manifest: Manifest, options: Options) -> Reader | None:
    """A reader made from the manifest alone, so that checking a build reads no source.

    None if the options name another source or other shards.
    """
    recorded, parent = manifest["options"], manifest.get("parent")
    options = replace(options, partition=options.partition or ("all" if parent else "head_middle"))
    typed = json.loads(json.dumps(selectors_of(options))) | {"source": source_name(options)}
    if any(recorded[name] != value for name, value in typed.items()):
        return None
    # The listing itself may have been edited.
    if options.listing and select(options, None).digest() != manifest["settings"]["shards"]:
        return None
    nothing = Folder(recorded["source"], 0.0, 0.0, Path(os.devnull))
    tags = [*manifest["used_shards"], *(one["shard"] for one in manifest["skipped"])]
    selection = Selection.of(filter(None, map(Shard.named, tags)))
    if parent:
        return Reader(options, ExportOrigin.as_described(nothing, manifest, options), selection)
    return Reader(options, MirrorOrigin.open(nothing, options), selection)


def _restore(
    dest: Destination,
    manifest: Manifest,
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
            raise _cannot_restore(dest.store, entry, f"It comes out with other bytes. {cause}")
    files = {}
    for entry in lost:
        with (
            made.open_in_place(entry.path) as source,
            dest.store.scratch() as file,
            storage_errors(f"{dest.store.label}/{entry.path}"),
        ):
            shutil.copyfileobj(source, file)
            dest.claim(entry.path)
            files[entry.path] = dest.write(entry.path, file, entry.rows)
    return files


def _made_again(
    manifest: Manifest, paths: set[str], options: Options, work: Folder, into: Destination
) -> list[FileEntry]:
    """Make these files of the splits again, from the shards that the build used."""
    setup = BuildSetup.of(replace(options, on_error="raise", accepted=()), manifest)
    setup.reader.origin.refuse_lacking(setup.reader)
    used = list(filter(None, map(Shard.named, manifest["used_shards"])))
    quotas = [quota.drawing_only(used) for quota in setup.quotas]
    setup = replace(setup.as_finished(manifest), quotas=quotas)
    with job_loop(options) as loop:
        loop.check_workers_see(setup.reader.source, into.store, work)
        # With a budget, URLs are looked for in no more of a mirror than the build has read.
        has_budget, is_pool = options.tokens or options.rows, "parent" in manifest
        within = Selection.of(used) if has_budget and not is_pool else None
        reader = after_look(setup.reader, loop, within=within, may_skip=True)
        setup = replace(setup, reader=reader)
        drawn = draw_shards(setup, work, loop)
        return write_splits(setup, drawn, work, loop, into, only=paths)


def _cannot_restore(store: Store, entry: FileEntry, cause: str) -> CorruptFileError:
    return CorruptFileError.about(
        f"{store.label}/{entry.path}",
        f"lost or damaged, and it cannot be made again with the bytes that {MANIFEST} names. "
        f"{cause} The build is left as it was. Bring back the file or the source as it was, or "
        "build to another DEST.",
    )
