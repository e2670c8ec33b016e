"""The version field that every stored format has."""

import json
from typing import Any

from rp2_utils.errors import UsageError


def check_version(stored: Any, version: int, name: object) -> dict[str, Any]:
    """Return the record if its format_version is `version` or earlier. `name` is for errors."""
    found = stored.get("format_version") if isinstance(stored, dict) else None
    if found is None:
        raise UsageError(f"{name} has no format_version: rp2_utils did not write it. Move it away.")
    if found not in range(1, version + 1):
        raise UsageError(
            f"{name} has format_version {found}, and this release reads {version}. "
            "Upgrade rp2_utils."
        )
    return dict(stored)


def load_versioned(data: bytes, version: int, name: object, *fields: str) -> dict[str, Any]:
    """The record in a JSON file, which must have these fields."""
    try:
        stored = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is damaged ({error}). Delete it and run again.") from None
    record = check_version(stored, version, name)
    if absent := [field for field in fields if field not in record]:
        raise UsageError(f"{name} is damaged (it has no {absent[0]}). Delete it and run again.")
    return record
