"""`rp2 build`: draw shards until the budget is met, shuffle their rows, and write the splits."""

import logging
from dataclasses import replace

from rp2_utils.dest.destination import Destination, check_seen
from rp2_utils.dest.lineage import Lineage
from rp2_utils.dest.place import open_place
from rp2_utils.dest.ranks import RankShare
from rp2_utils.errors import UsageError
from rp2_utils.options.flags import words_of
from rp2_utils.options.parsed import Options
from rp2_utils.reports import BuildReport
from rp2_utils.run.loop import job_loop
from rp2_utils.steps.validation import VALIDATION
from rp2_utils.storage.fetch import put_struct
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import store_at
from rp2_utils.storage.source import BUILD_FOLDERS, TOKENIZER_FOLDER
from rp2_utils.stored.manifests import BUILD
from rp2_utils.stored.migrations import claims_of_build
from rp2_utils.stored.records import Size
from rp2_utils.stored.settings import Settings
from rp2_utils.timing import timed
from rp2_utils.token_builds.copies import with_bounds
from rp2_utils.token_builds.drawing import Drawn, draw_shards, what_was_left_out
from rp2_utils.token_builds.earlier_builds import FILES_RECORD
from rp2_utils.token_builds.file_sizes import default_file_size
from rp2_utils.token_builds.finished import record_for, run_again
from rp2_utils.token_builds.forecast import tell_of_tokenising
from rp2_utils.token_builds.formats import LLMC
from rp2_utils.token_builds.from_options import BuildSetup
from rp2_utils.token_builds.llmc_limits import advise_on_splits
from rp2_utils.token_builds.manifest import (
    finished_manifest,
    report_of,
    totals_of,
    unfinished_manifest,
    write_manifest,
)
from rp2_utils.token_builds.quantiles import bounds_of
from rp2_utils.token_builds.split_files import bytes_on_disk, paths_of, write_copies, write_splits
from rp2_utils.work.folder import remove_work, work_folder, working_in
from rp2_utils.work.look import after_look, refuse_urls

log = logging.getLogger("rp2_utils")


@timed
def build(dest: object, options: Options) -> BuildReport:
    store = store_at(dest, options.network)
    place = open_place(store)
    if (earlier := place.for_build()) and earlier.complete:
        return run_again(place, earlier, options)
    setup = BuildSetup.of(options, earlier).without_used_up_shards()
    if options.tokens or options.rows:
        refuse_urls(setup.reader, "A build with a budget")
    setup.reader.announce()
    setup.warn_of_shortfalls()
    # The work folder does not depend on the budget or mix, so a run with new ones reuses its
    # shards.
    work = work_folder(store, options.work_dir, BUILD)
    with RankShare().lock(store) as held, working_in(held, work) as work:
        # Another run may have finished before we had the lock.
        place = open_place(held)
        if not ((earlier := place.for_build()) and earlier.complete):
            report = _run(setup, Destination(held), work, is_begun=bool(earlier))
            remove_work(held, work)
            return report
    return run_again(replace(place, store=store), earlier, options)


def _run(setup: BuildSetup, dest: Destination, work: Folder, is_begun: bool) -> BuildReport:
    """Make the build, while holding the locks on DEST and the work folder."""
    store, options = dest.store, setup.reader.options
    dest.check_manifest_and_card()
    present = (path for name in BUILD_FOLDERS if is_begun for path in store.walk(name))
    dest.start_claims(claims_of_build(present))
    for path in paths_of(setup.writer, options.split, 0):
        dest.check_free(path)
    copies = _tokenizer_copies(setup, dest)
    lineage = setup.lineage()
    if not is_begun:
        write_manifest(dest, setup, unfinished_manifest(setup, lineage))
    tell_of_tokenising(setup, work)
    with job_loop(options.running) as loop:
        loop.check_workers_see(setup.reader.source, store, work)
        reader = after_look(setup.reader, loop, store)
        bounds = bounds_of(reader, work, loop)
        setup = replace(setup, reader=with_bounds(reader, bounds))
        drawn = draw_shards(setup, work, loop)
        _check_rows(drawn, setup)
        setup, lineage = _with_file_size(setup, lineage, drawn)

        def before_writing(paths: list[str]) -> None:
            # A bucket has no lock, so a run on another machine may have finished meanwhile.
            if open_place(store).is_finished:
                raise UsageError(f"another run has finished {store.label}. Run the same command.")
            for path in paths:
                dest.check_free(path)
            for path in dest.claims():
                dest.check_no_link(path)
            write_manifest(dest, setup, unfinished_manifest(setup, lineage))

        files = write_splits(setup, drawn, work, loop, dest, before_writing)
    files += write_copies(copies, dest)
    written = {entry.path for entry in files}
    for path in set(dest.claims()) - written:  # from an unfinished run with other options
        dest.remove(path)
        dest.remove_empty_folders(path)
    check_seen(files, store)
    totals = totals_of(drawn)
    record = record_for(drawn, files, setup.reader.source, totals.tally)
    put_struct(store, FILES_RECORD, record)
    manifest = finished_manifest(setup, lineage, drawn, totals, files, bounds)
    write_manifest(dest, setup, manifest)
    for path in written:
        dest.release(path)
    return report_of(store, manifest, record)


def _with_file_size(
    setup: BuildSetup, lineage: Lineage, drawn: list[Drawn]
) -> tuple[BuildSetup, Lineage]:
    """Settle the files' size, now that the build's is known. The command names any other one."""
    format = setup.settings.format
    size = sum((one.sizes[split] for one in drawn for split in setup.splits), Size())
    default = default_file_size(format, bytes_on_disk(format, size))
    if (file_size := setup.settings.file_size or default) != default:
        lineage = replace(lineage, command=[*lineage.command, *words_of("file_size", file_size)])
    return replace(setup, settings=setup.settings | Settings.of(file_size=file_size)), lineage


def _tokenizer_copies(setup: BuildSetup, dest: Destination) -> dict[str, bytes]:
    """The tokenizer's files to write, unless DEST has something of the user's in their place."""
    copies = setup.tokenizer_copies()
    try:
        for path in copies:
            dest.check_free(path)
    except UsageError:
        log.warning(
            "%s/%s is not this build's, so it is left alone, and the build keeps no copy of its "
            "tokenizer.",
            *(dest.store.label, TOKENIZER_FOLDER),
        )
        return {}
    return copies


def _check_rows(drawn: list[Drawn], setup: BuildSetup) -> None:
    """Refuse if the split with the budget is empty, and warn of an empty validation split."""
    options = setup.reader.options
    if not any(one.sizes[options.split].rows for one in drawn):
        raise UsageError(
            f"no row is left for the {options.split} split: every document was dropped, skipped or "
            f"in the other split.{what_was_left_out(drawn, setup.quotas)} Drop fewer, or select "
            "more shards." + (" In copies, a FROM without % is a value." if options.copies else "")
        )
    if options.validation and not any(one.sizes[VALIDATION].rows for one in drawn):
        log.warning(
            "No document was held out, so there is no validation split. Build into another DEST "
            "with a larger share."
        )
    if options.format == LLMC:
        advise_on_splits(
            {split: sum(one.sizes[split].tokens for one in drawn) for split in setup.splits}
        )
