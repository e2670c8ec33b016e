"""Reading and writing manifest.json: a head with a checksum, and then its long lists.

The checksums cover values and not bytes, so the file may be indented otherwise or get other line
ends. The head has the checksum of each list.
"""

import json
import shutil
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from itertools import islice
from typing import IO, Any, TypeVar

import ijson
import msgspec
import xxhash
from msgspec import structs

from rp2_utils.digests import digest_of
from rp2_utils.stored import migrations
from rp2_utils.stored.codec import (
    CHECKSUM,
    VERSION,
    Damaged,
    Json,
    check_version,
    damage_to,
    from_json,
    needs_checksum,
    to_json,
)
from rp2_utils.stored.manifests import BUILD, BuildManifest, ExportManifest, SkippedShard

M = TypeVar("M", ExportManifest, BuildManifest)
_LISTS = {*ExportManifest.LISTS, *BuildManifest.LISTS}
_ENTRIES_AT_ONCE = 4096
_CURE = "Run the command that made it again, or restore it from a copy."
_EDITED = "it has been changed since it was written"


class ListChecksum:
    """The checksum of a list, taken in parts."""

    def __init__(self, entries: Sequence[object] = ()) -> None:
        self._hash = xxhash.xxh3_64()
        self.add(entries)

    def add(self, entries: Sequence[object]) -> None:
        if entries:
            self._hash.update(memoryview(msgspec.json.encode(entries))[1:-1])
            self._hash.update(b",")

    def __str__(self) -> str:
        return self._hash.hexdigest()


def read_manifest(
    file: IO[bytes], name: str, without: Collection[str] = ()
) -> ExportManifest | BuildManifest | None:
    """An export's head, or a build's whole manifest. None for a JSON file that is not ours.

    A build's lists that are named in `without` are left empty, which saves time and memory.
    """
    with damage_to_manifest(name):
        if (head := _head(file)) is None:
            return None
        if isinstance(shards := head.get("shards"), dict) and "selected" in shards:
            with suppress(Damaged), damage_to(name):  # some fields may come after the lists
                return _checked(ExportManifest, head, {}, name)
        # A build's is decoded whole, which is several times as fast.
        file.seek(0)
        fields = msgspec.json.decode(file.read(), type=dict[str, msgspec.Raw])
        head = {key: msgspec.json.decode(fields[key]) for key in fields.keys() - _LISTS}
        if head.get("kind") == BUILD and VERSION in head:
            return _build(head, fields, name, without)
        is_ours = len(head.keys() & {VERSION, "settings", "lineage"}) > 1
        return _checked(ExportManifest, head, {}, name) if is_ours else None


def check_no_field_twice(file: IO[bytes], name: str) -> None:
    """After an export's lists, such a field would be seen by other tools and not by us."""
    file.seek(0)
    with damage_to_manifest(name):
        keys = Counter(
            key for at, event, key in ijson.parse(file) if (at, event) == ("", "map_key")
        )
        if twice := [key for key, count in keys.items() if count > 1]:
            raise ValueError(f"it has {twice[0]} twice")


def _head(file: IO[bytes]) -> Json | None:
    """The fields that come before the first long list. None if the file is no JSON object."""
    file.seek(0)
    builder = ijson.ObjectBuilder()
    for prefix, event, value in ijson.parse(file):
        if (prefix, event) == ("", "map_key") and value in _LISTS:
            break
        builder.event(event, float(value) if isinstance(value, Decimal) else value)
    return dict(builder.value) if isinstance(builder.value, dict) else None


def _checked(kind: type[M], head: Json, lists: Json, name: str) -> M:
    check_version(kind, head, name)
    if (CHECKSUM in head or needs_checksum(kind, head)) and head.pop(CHECKSUM) != digest_of(head):
        raise ValueError(_EDITED)
    return from_json(kind, head | lists, name, _CURE)


