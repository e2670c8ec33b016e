"""One file of a ledger: a JSON array with an entry on each line.

Each line has a checksum and is read by itself, so that damage costs only the entries that it hits.
"""

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Generic, NamedTuple

from rp2_utils.stored import migrations
from rp2_utils.stored.codec import (
    RECORD_START,
    Damaged,
    Json,
    S,
    check_version,
    damage_to,
    encode,
    from_json,
    has_right_checksum,
    needs_checksum,
)


class Entry(NamedTuple, Generic[S]):
    number: int  # of the shard
    revision: int
    value: S

    def encoded(self) -> bytes:
        return encode(self.value, shard=self.number, revision=self.revision)


def file_of(lines: Iterable[bytes]) -> bytes:
    """`lines` are from `Entry.encoded`."""
    return b"[\n%b\n]\n" % b",\n".join(lines)


def entries_in(kind: type[S], data: bytes, name: str) -> tuple[list[Entry[S]], bool]:
    """The sound entries, and whether the file is undamaged. Raises TooNew."""
    stored, is_sound = (_objects if RECORD_START not in data else _lines)(kind, data, name)
    entries = []
    for one in stored:
        try:
            with damage_to(name):
                entries.append(Entry(one["shard"], one["revision"] + 0, from_json(kind, one, name)))
        except Damaged:
            is_sound = False
    return entries, is_sound


def _lines(kind: type, data: bytes, name: str) -> tuple[list[Json], bool]:
    # A line has two entries if the line end between them is damaged.
    pieces = (piece for line in data.split(b"\n") for piece in line.split(RECORD_START)[1:])
    lines = (RECORD_START + piece[: piece.rfind(b"}") + 1] for piece in pieces)
    sound = list(filter(has_right_checksum, lines))
    return list(map(json.loads, sound)), file_of(sound) == data


def _objects(kind: type, data: bytes, name: str) -> tuple[list[Json], bool]:
    with suppress(Damaged), damage_to(name):
        check_version(kind, stored := json.loads(data), name)
        if not needs_checksum(kind, stored):
            return list(migrations.ledger_entries(stored)), True
    return [], False
