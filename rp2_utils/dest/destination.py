"""The one place through which a job writes or deletes in DEST, outside its own `.rp2` folder.

A job may replace or delete a file only if it has claimed the path. It claims a path before it
first writes there, or when one of its records names the path. A claim is an empty file in
`.rp2/claims`, and is released once a record or the manifest says the same.
"""

import os
import stat
import zlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote

from msgspec import structs

from rp2_utils.dest.cards import SIGNED, UNFINISHED
from rp2_utils.dest.records import entry_of
from rp2_utils.dest.reuse import StoredFiles
from rp2_utils.errors import AccessError, StorageError, UsageError
from rp2_utils.run.worker_checks import looks_for
from rp2_utils.storage.copies import local_copy
from rp2_utils.storage.fetch import fetch_bytes, put_bytes, put_struct
from rp2_utils.storage.folder import RECORDS, Folder
from rp2_utils.storage.manifests import CARD, MANIFEST, WITHHELD
from rp2_utils.storage.source import Bucket, Source, Store, sha256_of
from rp2_utils.stored.manifests import Withheld
from rp2_utils.stored.records import FileEntry, KeepsClaims

_CLAIMS = f"{RECORDS}/claims"
_KEEPS_CLAIMS = f"{RECORDS}/claims.json"
# Where a file waits while its shard is unfinished. The suffix keeps patterns from matching it.
_STALE, _STALE_SUFFIX = f"{RECORDS}/stale", ".stale"
_IGNORE_FILE = ".gitignore"
# Any card of ours has the signature. The checksum at its end shows whether it was edited.
_SIGNATURE, _CHECKSUM = b" with rp2_utils. ", b"\n<!-- rp2_utils checksum: "


