"""Domain allow and block lists. An entry covers its subdomains."""

import re
from pathlib import Path
from typing import Any

from rp2_utils.options import values

_ENTRY = re.compile(r"(?:https?://)?(?:\*?\.)?([\w-]+(?:\.[\w-]+)*)\.?/?")


def domain_list(table: dict[str, Any], kind: str, folder: Path) -> frozenset[str] | None:
    """The domains under `kind` and in the file under `kind`_file, or None if neither is given."""
    if kind not in table and f"{kind}_file" not in table:
        return None
    inline = table.get(kind, [])
    found = {
        _domain(str(entry), kind) for entry in (inline if isinstance(inline, list) else [inline])
    }
    if f"{kind}_file" in table:
        path = folder / Path(values.text(table[f"{kind}_file"])).expanduser()
        with path.open(encoding="utf-8-sig") as lines:
            entries = enumerate((line.partition("#")[0].strip() for line in lines), 1)
            listed = {_domain(entry, f"{path}, line {n}") for n, entry in entries if entry}
        if not listed:
            raise ValueError(f"{path} names no domain. Fill it, or remove {kind}_file.")
        found |= listed
    if kind == "allow" and not found:
        raise ValueError("the allow list is empty, which would drop everything. Fill or remove it.")
    return frozenset(found)


def _domain(entry: str, place: str) -> str:
    if not (match := _ENTRY.fullmatch(entry.strip().lower())):
        raise ValueError(f"{place}: {entry[:80]!r} is not a domain. Write one like example.org.")
    return match[1]


def covers(domains: frozenset[str], host: str | None) -> bool:
    name = (host or "").lower().partition(":")[0].rstrip(".")
    while name and name not in domains:
        name = name.partition(".")[2]
    return bool(name)
