"""Undoing a Content-Encoding that the server applied though we asked for none."""

import shutil
import zlib
from typing import IO

from rp2_utils.errors import TransferError
from rp2_utils.transfer.limits import MAX_FILE_BYTES
from rp2_utils.transfer.scratch import temporary_file

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BLOCK = 1 << 20


def decode_in_place(file: IO[bytes], path: str, encoding: str) -> None:
    """Bytes that do not decode are left as they are, for the file's own checks to refuse."""
    # aws-chunked tells how boto3 uploaded the file. Some stores keep the word, and send it back.
    words = (word.strip() for word in encoding.split(","))
    encoding = ", ".join(word for word in words if word not in ("", "identity", "aws-chunked"))
    if not encoding:
        return
    if encoding not in ("gzip", "x-gzip", "deflate"):
        cure = "Have the server send files as they are, or with gzip."
        raise TransferError.about(path, f"sent with Content-Encoding {encoding}. {cure}")
    file.seek(0)
    decoder = zlib.decompressobj(_GZIP_OR_ZLIB)
    with temporary_file() as decoded:
        while not decoder.eof and decoded.tell() <= MAX_FILE_BYTES:
            data = decoder.unconsumed_tail or file.read(_BLOCK)
            try:
                block = decoder.decompress(data, _BLOCK)
            except zlib.error:
                return
            # Servers often label a .gz file as encoded, and send it unchanged.
            is_start = block and not decoded.tell()
            if is_start and path.endswith(".gz") and not block.startswith(_GZIP_MAGIC):
                return
            if not data and not block:
                return
            decoded.write(block)
        if decoder.eof:
            decoded.seek(0)
            file.truncate(file.seek(0))
            shutil.copyfileobj(decoded, file)
