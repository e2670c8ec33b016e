"""From a struct to its stored JSON and back, through the migrations and any checksum."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
import xxhash
from msgspec import Struct

from rp2_utils.errors import UsageError
from rp2_utils.stored import migrations
from rp2_utils.stored.settings import Settings, plain_json

S = TypeVar("S", bound=Struct)
Json = dict[str, Any]
VERSION, CHECKSUM = "format_version", "checksum"
# A record starts with its checksum, which covers the bytes after that field.
RECORD_START = f'{{"{CHECKSUM}":"'.encode()
_BODY = len(RECORD_START) + 16 + len('",')
# This and not msgspec, which refuses a path that is not UTF-8.
_dumps = json.JSONEncoder(separators=(",", ":")).encode
_DELETE = "Delete it and run again."


class Damaged(UsageError):
    """A stored file that is cut short, altered or not ours."""

    @classmethod
    def of(cls, name: object, cause: object, cure: str = _DELETE) -> "Damaged":
        return cls(f"{name} is damaged ({str(cause).splitlines()[0]}). {cure}")


class TooNew(UsageError):
    """A stored file that a later release wrote."""


def version_of(kind: type) -> int:
    return 1 + len(migrations.MIGRATIONS.get(kind, ()))


def to_json(value: Struct) -> Json:
    return {VERSION: version_of(type(value)), **plain_json(value)}


def from_json(kind: type[S], stored: Any, name: object, cure: str = _DELETE) -> S:
    """The struct at its newest version. `name` and `cure` are for the errors."""
    with damage_to(name, cure):
        stored = migrations.with_version(kind, dict(stored))
        for migrate in migrations.MIGRATIONS.get(kind, ())[check_version(kind, stored, name) - 1 :]:
            stored = migrate(stored)
        return msgspec.convert(stored, kind, dec_hook=_settings, str_keys=True)


def check_version(kind: type, stored: Json, name: object) -> int:
    found = stored.get(VERSION)
    if type(found) is not int or found < 1:
        raise ValueError(f"it has no {VERSION}")
    if found > version_of(kind):
        raise TooNew(
            f"{name} has {VERSION} {found}, and this release reads {version_of(kind)}. "
            "Upgrade rp2_utils. If no later release wrote it, it is damaged: delete it, and run "
            "the command that made it again."
        )
    return found


def _settings(_: type, stored: object) -> Settings:
    return Settings.checked(stored)


@contextmanager
def damage_to(name: object, cure: str = _DELETE) -> Iterator[None]:
    """Turn what a value of the wrong form raises in the block into an error that names the file."""
    try:
        yield
    except UsageError:
        raise
    except KeyError as error:
        raise Damaged.of(name, f"it has no {error.args[0]}", cure) from None
    except (msgspec.MsgspecError, ValueError, TypeError, AttributeError, RecursionError) as error:
        raise Damaged.of(name, str(error) or "it is empty", cure) from None


def encode(value: Struct, **more: int) -> bytes:
    """One line of JSON. `more` are fields to store beside the struct's own."""
    body = _dumps(
        {VERSION: version_of(type(value)), **more, **msgspec.to_builtins(value)}
    ).encode()[1:]
    return (_sealing(body) if hasattr(value, "HAS_CHECKSUM") else b"{") + body


def _sealing(body: bytes) -> bytes:
    return b'%b%b",' % (RECORD_START, xxhash.xxh3_64_hexdigest(body).encode())


def has_right_checksum(data: bytes) -> bool:
    return data[:_BODY] == _sealing(data[_BODY:].rstrip())


def needs_checksum(kind: type, stored: Json) -> bool:
    return bool(stored.get(VERSION, 1) >= migrations.FIRST_WITH_CHECKSUM.get(kind, 1))


def decode(kind: type[S], data: bytes, name: object, cure: str = _DELETE) -> S:
    """The struct in a file. Raises Damaged or TooNew."""
    with damage_to(name, cure):
        stored = json.loads(data)
        value = from_json(kind, stored, name, cure)
        is_sealed = data.startswith(RECORD_START) or needs_checksum(kind, stored)
        if hasattr(kind, "HAS_CHECKSUM") and is_sealed and not has_right_checksum(data):
            raise ValueError("its checksum is wrong")
        return value
