"""Finding that a file is damaged, and fetching it again.

A check raises `Damage`. The file is then fetched again, and after `TRIES` damaged copies the user
gets a CorruptFileError. Inflating is here too, since it is how damage to gzip is found.
"""

import io
import logging
import shlex
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Self

from isal import igzip_lib

from rp2_utils.errors import CorruptFileError, storage_errors
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.source import (
    MAX_FILE_BYTES,
    MAX_LINE_BYTES,
    Source,
)

Files = Mapping[str, IO[bytes]]
TRIES = 3
# Small enough that a block is still in the processor's cache when it is parsed.
_BLOCK = 1 << 21
# Smaller pieces are gathered, since each block has a fixed cost in every step.
_LEAST_BLOCK = 1 << 19
_LEAST_READ, _MOST_READ = 1 << 12, 1 << 20
_MAGIC = b"\x1f\x8b"
log = logging.getLogger("rp2_utils")


class Damage(Exception):
    """A file failed a check. `suspects` has its path, or both paths where two files disagree.

    The damage is `final` if another copy would be no better, as when a file is past a size limit.
    """

    def __init__(
        self, cause: str, *suspects: str, final: bool = False, is_web_page: bool = False
    ) -> None:
        super().__init__(cause)
        self.suspects, self.final, self.is_web_page = suspects, final, is_web_page


class LocalFiles(dict[str, IO[bytes]]):
    """Local copies of some files, by path, for as long as the `with` block lasts."""

    def __init__(self, source: Source, fetch: Callable[[str], IO[bytes]]) -> None:
        self._fetch, self._tries = fetch, Tries(source)

    def fetch(self, paths: Iterable[str]) -> None:
        for path in paths:
            if path in self:
                self.pop(path).close()
            self[path] = self._fetch(path)

    def replace_damaged(self, damage: Damage) -> None:
        suspects = self._tries.to_fetch_again(true_cause(damage, self))
        self.fetch([path for path in suspects if path in self])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self.values():
            file.close()


class Tries:
    """Counts damaged copies file by file, so that each file gets all its tries."""

    def __init__(self, source: Source) -> None:
        self._source, self._counts = source, Counter[str]()

    def to_fetch_again(self, damage: Damage) -> list[str]:
        """The files that may be at fault. Raises CorruptFileError if other copies cannot help."""
        self._counts[path := damage.suspects[0]] += 1
        if damage.final:
            verdict = f"{damage}. Check the source."
        elif isinstance(self._source, Folder):
            repair = f"rp2 verify {shlex.quote(self._source.label)} --repair"
            verdict = (
                f"{damage}. Run `{repair}`, with --source unless it came from the public host."
            )
        elif self._counts[path] == TRIES:
            verdict = f"{damage}, on {TRIES} tries. Try again later or from another source."
        else:
            log.warning("%s: %s. Fetching it again.", path, damage)
            return list(reversed(damage.suspects))
        error = CorruptFileError.about(path, verdict)
        error.is_web_page = damage.is_web_page
        raise error from None


def true_cause(damage: Damage, files: Files) -> Damage:
    """The damage to a suspect's gzip data if there is any, or else `damage` itself.

    An altered byte can look like a wrong id long before the CRC at the file's end exposes it.
    """
    try:
        for path in damage.suspects:
            if path.endswith(".gz") and path in files and not damage.final:
                deque(inflate(files[path], path), maxlen=0)
    except Damage as deeper:
        return deeper
    return damage


def wrong_start(file: IO[bytes], expected: str, path: str) -> Damage:
    """The damage of a file that does not start as the `expected` format does."""
    file.seek(0)
    start = file.read(512)
    if not start:
        return Damage("an empty file", path)
    if start.lstrip(b"\xef\xbb\xbf \r\n\t").startswith(b"<"):
        return Damage(f"an HTML page, not {expected}", path, is_web_page=True)
    return Damage(f"not a {expected} file", path)


def past_limit(limit: str, path: str) -> Damage:
    return Damage(f"past the limit of {limit}", path, final=True)


def line_blocks(file: IO[bytes], path: str) -> Iterator[bytes]:
    """The inflated bytes of a gzip file, in blocks of whole lines."""
    # Until glibc has seen a large buffer freed, it gives each freed block back to the kernel, which
    # then has to clear new pages for the next. This one is never touched, so it takes no memory.
    bytes(8 * _BLOCK)
    pending: list[bytes | memoryview] = []
    for block in inflate(file, path):
        if sum(map(len, pending)) + (block.find(b"\n") + 1 or len(block)) > MAX_LINE_BYTES:
            raise past_limit(f"{MAX_LINE_BYTES >> 20} MiB for a line", path)
        if end := block.rfind(b"\n") + 1:
            yield b"".join([*pending, memoryview(block)[:end]])
            pending = []
        if end < len(block):
            pending.append(block[end:])
    if pending:
        yield b"".join(pending)


def inflate(file: IO[bytes], path: str) -> Iterator[bytes]:
    """Blocks of the inflated bytes. The CRC comes last, so trust none until all have come."""
    pieces: list[bytes] = []
    total = yielded = 0
    with storage_errors(path):
        for piece in _inflated_pieces(file, path):
            if (total := total + len(piece)) > MAX_FILE_BYTES:
                raise past_limit(f"{MAX_FILE_BYTES >> 30} GiB inflated", path)
            pieces.append(piece)
            if total - yielded >= _LEAST_BLOCK:
                yield b"".join(pieces)
                pieces, yielded = [], total
    if pieces:
        yield b"".join(pieces)


def _inflated_pieces(file: IO[bytes], path: str) -> Iterator[bytes]:
    """A gzip file may have any number of members, down to one for each line."""
    position, end = 0, file.seek(0, io.SEEK_END)
    while position < end or position == 0:
        file.seek(position)
        if file.read(2) != _MAGIC:
            if position:
                raise Damage("junk after the gzip data", path)
            raise wrong_start(file, "gzip", path)
        file.seek(position)
        member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        while not member.eof:
            size = _MOST_READ
            if position:  # what is read past a member's end is read again, so start with little
                size = min(size, max(_LEAST_READ, file.tell() - position))
            data = file.read(size) if member.needs_input else b""
            starved = member.needs_input and not data
            try:
                piece = member.decompress(data, min(_BLOCK, 16 * size))
            except igzip_lib.IsalError as error:
                raise Damage(f"damaged gzip data ({error})", path) from None
            if starved and not piece and not member.eof:
                raise Damage("a truncated gzip file", path)
            if piece:
                yield piece
        position = file.tell() - len(member.unused_data)