def _build(
    head: Json, fields: dict[str, msgspec.Raw], name: str, without: Collection[str]
) -> BuildManifest:
    present = fields.keys() & BuildManifest.LISTS.keys()
    manifest = _checked(BuildManifest, head, {key: [] for key in present}, name)
    lists = {
        key: msgspec.json.decode(fields.get(key, b"[]"), type=list[kind])  # type: ignore[valid-type]
        for key, kind in BuildManifest.LISTS.items()
        if key not in without
    }
    for key, entries in lists.items():
        _check_list(manifest, key, ListChecksum(entries))
    return migrations.with_skips_withheld(structs.replace(manifest, **lists))


def _check_list(manifest: ExportManifest | BuildManifest, key: str, found: ListChecksum) -> None:
    if manifest.list_checksums.get(key, str(found)) != str(found):
        raise ValueError(f"its list of {key} has been changed since it was written")


def listed_in(file: IO[bytes], name: str, head: ExportManifest, key: str) -> Iterator[Any]:
    """The entries of one of an export's lists. They are known to be right only at its end."""
    kind, checksum = ExportManifest.LISTS[key], ListChecksum()
    file.seek(0)
    stored = ijson.items(file, f"{key}.item", use_float=True)
    while True:
        with damage_to_manifest(name):
            if not (some := list(islice(stored, _ENTRIES_AT_ONCE))):
                return _check_list(head, key, checksum)
            if kind is SkippedShard:
                some = list(map(migrations.skipped_shard, some))
            checksum.add(entries := msgspec.convert(some, list[kind]))  # type: ignore[valid-type]
        yield from entries


@contextmanager
def damage_to_manifest(name: str) -> Iterator[None]:
    try:
        with damage_to(name, _CURE):
            yield
    except ijson.JSONError as error:
        raise Damaged.of(name, error, _CURE) from None


def damaged_manifest(name: str, cause: str) -> Damaged:
    return Damaged.of(name, cause, _CURE)


def _head_of(manifest: ExportManifest | BuildManifest) -> bytes:
    """The start of the file, up to where a list or the last brace follows."""
    fields = {key: value for key, value in to_json(manifest).items() if key not in _LISTS}
    first = {key: fields[key] for key in (VERSION, "kind", "complete", "options") if key in fields}
    head = first | fields | {CHECKSUM: digest_of(fields)}
    return json.dumps(head, indent=1).encode().removesuffix(b"\n}")


class ListWriter:
    """One of an export's lists, gathered in a file, since it can have millions of entries."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.checksum = file, ListChecksum()

    def append(self, entry: object) -> None:
        self.checksum.add([entry])
        self.file.write((b",\n  " if self.file.tell() else b"\n  ") + _one_line(entry))


def _one_line(entry: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(entry), indent=0)


def with_lists(head: ExportManifest, lists: dict[str, ListWriter]) -> ExportManifest:
    return structs.replace(head, list_checksums={key: str(lists[key].checksum) for key in lists})


def write_export(file: IO[bytes], head: ExportManifest, lists: dict[str, ListWriter]) -> None:
    """`head` is from `with_lists`."""
    file.write(_head_of(head))
    for key, entries in lists.items():
        if entries.file.tell() or key != ExportManifest.STALE_FILES:
            file.write(f',\n "{key}": ['.encode())
            entries.file.seek(0)
            shutil.copyfileobj(entries.file, file)
            file.write(b"\n ]")
    file.write(b"\n}\n")


def build_bytes(manifest: BuildManifest) -> bytes:
    lists = {key: getattr(manifest, key) for key in BuildManifest.LISTS}
    checksums = {key: str(ListChecksum(entries)) for key, entries in lists.items()}
    parts = [_head_of(structs.replace(manifest, list_checksums=checksums))]
    for key, entries in lists.items():
        if entries or key != "tokenizer_files":
            lines = b",".join(b"\n  " + _one_line(entry) for entry in entries)
            parts.append(b',\n "%b": [%b\n ]' % (key.encode(), lines))
    return b"".join([*parts, b"\n}\n"])
