"""`rp2 build`: draw shards until the budget is met, shuffle their rows, and write the splits."""

import logging
import re
from collections.abc import Iterator

from rp2_utils.errors import UsageError
from rp2_utils.options.parsed import Options
from rp2_utils.reports import BuildReport
from rp2_utils.run.destination import Destination, check_seen, refuse_mirror
from rp2_utils.run.loop import job_loop
from rp2_utils.run.provenance import with_recorded_partition
from rp2_utils.run.ranks import RankShare
from rp2_utils.run.work_folder import remove_work, work_folder, working_in
from rp2_utils.steps.validation import TRAIN, VALIDATION
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.locate import store_at
from rp2_utils.storage.manifests import BUILD
from rp2_utils.storage.source import BUILD_FOLDERS, Store
from rp2_utils.token_builds.drawing import Drawn, draw_shards
from rp2_utils.token_builds.finished import FILES_RECORD, record_for, run_again
from rp2_utils.token_builds.manifest import (
    Manifest,
    earlier_manifest,
    finished_manifest,
    report_of,
    unfinished_manifest,
    write_manifest,
)
from rp2_utils.token_builds.setup import BuildSetup
from rp2_utils.token_builds.split_files import paths_of, write_splits

# The files that an unfinished build owns if its DEST has no claims. A new format always has claims,
# so it does not belong here.
_NUMBERED_FILE = re.compile(
    r"(train|validation)/\d{5,}\.(bin|idx|ds|ds\.index|ds\.metadata|parquet|jsonl\.gz)"
    r"|ids/(train|validation)/\d{5,}\.parquet"
)

log = logging.getLogger("rp2_utils")


def build(dest: object, options: Options) -> BuildReport:
    store = store_at(dest, options)
    refuse_mirror(store)
    earlier = earlier_manifest(store)
    options = with_recorded_partition(options, earlier)
    if earlier.get("complete"):
        return run_again(store, earlier, options)
    setup = BuildSetup.of(options, earlier.get("settings", {}))
    setup.reader.announce()
    setup.warn_of_shortfalls()
    # The work folder does not depend on the budget or mix, so a run with new ones reuses its
    # shards.
    work = work_folder(store, options.work_dir, BUILD)
    with RankShare().lock(store) as held, working_in(held, work) as work:
        # Another run may have finished before we had the lock.
        if not (earlier := earlier_manifest(held)).get("complete"):
            manifest = _run(setup, Destination(held), work, earlier)
            remove_work(held, work)
            return report_of(held, manifest)
    return run_again(store, earlier, options)


def _run(setup: BuildSetup, dest: Destination, work: Folder, earlier: Manifest) -> Manifest:
    """Make the build, while holding the locks on DEST and the work folder. Returns its manifest."""
    store, options = dest.store, setup.reader.options
    dest.check_manifest_and_card()
    dest.start_claims(_numbered_files(store) if earlier else ())
    for path in paths_of(setup.writer, TRAIN, 0):
        dest.check_free(path)
    if not earlier:
        write_manifest(dest, setup, unfinished_manifest(setup))
    with job_loop(options) as loop:
        loop.check_workers_see(setup.reader.source, store, work)
        drawn = draw_shards(setup, work, loop)
        _check_rows(drawn, options)

        def before_writing(paths: list[str]) -> None:
            # A bucket has no lock, so a run on another machine may have finished meanwhile.
            if earlier_manifest(store).get("complete"):
                raise UsageError(f"another run has finished {store.label}. Run the same command.")
            for path in paths:
                dest.check_free(path)
            for path in dest.claims():
                dest.check_no_link(path)
            write_manifest(dest, setup, unfinished_manifest(setup))

        files = write_splits(setup, drawn, work, loop, dest, before_writing)
    written = {entry.path for entry in files}
    for path in set(dest.claims()) - written:  # from an unfinished run with other options
        dest.remove(path)
        dest.remove_empty_folders(path)
    check_seen(files, store)
    record_for(drawn, files, setup.reader.source).save(store, FILES_RECORD)
    write_manifest(dest, setup, manifest := finished_manifest(setup, drawn, files))
    for path in written:
        dest.release(path)
    return manifest


def _numbered_files(store: Store) -> Iterator[str]:
    paths = (path for name in BUILD_FOLDERS for path in store.walk(name))
    return filter(_NUMBERED_FILE.fullmatch, paths)


def _check_rows(drawn: list[Drawn], options: Options) -> None:
    """Refuse an empty train split, and warn of an empty validation split."""
    if not any(one.sizes[TRAIN]["rows"] for one in drawn):
        raise UsageError(
            "no row is left for the train split: every document was dropped, skipped or held "
            "out. Loosen the filter or select more shards; `rp2 stats` shows what each rule drops."
        )
    if options.validation and not any(one.sizes[VALIDATION]["rows"] for one in drawn):
        log.warning("No document was held out, so there is no validation split. Raise validation.")
