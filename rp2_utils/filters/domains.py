"""Domain allow and block lists. An entry covers its subdomains."""

import gzip
import ipaddress
import logging
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from rp2_utils.options import values

_ENTRY = re.compile(r"(?:https?://)?(?:\*?\.)?([\w-]+(?:\.[\w-]+)*)\.?/?")
_LONGEST_LINE = 1 << 20
_OWN_NAMES = ("localhost.localdomain", "0.0.0.0")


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
        if not (listed := set(_domains_in(path))):
            raise ValueError(f"{path} names no domain. Fill it, or remove {kind}_file.")
        found |= listed
    if kind == "allow" and not found:
        raise ValueError("the allow list is empty, which would drop everything. Fill or remove it.")
    return frozenset(found)


def _domains_in(path: Path) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    is_first = True
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise ValueError(f"{path}, line {number} is over 1 MiB. Put a domain a line.")
                for entry in _entries(line.partition("#")[0].strip()):
                    yield _domain(entry, f"{path}, line {number}")
                    if is_first and "." not in entry:  # Website and Name are top-level domains
                        _warn_of_title(path, entry)
                    is_first = False
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8. Save it so or, if it is gzipped, end its name in .gz."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}. Fetch it again.") from None


def _warn_of_title(path: Path, entry: str) -> None:
    logging.getLogger("rp2_utils").warning(
        "%s starts with %r, which covers every domain that ends in .%s. If it is a title, put # "
        "before it. If it is meant, put a dot before it.",
        *(path, entry, entry.lower()),
    )


def _entries(line: str) -> list[str]:
    """A line is one domain or, as in a hosts file, an address and then names."""
    words = line.split()
    if len(words) > 1 and _is_address(words[0]):
        # A hosts file also names the machine itself: localhost, broadcasthost, local.
        return [name for name in words[1:] if "." in name and name.lower() not in _OWN_NAMES]
    return [line] if line else []


@lru_cache(maxsize=16)  # a list repeats one address on each of a million lines
def _is_address(word: str) -> bool:
    try:
        ipaddress.ip_address(word)
    except ValueError:
        return False
    return True


def _domain(entry: str, place: str) -> str:
    if not (match := _ENTRY.fullmatch(entry.strip().lower())):
        raise ValueError(f"{place}: {entry[:80]!r} is not a domain. Write one like example.org.")
    return match[1]


def covers(domains: frozenset[str], host: str | None) -> bool:
    name = (host or "").lower().partition(":")[0].rstrip(".")
    while name and name not in domains:
        name = name.partition(".")[2]
    return bool(name)
