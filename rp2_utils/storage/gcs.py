"""Google Cloud Storage, through its own client with its own retries off."""

import base64
import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import IO, Any
from urllib.parse import quote

import google.auth
import google.auth.exceptions as auth_errors
import google_crc32c
from google.api_core.exceptions import GoogleAPICallError, from_http_response
from google.auth.credentials import AnonymousCredentials
from google.auth.transport.requests import AuthorizedSession, Request
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption
from urllib3.exceptions import ProtocolError, ReadTimeoutError

from rp2_utils.errors import AccessError, MissingFileError, UsageError, without_secrets
from rp2_utils.storage import clients
from rp2_utils.storage.http import (
    CONNECTION_ERRORS,
    broken,
    get,
    is_caused_by,
    is_transient,
    refusal,
    widen,
)
from rp2_utils.storage.retry import Transient, retry
from rp2_utils.storage.source import PART_BYTES, Body, Bucket, Page, Retried, Version

# The status for a part that is not the last.
_INCOMPLETE = 308
_TO_READ = "Reading needs storage.objects.get."
_TO_LIST = "Listing needs storage.objects.list. For a source, a `listing` of the shards avoids it."
_TO_WRITE = "Writing needs storage.objects.create, and storage.objects.delete to replace a file."
_TO_DELETE = "Deleting needs storage.objects.delete."


