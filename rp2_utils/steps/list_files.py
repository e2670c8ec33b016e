"""Reading the text files in which users list entries: their lines, comments, and limits."""

import gzip
import ipaddress
import logging
import re
import zlib
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from rp2_utils.errors import UsageError

# The most that a list may hold. Each worker keeps it in memory.
MOST_BYTES, MOST_LINES = 200 * 10**6, 8 * 10**6
_LONGEST_LINE, _BLOCK_SIZE = 1 << 20, 1 << 20

_COMMENT = re.compile(r"(?:^|\s)#")
# What parts the cells of a table. A URL may hold these too.
_SEPARATOR = re.compile(r"[,;|]")
# The names by which a hosts file means the machine itself.
_OWN_NAME = re.compile(r"localhost\.localdomain|0\.0\.0\.0", re.I)


def check_size(what: object, size: int, lines: int) -> None:
    if size > MOST_BYTES or lines > MOST_LINES:
        raise UsageError(
            f"{what}: over the limit of {MOST_BYTES // 10**6} MB of text or {MOST_LINES:,} lines, "
            "since each worker holds it in memory. List domains or prefixes in place of their "
            "URLs, or split it. Apply the parts of a list that drops rows in several exports, one "
            "from another. For an allow list, export the same source once with each part."
        )


class ListFile:
    """A list's file, which may be gzipped. It is read once, so it may be a pipe.

    A finished build's list is spared the refusals that came after the build's release.
    """

    def __init__(self, path: Path, is_for_finished_build: bool) -> None:
        self.path, self.is_for_finished_build = path, is_for_finished_build
        self._lines_with_separator = 0
        self._first_with_second_cell: int | None = None

    def blocks(self) -> Iterator[list[str]]:
        """The lines, some thousands at a time. The limit is checked before the first is given."""
        try:
            blocks = deque(self._read())
        except UnicodeDecodeError:
            raise UsageError(
                f"{self.path} is not UTF-8. Save it as UTF-8 or, if it is gzipped, end its name "
                "in .gz."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UsageError(
                f"{self.path} is not a whole gzip file: {error}. Fetch it again."
            ) from None
        except OSError as error:
            raise UsageError(f"{self.path}: {error.strerror}. Check the path.") from None
        while blocks:
            yield blocks.popleft().decode().removesuffix("\n").split("\n")

    def _read(self) -> Iterator[bytes]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        size = lines = 0
        self.check_size(self.path.stat().st_size, lines)
        with opener(self.path, "rt", encoding="utf-8-sig") as file:
            while text := file.read(_BLOCK_SIZE):
                block = (text + file.readline(_LONGEST_LINE)).encode()
                if len(block) - block.rfind(b"\n", 0, -1) > _LONGEST_LINE:
                    number = lines + block.count(b"\n", 0, -1) + 1
                    raise UsageError(
                        f"{self.path}, line {number} is over 1 MiB. Give one entry on each line."
                    )
                size, lines = size + len(block), lines + block.count(b"\n")
                self.check_size(size, lines)
                yield block

    def check_size(self, size: int, lines: int) -> None:
        if not self.is_for_finished_build:
            check_size(self.path, size, lines)

    def written_on(self, line: str, number: int) -> list[str]:
        """A line holds one entry, or none or, as in a hosts file, an address and several."""
        if "#" in line and (comment := _COMMENT.search(line)):
            line = line[: comment.start()]
        # A spreadsheet quotes a cell, and ends the line with its empty cells.
        cell = line.strip().rstrip(",;").rstrip()
        if cell[:1] == cell[-1:] == '"':
            cell = cell[1:-1].strip()
        elif "/" in cell and _SEPARATOR.search(line):
            self._lines_with_separator += 1
            if not self._first_with_second_cell and _SEPARATOR.search(cell):
                self._first_with_second_cell = number
        words = cell.split()
        if len(words) < 2 or not _is_address(words[0]):
            return [cell] if cell else []
        names = cell.partition("#")[0].split()[1:]
        # A name without a dot is that of a local machine.
        return [name for name in names if "." in name and not _OWN_NAME.fullmatch(name)]

    def check_is_no_table(self, urls: int) -> None:
        """Call it after the last line, with the number of URLs and prefixes that the lines gave."""
        if not (first := self._first_with_second_cell):
            return
        if self._lines_with_separator > max(1, urls / 2) and not self.is_for_finished_build:
            raise UsageError(
                f"{self.path} is a table: most of its URLs have a comma, a semicolon or a |. Keep "
                "only the column of URLs. If these are part of the URLs, put each in double quotes."
            )
        logging.getLogger("rp2_utils").warning(
            "%s has URLs with a comma, a semicolon or a |, first on line %d. All that follows it "
            "is taken for part of the URL, so remove any further columns.",
            *(self.path, first),
        )


@lru_cache(maxsize=16)  # a list repeats one address on each of a million lines
def _is_address(word: str) -> bool:
    try:
        ipaddress.ip_address(word)
    except ValueError:
        return False
    return True
