"""What a job is known to lack before it transfers anything."""

import logging
import shlex
import sys
from contextlib import suppress

from rp2_utils.corpus.columns import NEVER_NULL
from rp2_utils.corpus.shard import (
    COMPONENT_BY_NAME,
    DOCUMENTS,
    DUPLICATES,
    MINHASH,
    SIGNALS,
    shard_of_file,
)
from rp2_utils.errors import AccessError, UsageError
from rp2_utils.read.reader import Reader
from rp2_utils.steps.scope import Scope
from rp2_utils.storage.download_requests import download_requests
from rp2_utils.storage.source import Source, Store

log = logging.getLogger("rp2_utils")
_WITHOUT = {
    SIGNALS: 'Choose columns that need none, as in columns="raw_content,doc_id,meta" '
    '(--columns raw_content,doc_id,meta), or pass compute="all" (--compute all)',
    DUPLICATES: "Leave out dedupe=True and the columns that say is_duplicate, as in "
    'columns="raw_content,doc_id,meta" (--columns raw_content,doc_id,meta)',
    MINHASH: 'Pass compute="all" (--compute all)',
}


def _lacks_altogether(source: Source | None, component: str) -> bool:
    """Whether it is a mirror with no such file at all, and no download is bringing any."""
    if not isinstance(source, Store):
        return False
    with suppress(AccessError):  # a bucket may allow reading, and no listing
        if not any(map(shard_of_file, source.walk(component))):
            is_asked_for = any(
                component in one.components for one in download_requests(source).values()
            )
            return not is_asked_for and any(map(shard_of_file, source.walk(DOCUMENTS)))
    return False


def unread_components(scope: Scope) -> tuple[str, ...]:
    """With compute="all", documents alone are enough: `is_duplicate` is then null."""
    if scope.options.compute != "all":
        return ()
    if scope.options.dedupe is not True and _lacks_altogether(scope.source, DUPLICATES):
        return SIGNALS, MINHASH, DUPLICATES
    return SIGNALS, MINHASH


def refuse_absent_component(scope: Scope, reader: Reader) -> None:
    """A mirror with no file at all of a needed component would lose every shard."""
    paths = (path for shard in scope.selection.examples() for path in reader.paths(shard))
    needed, label = {path.partition("/")[0] for path in paths} - {DOCUMENTS}, reader.source.label
    for name in COMPONENT_BY_NAME:
        if name in needed and _lacks_altogether(reader.source, name):
            other = f" {_WITHOUT[name]}." if name in _WITHOUT else ""
            raise UsageError(
                f"{label} has no {name} files at all, and this job needs them.{other} To fetch "
                f"them, run `rp2 download {shlex.quote(label)} --components {name}` with the "
                "mirror's selectors."
            )


def warn_of_gaps(scope: Scope, reader: Reader) -> None:
    index, selection = scope.index, scope.selection
    effects = {
        DOCUMENTS: "They give no rows.",
        SIGNALS: f"Their rows are {'dropped' if scope.recipe else 'kept, with no signals'}.",
    }
    if scope.options.compute:
        effects[SIGNALS] = "Their signals are computed."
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
    if lost and not scope.options.compute:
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


def warn_of_outdated(reader: Reader) -> None:
    for step in reader.steps:
        if step.outdated:
            log.warning("%s", step.outdated)


def warn_of_nulls(reader: Reader) -> None:
    """For streams. Without this, a training run would fail at the first null, perhaps hours in."""
    nullable = [name for name in reader.columns if name not in (*NEVER_NULL, *reader.added)]
    if nullable and "torch" in sys.modules:
        log.warning(
            "%d column(s), such as %s, can be null or a list, which a DataLoader's default "
            "collation refuses. Give it a collate_fn, such as collate_fn=list, or fewer columns.",
            *(len(nullable), nullable[-1]),
        )
