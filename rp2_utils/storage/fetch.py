"""Fetching one file, and resuming from its last byte after any failure that may pass."""

import io
import shutil
import zlib
from collections.abc import Callable
from typing import IO

from msgspec import Struct

from rp2_utils.errors import CorruptFileError, TransferError, storage_errors
from rp2_utils.storage.retry import Transient, Watcher
from rp2_utils.storage.source import (
    BUILD_FOLDERS,
    MAX_FILE_BYTES,
    Body,
    Changed,
    Source,
    Store,
    Version,
    temporary_file,
)
from rp2_utils.stored.codec import S, decode, encode

_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BLOCK = 1 << 20


class Transfer:
    """Fetches `path` into `file`, which may already hold the first bytes of `version`.

    `on_start` is called whenever the transfer starts from byte 0.
    """

    def __init__(
        self,
        source: Source,
        path: str,
        file: IO[bytes],
        watcher: Watcher | None = None,
        version: Version | None = None,
        on_start: Callable[[Version], None] | None = None,
    ) -> None:
        self.source, self.path, self.file = source, path, file
        self.watcher, self.version, self.on_start = watcher or Watcher(), version, on_start

    def run(self) -> None:
        decode_in_place(self.file, self.path, self.fetch())
        self.file.flush()

    def fetch(self) -> str:
        """Fetch the bytes as the server sends them, and return their Content-Encoding."""
        self.file.seek(0, io.SEEK_END)
        self.source.retry(self.path, self._attempt, self.watcher, self.file.tell)
        return self.version.encoding if self.version else ""

    def _attempt(self) -> None:
        # Without a strong ETag, the rest could come from another version of the file. Only gzip is
        # then resumed, since its CRC would expose that.
        version = self.version
        resumable = version is not None and (version.is_strong or self.path.endswith(".gz"))
        offset = self.file.tell() if resumable else 0
        if version and offset and offset == version.size:
            return
        try:
            with self.source.open(self.path, offset, version) as body:
                self.watcher.pause()
                if body.start == 0:
                    self._start_over(body.version)
                elif (body.start, body.version) != (offset, version):
                    raise Changed("another version or range came")
                self._copy(body)
        except Changed as change:
            self.version = None
            raise Transient(f"the file changed, or cannot be resumed ({change})") from None

    def _start_over(self, version: Version) -> None:
        self._check_size(version.size or 0)
        self.file.truncate(self.file.seek(0))
        self.version = version
        if self.on_start:
            self.on_start(version)

    def _copy(self, body: Body) -> None:
        for chunk in body.chunks:
            self.watcher.pause()  # a read may return long after its job has ended
            self.file.write(chunk)
            self.file.flush()
            self._check_size(self.file.tell())
            self.watcher.received(len(chunk))
        if body.version.size not in (None, self.file.tell()):
            raise Transient(f"cut at byte {self.file.tell()} of {body.version.size}")

    def _check_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES and self.path.partition("/")[0] not in BUILD_FOLDERS:
            limit = f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB"
            raise CorruptFileError.about(self.path, f"{limit}. Check that the source is right.")


def fetch_bytes(source: Source, path: str) -> bytes:
    """The whole content of a small file, such as a list or a record."""
    file = io.BytesIO()
    Transfer(source, path, file).run()
    return file.getvalue()


def put_bytes(store: Store, path: str, data: bytes) -> None:
    with store.scratch() as file, storage_errors(f"{store.label}/{path}"):
        file.write(data)
        store.put(path, file)


def without_plain_encodings(encoding: str) -> str:
    """A Content-Encoding, less the words that leave the bytes as they are."""
    # aws-chunked tells how boto3 uploaded the file. Some stores keep the word, and send it back.
    words = (word.strip() for word in encoding.split(","))
    return ", ".join(word for word in words if word not in ("", "identity", "aws-chunked"))


def decode_in_place(file: IO[bytes], path: str, encoding: str) -> None:
    """Undo the Content-Encoding with which the server sent the file.

    Bytes that do not decode are left as they are, and the file's own checks then refuse them.
    """
    if not (encoding := without_plain_encodings(encoding)):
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


def fetch_struct(kind: type[S], source: Source, path: str) -> S:
    """Read one of our own small files. Raises MissingFileError, Damaged or TooNew."""
    return decode(kind, fetch_bytes(source, path), f"{source.label}/{path}")


def put_struct(store: Store, path: str, value: Struct) -> None:
    put_bytes(store, path, encode(value))
