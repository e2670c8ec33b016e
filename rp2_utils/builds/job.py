"""`rp2 build`: draw shards until the budget is met, shuffle their rows, and write the splits."""

import json
import logging
import shutil
from typing import Any

from rp2_utils.builds import records
from rp2_utils.builds.card import card_of
from rp2_utils.builds.drawing import Drawing, Drawn
from rp2_utils.builds.setup import OWN_SETTINGS, BuildSetup
from rp2_utils.builds.split_files import Output
from rp2_utils.builds.staging import Stager
from rp2_utils.corpus.shard import LANGUAGES
from rp2_utils.corpus.versions import digest_of
from rp2_utils.errors import UsageError
from rp2_utils.filters.recipe import OVER_BUDGET
from rp2_utils.options.parsed import Options
from rp2_utils.reports import BuildReport
from rp2_utils.request.freshness import FileEntry, Receipt
from rp2_utils.request.provenance import provenance_of
from rp2_utils.run.locks import holding
from rp2_utils.run.loop import job_loop
from rp2_utils.run.ranks import RankShare
from rp2_utils.run.staged import outcome_in
from rp2_utils.run.stages import Stages
from rp2_utils.run.totals import Totals
from rp2_utils.run.work_folder import spare_bytes, work_folder
from rp2_utils.steps.validation import TRAIN, VALIDATION
from rp2_utils.transfer.fetch import put_bytes
from rp2_utils.transfer.folder import Folder
from rp2_utils.transfer.locate import store_at
from rp2_utils.transfer.manifests import BUILD, BUILD_FOLDERS, CARD, FORMAT_VERSION, MANIFEST
from rp2_utils.transfer.source import Store

# S3 takes 5 GB in one request, and a file may turn out larger than was aimed at.
_MOST_BUCKET_FILE_BYTES = 3 * 10**9
log = logging.getLogger("rp2_utils")


def build(dest: object, options: Options) -> BuildReport:
    setup, store = BuildSetup.of(options), store_at(dest, options)
    if not isinstance(store, Folder) and options.file_size > _MOST_BUCKET_FILE_BYTES:
        raise UsageError("file_size: a file in a bucket may be up to 3GB. Give a smaller size.")
    setup.request.announce()
    with RankShare().claim(store) as store:
        finished = records.earlier_manifest(store, setup.settings)
        receipt = records.read_receipt(store)
        if finished and records.is_up_to_date(store, setup.request, receipt):
            return records.report_of(store, finished)
        setup.warn_of_shortfalls()
        skips = {tag: one for tag, one in receipt["shards"].items() if one["error"]}
        # The folder is the same for any budget or mix, so that a corrected one reuses it.
        with holding(work_folder(store, options.work_dir, BUILD), "run") as work:
            _write_manifest(store, _head(setup, is_complete=False))
            store.delete(CARD)
            report = _run(setup, store, work, skips)
            shutil.rmtree(work.root, ignore_errors=True)
    return report


def _run(setup: BuildSetup, store: Store, work: Folder, skips: dict[str, Receipt]) -> BuildReport:
    request, options = setup.request, setup.request.options
    id_type = setup.tokenize.tokenizer.dtype if setup.tokenize else None
    output = Output(store, setup.writer, setup.schema, options, id_type)
    splits = [TRAIN, VALIDATION] if options.validation else [TRAIN]
    with job_loop(options) as loop:
        stager = Stager(request.reader, work, output.work_compression)
        unit = "tokens" if setup.tokenize and not options.rows else "rows"
        drawn = Drawing(request, stager, setup.quotas).run(loop, unit, skips)
        _check_rows(drawn, options)
        inputs = [[one.receipt["files"], one.highest_draw] for one in drawn]
        history = [digest_of([setup.settings, spare_bytes(options), inputs])]
        stages = Stages(work, "build", loop, history)
        files = [entry for split in splits for entry in output.write_split(split, drawn, stages)]
    written = {entry["path"] for entry in files}
    for path in [path for folder in BUILD_FOLDERS for path in store.walk(folder)]:
        if path not in written:  # from an unfinished run with other options
            store.delete(path)
    manifest = _head(setup, is_complete=True) | _results(drawn, splits, files, bool(setup.tokenize))
    records.write_receipt(store, {one.shard.tag: one.receipt for one in drawn}, files)
    put_bytes(store, CARD, card_of(manifest, setup.writer, setup.schema).encode())
    _write_manifest(store, manifest)
    return records.report_of(store, manifest)


def _check_rows(drawn: list[Drawn], options: Options) -> None:
    if not any(one.sizes[TRAIN]["rows"] for one in drawn):
        raise UsageError(
            "no row is left for the train split: every document was dropped, skipped or held "
            "out. Loosen the filter or select more shards; `rp2 stats` shows what each rule drops."
        )
    if options.validation and not any(one.sizes[VALIDATION]["rows"] for one in drawn):
        log.warning("No document was held out, so there is no validation split. Raise validation.")


def _head(setup: BuildSetup, is_complete: bool) -> dict[str, Any]:
    head = {
        "format_version": FORMAT_VERSION,
        "kind": BUILD,
        "complete": is_complete,
        "tokenizer": None,
        **provenance_of(setup.request, setup.settings, ("validation", *OWN_SETTINGS)),
    }
    head["options"]["mix"] = [f"{name}={share:g}" for name, share in setup.settings["mix"]]
    return head


def _results(
    drawn: list[Drawn], splits: list[str], files: list[FileEntry], has_tokens: bool
) -> dict[str, Any]:
    totals = Totals()
    for one in drawn:
        outcome = outcome_in(one.receipt)
        used = sum(size["rows"] for size in one.sizes.values())
        outcome.tally.dropped[OVER_BUDGET] += outcome.tally.rows_kept - used
        totals.add(one.shard, outcome)
    totals.finish()
    languages = [name for name in LANGUAGES if any(one.shard.language == name for one in drawn)]

    def by_split_and_language(unit: str) -> dict[str, dict[str, int]]:
        return {
            split: {
                name: sum(one.sizes[split][unit] for one in drawn if one.shard.language == name)
                for name in languages
            }
            for split in splits
        }

    errors = {one.shard.tag: outcome_in(one.receipt).error for one in drawn}
    return {
        "shards": {"used": len(drawn) - len(totals.failed), "skipped": len(totals.failed)},
        "rows": by_split_and_language("rows"),
        "tokens": by_split_and_language("tokens") if has_tokens else {},
        **totals.tally.to_json(),
        "used_shards": [tag for tag, error in errors.items() if not error],
        "skipped": [
            {"shard": tag, "path": error.path, "error": str(error)}
            for tag, error in errors.items()
            if error
        ],
        "files": [{key: one[key] for key in ("path", "rows", "bytes", "sha256")} for one in files],
    }


def _write_manifest(store: Store, manifest: dict[str, Any]) -> None:
    put_bytes(store, MANIFEST, json.dumps(manifest, indent=1).encode() + b"\n")
