"""Deciding whether DEST may take this export: it is empty, or holds a part of the same one."""

import json
from contextlib import suppress
from typing import IO, Any

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import Shard
from rp2_utils.corpus.versions import check_version, load_versioned
from rp2_utils.errors import UsageError
from rp2_utils.exports import receipts
from rp2_utils.request.differences import differing_options
from rp2_utils.request.provenance import selectors_of
from rp2_utils.request.request import Request
from rp2_utils.transfer.damage import with_file
from rp2_utils.transfer.fetch import fetch_bytes, put_bytes
from rp2_utils.transfer.folder import RECORDS
from rp2_utils.transfer.manifests import (
    CARD,
    EXPORT_SETTINGS,
    FORMAT_VERSION,
    MANIFEST,
    UNREADABLE,
    manifest_head,
)
from rp2_utils.transfer.source import Store


def claim_destination(
    store: Store, request: Request, settings: dict[str, Any], can_grow: bool
) -> None:
    """Record the settings in the store, or refuse if it holds other rows or someone's own files."""
    # Looked at first: a rank writes the settings before any of these.
    taken = [name for name in (MANIFEST, CARD) if store.size(name) is not None]
    if has_rows := any(store.walk("data")):
        taken.append("data/")
    stored = _stored_settings(store)
    earlier = stored or (_manifest_head(store) if MANIFEST in taken else {})
    if not earlier.get("settings") and taken:
        raise UsageError(f"{store.label} holds {taken[0]} but no export. Give an empty folder.")

    changed = differing_options(earlier.get("settings", settings), settings)
    if changed and not has_rows:  # an earlier command failed before it wrote a row
        for path in [*store.walk(f"{RECORDS}/{receipts.FOLDER}"), *store.walk("clusters")]:
            store.delete(path)
    elif changed:
        head = _manifest_head(store) if MANIFEST in taken else {}
        is_wider = "shards" in changed and _loses_nothing(store, request.selection, stored, head)
        if is_wider and can_grow:
            changed.remove("shards")
        if changed:
            raise _refusal(store, request, changed, head, is_wider)
    record = {"format_version": FORMAT_VERSION, "settings": settings}
    if stored.get("settings") != settings:
        data = json.dumps(record | {"runs": request.selection.runs}).encode()
        put_bytes(store, EXPORT_SETTINGS, data)


def _stored_settings(store: Store) -> dict[str, Any]:
    if store.size(EXPORT_SETTINGS) is None:
        return {}
    name = f"{store.label}/{EXPORT_SETTINGS}"
    return load_versioned(fetch_bytes(store, EXPORT_SETTINGS), FORMAT_VERSION, name)


def _manifest_head(store: Store) -> dict[str, Any]:
    """All there is to go by in a copy of an export that was made without its hidden folder."""

    def read(manifest: IO[bytes]) -> dict[str, Any]:
        with suppress(*UNREADABLE):
            head = check_version(
                manifest_head(manifest), FORMAT_VERSION, f"{store.label}/{MANIFEST}"
            )
            return head if "selected" in head["shards"] else {}
        return {}

    return with_file(store, MANIFEST, read)


def _loses_nothing(
    store: Store, selection: Selection, stored: dict[str, Any], head: dict[str, Any]
) -> bool:
    """Whether the selection is wider, or leaves out only shards that an export failed to get."""
    if "runs" in stored and selection.covers(Selection(map(tuple, stored["runs"]))):
        return True
    written = (Shard.named(path.rpartition(".")[0]) for path in store.walk("data"))
    if not head or not all(shard in selection for shard in written if shard):
        return False
    # The first release stored only a digest of its shards, so go by their number.
    is_wider = "runs" not in stored and len(selection) > head["shards"]["selected"]
    return is_wider or not head["complete"]


def _refusal(
    store: Store, request: Request, changed: list[str], head: dict[str, Any], is_wider: bool
) -> UsageError:
    names, why = [name for name in changed if name != "shards"], "its rows would change"
    if "shards" in changed:
        now = json.loads(json.dumps(selectors_of(request.options)))
        selectors = [name for name in now if head and head["options"].get(name) != now[name]]
        if "filter" in names and "partition" in selectors:  # a filter changes its default
            selectors.remove("partition")
        names = (selectors or ([] if names else ["shards"])) + names
        if changed == ["shards"]:
            why = "some of its shards would be left out"
            if is_wider:
                why = "its rows would change, since they are compared across shards"
    return UsageError(
        f"{store.label} holds an export that differs in {' and '.join(names)}, so {why}. "
        f"Use the options in its {MANIFEST}, or give another DEST."
    )
