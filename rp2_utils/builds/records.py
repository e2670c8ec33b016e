"""A build's manifest and receipt, and what they say about running it again."""

import json
from contextlib import suppress
from typing import Any

from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.versions import check_version, load_versioned
from rp2_utils.errors import UsageError
from rp2_utils.read.tally import Tally
from rp2_utils.reports import BuildReport, Failure
from rp2_utils.request.differences import differing_options
from rp2_utils.request.freshness import FileEntry, Freshness, Receipt, are_intact
from rp2_utils.request.request import Request
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.manifests import (
    BUILD,
    BUILD_FOLDERS,
    CARD,
    EXPORT_SETTINGS,
    FORMAT_VERSION,
    MANIFEST,
)
from rp2_utils.transfer.source import Store

_RECEIPT = f"{RECORDS}/build.json"


def earlier_manifest(store: Store, settings: dict[str, Any]) -> dict[str, Any]:
    """That of the same build, if the store has it finished. Refuses a store with anything else."""
    taken = [name for name in (MANIFEST, CARD, EXPORT_SETTINGS) if store.holds(name)]
    taken += [f"{name}/" for name in BUILD_FOLDERS if any(store.walk(name))]
    manifest: Any = {}
    if MANIFEST in taken and EXPORT_SETTINGS not in taken:
        with suppress(ValueError):
            manifest = json.loads(fetch_bytes(store, MANIFEST))
    if not isinstance(manifest, dict) or manifest.get("kind") != BUILD:
        if taken:
            raise UsageError(f"{store.label} holds {taken[0]} but no build. Give an empty folder.")
        return {}
    manifest = check_version(manifest, FORMAT_VERSION, f"{store.label}/{MANIFEST}")
    changed = differing_options(manifest["settings"], json.loads(json.dumps(settings)))
    if changed and manifest["complete"]:
        raise UsageError(
            f"{store.label} holds a finished build that differs in {' and '.join(changed)}. "
            f"Use the options in its {MANIFEST}, or give another DEST."
        )
    return manifest if manifest["complete"] else {}


def write_receipt(store: Store, shards: dict[str, Receipt], files: list[FileEntry]) -> None:
    receipt = {"format_version": FORMAT_VERSION, "shards": shards, "files": files}
    put_bytes(store, _RECEIPT, json.dumps(receipt).encode())


def read_receipt(store: Store) -> dict[str, Any]:
    if not store.holds(_RECEIPT):
        return {"shards": {}}
    return load_versioned(fetch_bytes(store, _RECEIPT), FORMAT_VERSION, f"{store.label}/{_RECEIPT}")


def is_up_to_date(store: Store, request: Request, receipt: dict[str, Any]) -> bool:
    if "files" not in receipt or not are_intact(store, receipt["files"]):
        return False
    freshness = Freshness(request)
    for tag, made_from in receipt["shards"].items():
        shard = Shard.named(tag)
        assert shard
        if made_from["error"]:
            if not request.reader.skip_errors or not freshness.is_from_here(made_from):
                return False
        elif made_from["listed"] != request.reader.listed(shard) or not freshness.is_current(
            shard, made_from
        ):
            return False
    return True


def report_of(store: Store, manifest: dict[str, Any]) -> BuildReport:
    return BuildReport(
        dest=store.label,
        shards=manifest["shards"]["used"] + manifest["shards"]["skipped"],
        rows=manifest["rows"],
        tokens=manifest["tokens"],
        files=len(manifest["files"]),
        failed=sorted(Failure(one["path"], one["error"]) for one in manifest["skipped"]),
        **Tally.from_json(manifest).to_report(),
    )