@dataclass(frozen=True)
class GcsBucket(Bucket):
    @contextmanager
    def _calling(self, what: str, needs: str) -> Iterator[tuple[Any, Any]]:
        """Yield the client and its HTTP session, and turn their errors into ours.

        `needs` names the permission that the request takes, for the message if it is denied.
        """
        try:
            yield self._client()
        except GoogleAPICallError as error:
            headers = getattr(error.response, "headers", {})
            raise refusal(what, error.code or 500, error.message[:300], headers, needs) from None
        except (*CONNECTION_ERRORS, json.JSONDecodeError, DataCorruption) as error:
            raise broken(what, error) from None
        except auth_errors.GoogleAuthError as error:
            causes = (error, error.__cause__)
            if error.retryable or any(isinstance(e, auth_errors.TransportError) for e in causes):
                raise broken(what, error) from None
            raise AccessError(
                f"{what}: {without_secrets(error)} Check the Google credentials for {self.label}. "
                "For a public bucket, pass anonymous=True (--anonymous)."
            ) from None

    def _client(self) -> tuple[Any, Any]:
        key = (self.anonymous, clients.environment("GOOGLE_", "GCE_", "STORAGE_", "CLOUDSDK_"))

        def find_credentials() -> Any:
            if self.anonymous:
                return AnonymousCredentials()
            return google.auth.default(
                scopes=storage.Client.SCOPE, request=_Lookup(self.retry_for)
            )[0]

        def connect() -> tuple[Any, Any]:
            credentials = clients.client(("gcs credentials", key), find_credentials)
            lookup = _Lookup(self.retry_for)
            if not credentials.valid:
                credentials.refresh(lookup)
            # After a 401, try once with a fresh token. An anonymous client has no token.
            refreshes = 0 if self.anonymous else 1
            session = widen(
                AuthorizedSession(credentials, max_refresh_attempts=refreshes, auth_request=lookup)
            )
            # Credentials are passed in, or else the client would go anonymous on an emulator.
            return storage.Client(project=None, credentials=credentials, _http=session), session

        gcs, session = clients.client(("gcs", key), connect)
        return gcs, session

    @contextmanager
    def open(
        self, path: str, offset: int, version: Version | None, stop: int | None = None
    ) -> Iterator[Body]:
        # The client's own downloader hides the HTTP reply, which we need in order to resume a
        # transfer and to notice a stall.
        with self._calling(path, _TO_READ) as (gcs, session):
            name = quote(self.prefix + path, safe="")
            url = f"{gcs.api_endpoint}/download/storage/v1/b/{self.bucket}/o/{name}?alt=media"
            # Without this, GCS inflates an object that was stored with Content-Encoding: gzip.
            headers = {"Accept-Encoding": "gzip"} if path.endswith(".gz") else {}
            with get(
                session, url, headers, path, offset, version, self.timeout, _TO_READ, stop
            ) as body:
                yield body

    def _page(self, prefix: str, token: str | None) -> Page:
        try:
            with self._calling(self.label, _TO_LIST) as (gcs, _):
                blobs = gcs.list_blobs(
                    self.bucket, prefix=prefix, page_token=token, retry=None, timeout=self.timeout
                )
                page = next(blobs.pages)
        except MissingFileError:
            raise UsageError(f"{self.label}: there is no such bucket. Check the name.") from None
        if not page.raw_page:
            raise Transient("the reply is not a listing")
        objects = [(blob.name, blob.size, blob.crc32c or blob.etag) for blob in page]
        return objects, blobs.next_page_token

    def _upload(self, key: str, file: IO[bytes]) -> None:
        size = file.seek(0, io.SEEK_END)
        with self._calling(key, _TO_WRITE) as (gcs, _):
            blob = gcs.bucket(self.bucket).blob(key)
            blob.upload_from_file(file, rewind=True, size=size, retry=None, timeout=self.timeout)

    def _upload_in_parts(self, key: str, file: IO[bytes], size: int, retried: Retried) -> None:
        # With its retries off, the client's uploader starts again from byte 0 after any fault.
        checksum = google_crc32c.Checksum()
        file.seek(0)
        while block := file.read(1 << 20):
            checksum.update(block)

        def begin() -> Any:
            with self._calling(key, _TO_WRITE) as (gcs, _):
                blob = gcs.bucket(self.bucket).blob(key)
                # GCS then refuses to complete the upload if the bytes have another checksum.
                blob.crc32c = base64.b64encode(checksum.digest()).decode()
                return blob.create_resumable_upload_session(
                    size=size, retry=None, timeout=self.timeout
                )

        url, has_failed = retried(begin), False

        def send(start: int) -> int | None:
            nonlocal has_failed
            # Some of a failed part may have arrived, so ask GCS how many bytes it holds.
            held = self._put_part(key, url, b"", 0, size) if has_failed else start
            if held == start:
                has_failed = True
                file.seek(start)
                held = self._put_part(key, url, file.read(PART_BYTES), start, size)
            if held in (start, size):
                raise Transient(f"the part from byte {start} was not taken")
            has_failed = False
            return held

        position: int | None = 0
        while position is not None:
            position = retried(partial(send, position))

    def _put_part(self, key: str, url: str, part: bytes, start: int, size: int) -> int | None:
        """Send a part, and return how many bytes GCS holds, or None once the upload is complete.

        An empty part only asks for that number.
        """
        span = f"{start}-{start + len(part) - 1}" if part else "*"
        headers = {"Content-Range": f"bytes {span}/{size}"}
        with self._calling(key, _TO_WRITE) as (_, session):
            reply = session.put(url, data=part, headers=headers, timeout=self.timeout)
            if reply.status_code in (200, 201):
                reply.json()  # raises if the 200 came with a proxy's web page, and not from GCS
                return None
            if reply.status_code != _INCOMPLETE:
                raise from_http_response(reply)
        held = re.fullmatch(r"bytes=0-(\d+)", reply.headers.get("range", ""))
        return int(held[1]) + 1 if held else 0

    def _remove(self, key: str) -> None:
        with suppress(MissingFileError), self._calling(key, _TO_DELETE) as (gcs, _):
            gcs.bucket(self.bucket).delete_blob(key, retry=None, timeout=self.timeout)


class _Lookup(Request):
    """Retries each request for credentials. google-auth reports one 429 as "no credentials"."""

    def __init__(self, retry_for: float) -> None:
        super().__init__()
        self._retry_for = retry_for

    def __call__(self, url: str, *args: Any, **kwargs: Any) -> Any:
        attempt = partial(self._attempt, url, *args, **kwargs)
        return retry("looking up credentials for GCS", attempt, self._retry_for)

    def _attempt(self, url: str, *args: Any, **kwargs: Any) -> Any:
        try:
            reply = super().__call__(url, *args, **kwargs)
        except auth_errors.TransportError as error:
            # Outside Google's cloud there is no metadata server, so a failure to connect is final.
            # A reset or a stalled reply shows that there is one, and is tried again.
            if is_caused_by(error, ProtocolError, ReadTimeoutError):
                raise Transient(str(error)) from None
            raise
        if is_transient(reply.status):
            raise refusal(url, reply.status, f"from {url}", reply.headers)
        return reply
