"""Reading the text files in which users list domains, URLs or ids, one to a line."""

import gzip
import ipaddress
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

_LONGEST_LINE = 1 << 20
# The names by which a hosts file means the machine itself.
_OWN_NAME = re.compile(r"localhost(\.localdomain)?|local|broadcasthost|ip6-\w+|0\.0\.0\.0", re.I)


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines of a file that may be gzipped. Raises ValueError if it is no text."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(_LONGEST_LINE), ""), 1):
                if len(line) == _LONGEST_LINE:
                    raise ValueError(f"{path}, line {number} is over 1 MiB. Give one per line.")
                yield number, line
    except UnicodeDecodeError:
        raise ValueError(
            f"{path} is not UTF-8. Save it as UTF-8 or, if it is gzipped, end its name in .gz."
        ) from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}. Fetch it again.") from None


def entries_on(line: str) -> list[str]:
    """A line, without its comment, is one entry or, as in a hosts file, an address and names."""
    words = line.split()
    if len(words) > 1 and _is_address(words[0]):
        return [name for name in words[1:] if not _OWN_NAME.fullmatch(name)]
    return [line] if line else []


@lru_cache(maxsize=16)  # a list repeats one address on each of a million lines
def _is_address(word: str) -> bool:
    try:
        ipaddress.ip_address(word)
    except ValueError:
        return False
    return True
