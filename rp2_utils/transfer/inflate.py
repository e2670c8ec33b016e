"""The lines of a gzip file, checked as they are inflated, in bounded memory."""

import io
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO

from isal import igzip_lib

from rp2_utils.errors import storage_errors
from rp2_utils.transfer.damage import Damage, wrong_start
from rp2_utils.transfer.limits import MAX_FILE_BYTES, MAX_LINE_BYTES

# Small enough that a block is still in the processor's cache when it is parsed.
BLOCK = 1 << 21
_READ = 1 << 20
_MAGIC = b"\x1f\x8b"


def inflate(file: IO[bytes], path: str) -> Iterator[bytes]:
    """Blocks of the inflated bytes. They are known to be right only once the last has come."""
    position, total = 0, 0
    with storage_errors(path):
        end = file.seek(0, io.SEEK_END)
        while position < end or position == 0:
            file.seek(position)
            if file.read(2) != _MAGIC:
                if position:
                    raise Damage("junk after the gzip data", path)
                raise wrong_start(file, "gzip", path)
            file.seek(position)
            member = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
            while not member.eof:
                data = file.read(_READ) if member.needs_input else b""
                starved = member.needs_input and not data
                try:
                    block = member.decompress(data, BLOCK)
                except igzip_lib.IsalError as error:
                    raise Damage(f"damaged gzip data ({error})", path) from None
                if starved and not block and not member.eof:
                    raise Damage("a truncated gzip file", path)
                if (total := total + len(block)) > MAX_FILE_BYTES:
                    raise past_limit(f"{MAX_FILE_BYTES >> 30} GiB inflated", path)
                if block:
                    yield block
            position = file.tell() - len(member.unused_data)


def line_blocks(file: IO[bytes], path: str) -> Iterator[bytes]:
    """Blocks that each end where a line does."""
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


@contextmanager
def finding_true_cause(files: Mapping[str, IO[bytes]]) -> Iterator[None]:
    """An altered gzip byte can look like a wrong id long before the CRC gives it away."""
    try:
        yield
    except Damage as damage:
        for path in damage.suspects:
            if path.endswith(".gz") and path in files and not damage.final:
                deque(inflate(files[path], path), maxlen=0)
        raise


def past_limit(limit: str, path: str) -> Damage:
    return Damage(f"past the limit of {limit}", path, final=True)
