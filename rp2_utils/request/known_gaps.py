"""What a job is known to lack before it transfers anything."""

import logging
import shlex
import sys
from contextlib import suppress

from rp2_utils.corpus.columns import NEVER_NULL
from rp2_utils.corpus.components import COMPONENT_BY_NAME
from rp2_utils.corpus.shard import DOCUMENTS, DUPLICATES, MINHASH, SIGNALS, shard_of_file
from rp2_utils.errors import AccessError, UsageError
from rp2_utils.request.reader import Reader
from rp2_utils.selecting.scope import Scope
from rp2_utils.transfer.download_requests import download_requests
from rp2_utils.transfer.source import Store

log = logging.getLogger("rp2_utils")
_WITHOUT = {
    SIGNALS: 'Choose columns that need none, as in columns="raw_content,doc_id,meta" '
    "(--columns raw_content,doc_id,meta), with no filter on signals",
    DUPLICATES: "Leave out dedupe=True and the columns that say is_duplicate, as in "
    'columns="raw_content,doc_id,meta" (--columns raw_content,doc_id,meta)',
}


def refuse_absent_component(scope: Scope, reader: Reader) -> None:
    """A mirror with no file at all of a needed component would lose every shard."""
    store = reader.source
    if not isinstance(store, Store):
        return
    paths = (path for shard in scope.selection.examples() for path in reader.paths(shard))
    needed = {path.partition("/")[0] for path in paths}

    def holds_any(component: str) -> bool:
        return any(map(shard_of_file, store.walk(component)))

    with suppress(AccessError):  # a bucket may allow reading, and no listing
        for name in COMPONENT_BY_NAME:
            if name == DOCUMENTS or name not in needed or holds_any(name):
                continue
            requests = download_requests(store).values()
            if holds_any(DOCUMENTS) and not any(name in one.components for one in requests):
                fetch = f"`rp2 download {shlex.quote(store.label)} --components {name}`"
                other = f" {_WITHOUT[name]}." if name in _WITHOUT else ""
                raise UsageError(
                    f"{store.label} has no {name} files at all, and this job needs them.{other} "
                    f"To fetch them, run {fetch} with the mirror's selectors."
                )


def warn_of_gaps(scope: Scope, reader: Reader) -> None:
    index, selection = scope.index, scope.selection
    effects = {
        DOCUMENTS: "They give no rows.",
        SIGNALS: f"Their rows are {'dropped' if scope.recipe else 'kept, with no signals'}.",
    }
    if scope.options.dedupe is True:
        effects[DUPLICATES] = (
            "By the producer's convention they have no duplicates, but the files may be lost. "
            'dedupe="selection" does not depend on them.'
        )
    for component, effect in effects.items():
        gaps = index.gaps(selection, component)
        if shards := [shard for shard in gaps if component in reader.listed(shard)]:
            log.warning(
                "The %s file of %d shard(s), such as %s, is listed as missing. %s",
                *(component, len(shards), shards[0].tag, effect),
            )
    lost = [
        shard
        for shard in index.gaps(selection, SIGNALS)
        if reader.needs(shard) & COMPONENT_BY_NAME[MINHASH].columns.keys()
        and shard.path(MINHASH) not in reader.paths(shard)
    ]
    if lost:
        log.warning(
            "The minhash file of %d shard(s), such as %s, was lost with their signals. Their rows "
            "are kept, and compared with none.",
            *(len(lost), lost[0].tag),
        )
    unlisted = any(not shard.has(DUPLICATES) for shard in selection.examples())
    if scope.options.dedupe is True and unlisted:
        log.warning(
            "No duplicates are published for tail shards, so all rows of %d of them are kept. "
            'Use dedupe="selection", or partition="head_middle".',
            selection.count_by("bucket")["tail"],
        )


def warn_of_nulls(reader: Reader) -> None:
    """For streams. Without this, a training run would fail at the first null, perhaps hours in."""
    nullable = [name for name in reader.columns if name not in (*NEVER_NULL, *reader.added)]
    if nullable and "torch" in sys.modules:
        log.warning(
            "%d column(s), such as %s, can be null or a list, which a DataLoader's default "
            "collation refuses. Give it a collate_fn, such as collate_fn=list, or fewer columns.",
            *(len(nullable), nullable[-1]),
        )
