"""Fetch one file, resuming from the last byte after any transient failure."""

import io
from collections.abc import Callable
from typing import IO

from rp2_utils.errors import CorruptFileError, storage_errors
from rp2_utils.transfer.encoding import decode_in_place
from rp2_utils.transfer.limits import BUILD_FOLDERS, MAX_FILE_BYTES
from rp2_utils.transfer.retry import Transient, Watcher
from rp2_utils.transfer.source import Body, Changed, Source, Store, Version


class Transfer:
    """Fills `file`, which may already hold the start of `version`."""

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
        self.file.seek(0, io.SEEK_END)
        self.source.retry(self.path, self._attempt, self.watcher, self.file.tell)
        decode_in_place(self.file, self.path, self.version.encoding if self.version else "")
        self.file.flush()

    def _attempt(self) -> None:
        # With no strong ETag only gzip is resumed, since its CRC would expose a splice.
        version = self.version
        resumable = version is not None and (version.is_strong or self.path.endswith(".gz"))
        offset = self.file.tell() if resumable else 0
        if version and offset and offset == version.size:
            return
        try:
            with self.source.open(self.path, offset, version) as body:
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
            self.file.write(chunk)
            self.file.flush()
            self._check_size(self.file.tell())
            self.watcher.received(len(chunk))
            self.watcher.pause()
        if body.version.size not in (None, self.file.tell()):
            raise Transient(f"cut at byte {self.file.tell()} of {body.version.size}")

    def _check_size(self, size: int) -> None:
        if size > MAX_FILE_BYTES and self.path.partition("/")[0] not in BUILD_FOLDERS:
            limit = f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB"
            raise CorruptFileError.about(self.path, f"{limit}. Check that the source is right.")


def fetch_bytes(source: Source, path: str) -> bytes:
    """For small files: lists and records."""
    file = io.BytesIO()
    Transfer(source, path, file).run()
    return file.getvalue()


def put_bytes(store: Store, path: str, data: bytes) -> None:
    with store.scratch() as file, storage_errors(f"{store.label}/{path}"):
        file.write(data)
        store.put(path, file)
