"""What a folder or bucket holds, and what lies in it that would not be read."""

import logging
import re
from collections.abc import Iterator

from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import (
    COMPONENTS,
    DOCUMENTS,
    LANGUAGES,
    SNAPSHOTS,
    Shard,
    shard_of_file,
)
from rp2_utils.errors import AccessError
from rp2_utils.options.declared import PARTITIONS
from rp2_utils.options.parsed import Options
from rp2_utils.storage.download_requests import download_requests, withdrawn_shards
from rp2_utils.storage.source import Store

log = logging.getLogger("rp2_utils")
_LIKE_A_SHARD = re.compile(r"(?:^|/)(?!\.)[^/]*?[a-z]{2}[_-](?:head|middle|tail)(?=[^/]*$)")
_EXAMPLES = 5


class Holdings:
    """The selected shards of which a store has any file, or which a download was asked for.

    A shard whose documents were withdrawn is left out, whichever of its other files came.
    """

    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options = store, options
        # Each file that looks like a shard's but has another name, with the right name if known.
        self.unread: dict[str, str | None] = {}
        self.selection = Selection.of(filter(options.selector(), self._shards()))

    def _shards(self) -> Iterator[Shard]:
        withdrawn = withdrawn_shards(self._store)
        for component in COMPONENTS:
            for snapshot in self._options.snapshots or ("",):
                for path in self._store.walk(f"{component}/{snapshot}".rstrip("/")):
                    if (shard := shard_of_file(path)) is None:
                        self._note_stray(component, path)
                    elif component == DOCUMENTS or shard not in withdrawn:
                        yield shard
        for request in download_requests(self._store).values():
            yield from (shard for shard in request.selection if shard not in withdrawn)

    def _note_stray(self, component: str, path: str) -> None:
        if match := _LIKE_A_SHARD.search(path.lower()):
            meant = Shard.named(path.lower()[: match.end()])
            if meant is None or self._options.selector()(meant):
                self.unread[path] = meant.path(component) if meant else None

    def warn_of_unread(self) -> None:
        if paths := list(self.unread):
            log.warning(
                "%s has %d file(s) that look like shards, but are not named as on the host, and "
                "are not read: %s. Restore their names and compression. `rp2 verify` lists all.",
                *(self._store.label, len(paths), ", ".join(paths[:_EXAMPLES])),
            )


def missing_selectors(store: Store, options: Options) -> str:
    """The flags that would narrow a computed selection to what the store has, if any are lacking.

    Only the first selected number of each snapshot is looked at, since a full listing can be long.
    """
    if options.snapshots and options.languages and options.partition:
        return ""
    number = min(options.numbers, default=0)
    try:
        shards = [
            shard
            for snapshot in options.snapshots or SNAPSHOTS
            for path in store.walk(f"{DOCUMENTS}/{snapshot}/{number:04d}")
            if (shard := shard_of_file(path)) and options.selector()(shard)
        ]
    except AccessError:  # a bucket may allow reading, and no listing
        return ""
    snapshots = [name for name in SNAPSHOTS if any(one.snapshot == name for one in shards)]
    languages = [name for name in LANGUAGES if any(one.language == name for one in shards)]
    buckets = {shard.bucket for shard in shards}
    flags = []
    if not options.snapshots and 0 < len(snapshots) < len(SNAPSHOTS):
        flags.append(f"--snapshots {','.join(snapshots)}")
    if not options.languages and 0 < len(languages) < len(LANGUAGES):
        flags.append(f"--languages {','.join(languages)}")
    if not options.partition and buckets < set(options.buckets):
        flags += [f"--partition {name}" for name, of in PARTITIONS.items() if set(of) == buckets]
    return " ".join(flags)
