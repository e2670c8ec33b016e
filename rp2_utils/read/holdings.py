"""Which shards a folder or bucket in the host's layout holds, and which files it has misnamed."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import chain

from rp2_utils.corpus.index import Index
from rp2_utils.corpus.selection import Selection
from rp2_utils.corpus.shard import (
    COMPONENTS,
    DOCUMENTS,
    LANGUAGES,
    SNAPSHOTS,
    Shard,
    shard_of_file,
)
from rp2_utils.errors import AccessError, UsageError
from rp2_utils.options.declared import PARTITIONS
from rp2_utils.options.parsed import Options
from rp2_utils.storage.download_requests import download_requests, withdrawn_shards
from rp2_utils.storage.source import Store

_LIKE_A_SHARD = re.compile(r"(?:^|/)(?!\.)[^/]*?([a-z]{2})[_-](head|middle|tail)(?=[^/]*$)")
_EXAMPLES = 5
# Up to this many numbers are found by listing their own folders, and not their whole snapshots.
FEW_NUMBERS = 50


class Holdings:
    """The selected shards of which a store has any file, or which a download was asked for.

    A shard whose documents were withdrawn is left out, whichever of its other files came.
    """

    def __init__(self, store: Store, options: Options) -> None:
        self._store, self._options, self._withdrawn = store, options, withdrawn_shards(store)
        # Each file that looks like a shard's but has another name, with the right name if known.
        self.unread: dict[str, str | None] = {}
        self.selection = Selection.of(filter(options.selector(), self._shards()))

    def _shards(self) -> Iterator[Shard]:
        for component in COMPONENTS:
            for path in chain.from_iterable(map(self._store.walk, self._folders(component))):
                if (shard := shard_of_file(path)) is None:
                    self._note_stray(component, path)
                elif component == DOCUMENTS or shard not in self._withdrawn:
                    yield shard
        for request in download_requests(self._store).values():
            yield from (shard for shard in request.selection if shard not in self._withdrawn)

    def _folders(self, component: str) -> Iterator[str]:
        snapshots, numbers = self._options.snapshots, self._options.numbers
        if len(numbers) > FEW_NUMBERS:
            yield from [f"{component}/{snapshot}" for snapshot in snapshots] or [component]
        elif any(self._store.walk(component)):
            for folder in (f"{component}/{snapshot}" for snapshot in snapshots or SNAPSHOTS):
                if any(self._store.walk(folder)):
                    yield from (f"{folder}/{number:04d}" for number in sorted(numbers))

    def _note_stray(self, component: str, path: str) -> None:
        if match := _LIKE_A_SHARD.search(path.lower()):
            meant = Shard.named(f"{path.rpartition('/')[0]}/{match[1]}_{match[2]}")
            if meant is None or self._options.selector()(meant):
                self.unread[path] = meant.path(component) if meant else None

    def for_job(self, options: Options) -> Selection:
        """The shards, after refusing a misnamed file whose rows the job would have taken.

        Under on_error="skip" its shard is selected, so that it is reported as skipped.
        """
        if options.is_for_finished_build:
            return self.selection
        misnamed = [path for path in self.unread if self._hides_rows(path, options)]
        if misnamed and options.on_error != "skip":
            right_name = (
                self.unread[misnamed[0]] or f"{DOCUMENTS}/SNAPSHOT/NNNN/LANG_BUCKET.json.gz"
            )
            more = f" So it is with {len(misnamed) - 1:,} more, which `rp2 verify` lists."
            raise UsageError(
                f"{self._store.label}/{misnamed[0]} looks like a shard's documents, but is not "
                f"named as on the host, so its rows would be left out. Make it the gzip file "
                f"{right_name}, or move it out of the mirror.{more if misnamed[1:] else ''}"
            )
        if self.unread:
            logging.getLogger("rp2_utils").warning(
                "%s has %d file(s) that look like shards, but are not named as on the host, and "
                "are not read: %s. `rp2 verify` lists all.",
                *(self._store.label, len(self.unread), ", ".join(list(self.unread)[:_EXAMPLES])),
            )
        meant = [shard for path in misnamed if (shard := shard_of_file(self.unread[path] or ""))]
        return Selection.of(chain(self.selection, meant)) if meant else self.selection

    def _hides_rows(self, path: str, options: Options) -> bool:
        """Whether the misnamed file may be the only copy of a selected shard's documents."""
        match, meant = _LIKE_A_SHARD.search(path.lower()), self.unread[path]
        assert match
        is_selected = match[1] in (options.languages or LANGUAGES) and match[2] in options.buckets
        if not (is_selected and path.startswith(f"{DOCUMENTS}/")):
            return False
        if not (meant and (shard := shard_of_file(meant))):
            return True
        return not (self._store.holds(meant) or shard in self._withdrawn or meant in self._listed)

    @cached_property
    def _listed(self) -> frozenset[str]:
        return Index.in_force().files


def _first_number(store: Store, options: Options) -> list[Shard]:
    """The selected shards that the store has of the first selected number.

    They stand for the others, since a full listing can be long. Raises AccessError.
    """
    number, is_selected = min(options.numbers, default=0), options.selector()
    return [
        shard
        for snapshot in options.snapshots or SNAPSHOTS
        for path in store.walk(f"{DOCUMENTS}/{snapshot}/{number:04d}")
        if (shard := shard_of_file(path)) and is_selected(shard)
    ]


def holds_tail(store: Store, options: Options) -> bool:
    """Whether the store may have tail shards that the selectors, but for the partition, allow."""
    try:
        return bool(_first_number(store, replace(options, partition="tail")))
    except AccessError:  # a bucket may allow reading, and no listing
        return "tail" in replace(options, partition="tail").buckets


def missing_selectors(store: Store, options: Options) -> str:
    """The flags that would narrow a computed selection to what the store has, if any do."""
    if options.snapshots and options.languages and options.partition:
        return ""
    try:
        shards = _first_number(store, options)
    except AccessError:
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