@dataclass(frozen=True)
class Destination:
    store: Store

    def write(self, path: str, file: IO[bytes], rows: int | None = None) -> FileEntry:
        """Give a finished file from `store.scratch()` its name. Workers call this too."""
        size, checksum = file.seek(0, os.SEEK_END), sha256_of(file)
        # An unclaimed file with the same bytes is from a run of the same job with another world
        # size, which goes on beside this one.
        if self.has(path) and not self.is_claimed(path) and not self._has_bytes(path, checksum):
            raise self.in_the_way(path)
        self.check_no_link(path)
        self.claim(path)
        self.store.put(path, file)
        return structs.replace(entry_of(self.store, path, sha256=checksum, rows=rows), bytes=size)

    def remove(self, path: str) -> None:
        """Delete the file if the path is claimed, and release the claim."""
        if not self.is_claimed(path):
            return
        self.store.check_held()
        if self.has(path):
            self.check_no_link(path)
            self.store.delete(path)
        self.release(path)

    def remove_empty_folders(self, path: str) -> None:
        """Delete the empty folders above a removed file. No one else may be writing there."""
        if isinstance(self.store, Folder) and not self.has(path):
            with suppress(OSError):  # the first that is not empty ends this
                for folder in Path(path).parents[:-1]:
                    (self.store.root / folder).rmdir()

    def set_aside(self, path: str) -> None:
        """Move a recorded file into `.rp2/`, where no one takes it for data."""
        if self.has(path):
            self.check_no_link(path)
            self._move(path, f"{_STALE}/{path}{_STALE_SUFFIX}")

    def bring_back(self, path: str) -> None:
        if not self.has(path):
            self.check_no_link(path)
            self._move(f"{_STALE}/{path}{_STALE_SUFFIX}", path)

    def discard(self, path: str) -> None:
        """Delete the file that was set aside from this path."""
        with suppress(AccessError):  # a bucket may forbid deleting
            self.store.delete(f"{_STALE}/{path}{_STALE_SUFFIX}")

    def paths_set_aside(self) -> set[str]:
        found = self.store.walk(_STALE)
        return {one.removeprefix(f"{_STALE}/").removesuffix(_STALE_SUFFIX) for one in found}

    def _move(self, path: str, target: str) -> None:
        with local_copy(self.store, path) as file:
            self.store.put(target, file)  # in a folder, this renames it
        with suppress(AccessError):
            self.store.delete(path)

    def write_manifest(
        self, file: IO[bytes], withheld: Withheld, card: str, is_complete: bool
    ) -> None:
        """Write the manifest and the card. The caller has checked that DEST holds its own job.

        The order is such that a kill between the two files leaves a manifest that says
        "incomplete", so that the next run writes both again.
        """
        self.check_manifest_and_card()
        put_struct(self.store, WITHHELD, withheld)
        if is_complete:
            self.write_card(card)
        self.store.put(MANIFEST, file)
        if not is_complete:
            self.write_card(card)

    def write_card(self, card: str) -> None:
        self._check_card()
        self.keep_private()
        put_bytes(self.store, CARD, _with_checksum(card.encode()))

    def card_hides_data(self) -> bool:
        """Whether the card says that the set is unfinished."""
        return self.has(CARD) and UNFINISHED.encode() in fetch_bytes(self.store, CARD)

    def restore_ignore_file(self) -> None:
        """Put a lost .gitignore back, if DEST is writable and its manifest withholds anything."""
        if self.has(WITHHELD):
            with suppress(StorageError, AccessError):
                self.keep_private()

    def keep_private(self, pattern: str = f"{RECORDS}/") -> None:
        """Have git and `hf upload` leave some files out. A .gitignore of the user's gets a line."""
        if isinstance(self.store, Folder) and (self.store.root / _IGNORE_FILE).is_dir():
            raise self.in_the_way(_IGNORE_FILE)
        lines = fetch_bytes(self.store, _IGNORE_FILE) if self.store.holds(_IGNORE_FILE) else b""
        if pattern.encode() not in lines.splitlines():
            self.check_no_link(_IGNORE_FILE)
            line_end = b"\n" if lines and not lines.endswith(b"\n") else b""
            put_bytes(self.store, _IGNORE_FILE, lines + line_end + pattern.encode() + b"\n")

    def check_manifest_and_card(self) -> None:
        """Refuse if the manifest or the card may not be replaced."""
        self.check_no_link(MANIFEST)
        self._check_card()

    def _check_card(self) -> None:
        self.check_no_link(CARD)
        if not self.has(CARD):
            return
        card = fetch_bytes(self.store, CARD)
        if _SIGNATURE not in card:
            raise self.in_the_way(CARD)
        if (_CHECKSUM in card or SIGNED.encode() in card) and card != _with_checksum(
            card.partition(_CHECKSUM)[0]
        ):
            raise UsageError(
                f"{self.store.label}/{CARD} has been edited, and this run would write it anew. "
                "Move it away, and make your changes again when the job has finished."
            )

    def check_free(self, path: str) -> None:
        """Refuse a path that `write` would refuse, before any work is spent on its file."""
        if self.has(path) and not self.is_claimed(path):
            raise self.in_the_way(path)
        self.check_no_link(path)

    def check_no_link(self, path: str) -> None:
        """Refuse a path that leads through a link or a file, or that ends in a link or a folder."""
        if not isinstance(self.store, Folder):
            return
        root = self.store.root
        for part in (*reversed(Path(path).parents[:-1]), Path(path)):
            try:  # one look, since another worker may be making the same folder
                mode = os.lstat(root / part).st_mode
            except OSError:
                return
            if stat.S_ISLNK(mode):
                raise UsageError(
                    f"{root / part} is a link, and this job does not write or delete {path} "
                    "through one. Put what it points to in its place, or remove the link."
                )
            if stat.S_ISDIR(mode) == (part == Path(path)):
                raise self.in_the_way(str(part))

    def in_the_way(self, path: str) -> UsageError:
        """The refusal. If this run has lost DEST, raises that: the file may be the later run's."""
        store = self.store
        # To check a bucket's hold is also to take it, and a refused command must stop no other run.
        if not isinstance(store, Bucket) or (store.hold and store.hold.is_taken):
            store.check_held()
        return UsageError(
            f"{store.label}/{path} is in the way, and this job did not write it. "
            "Move it away, or give another DEST."
        )

    def has(self, path: str) -> bool:
        if isinstance(self.store, Folder):
            return os.path.lexists(self.store.root / path)
        return self.store.size(path) is not None

    def _has_bytes(self, path: str, checksum: str) -> bool:
        self.check_no_link(path)
        with local_copy(self.store, path) as file:
            return sha256_of(file) == checksum

    def claim(self, path: str) -> None:
        put_bytes(self.store, _claim_of(path), b"")

    def is_claimed(self, path: str) -> bool:
        return self.has(_claim_of(path))

    def claims(self) -> list[str]:
        return [unquote(one.removeprefix(f"{_CLAIMS}/")) for one in self.store.walk(_CLAIMS)]

    def release(self, path: str) -> None:
        with suppress(AccessError):  # a bucket may forbid deleting, and then the claim stays
            self.store.delete(_claim_of(path))

    def start_claims(self, unclaimed: Iterable[str]) -> None:
        """Mark DEST as one that keeps claims, unless it already is.

        `unclaimed` are the files that an unfinished job without claims owns, by `migrations`.
        """
        if not self.has(_KEEPS_CLAIMS):
            for path in unclaimed:
                self.claim(path)
            put_struct(self.store, _KEEPS_CLAIMS, KeepsClaims())


def _with_checksum(card: bytes) -> bytes:
    return b"%b%b%08x -->\n" % (card, _CHECKSUM, zlib.crc32(card))


def _claim_of(path: str) -> str:
    return f"{_CLAIMS}/{quote(path, safe='')}"


def refuse_source(store: Store, source: Source) -> None:
    if _real_name(source) == _real_name(store):
        raise UsageError(f"{store.label} is the source, so it cannot be DEST too. Give another.")


def _real_name(place: Source) -> str:
    return os.path.realpath(place.root) if isinstance(place, Folder) else place.label


def check_seen(files: Iterable[FileEntry], store: Store) -> None:
    """Refuse to count on a file that a worker wrote, and that this process cannot see."""
    for entry in filterfalse(StoredFiles(store).has_at_its_size, files):
        if not (isinstance(store, Folder) and _appears(entry, store)):
            raise not_seen(entry, store)


def _appears(entry: FileEntry, folder: Folder) -> bool:
    return any(folder.size(entry.path) == entry.bytes for _ in looks_for(folder, entry.path))


def not_seen(entry: FileEntry, store: Store) -> StorageError:
    return StorageError(
        f"{store.label}/{entry.path} was written, but this process does not find it there with "
        f"its {entry.bytes:,} bytes. Either something removed it, or the workers have a disk of "
        "their own at that path. Put DEST and the work folder where all machines see them, then "
        "run the same command again."
    )
