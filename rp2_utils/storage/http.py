"""Web servers as sources, and what HTTP replies mean for every source."""

import io
import math
import re
import ssl
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import Any

import requests
import urllib3
from urllib3.util.ssl_match_hostname import CertificateError

from rp2_utils.errors import AccessError, MissingFileError, TransferError, without_secrets
from rp2_utils.storage import clients
from rp2_utils.storage.pace import TooSlow, paced
from rp2_utils.storage.retry import Blocked, Transient
from rp2_utils.storage.source import Body, Changed, Source, Version, level_hint

# A 400 that says any of this is about the account, and would come for every file.
_ABOUT_THE_ACCOUNT = re.compile(
    r"credential|token|authori[sz]|authenticat|signature|billing|requester.?pays|user.?project",
    re.IGNORECASE,
)
CONNECTION_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)
# Errors that another try cannot cure.
_HOPELESS = (
    requests.TooManyRedirects,
    requests.exceptions.InvalidURL,
    requests.exceptions.InvalidSchema,
    requests.exceptions.MissingSchema,
)


@dataclass(frozen=True)
class HttpSource(Source):
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)

    @contextmanager
    def open(self, path: str, offset: int, version: Version | None) -> Iterator[Body]:
        session = clients.client("http", lambda: widen(requests.Session()))
        base, mark, query = self.url.partition("?")
        url = f"{base.rstrip('/')}/{path}{mark}{query}"
        with get(session, url, self.headers, path, offset, version, self.timeout) as body:
            yield body

    def hint(self) -> str:
        return level_hint(self.label)


@contextmanager
def get(
    session: requests.Session,
    url: str,
    headers: Mapping[str, str],
    path: str,
    offset: int,
    version: Version | None,
    timeout: float,
    needs: str = "",
    stop: int | None = None,
) -> Iterator[Body]:
    """Send one GET for the file from `offset`, and turn every failure into one of our errors."""
    headers = {"Accept-Encoding": "identity", **headers}
    if offset or stop:
        headers["Range"] = byte_range(offset, stop)
        if version and version.is_strong:
            headers["If-Match"] = version.etag
    try:
        with _send(session, url, headers, path, timeout) as reply:
            if reply.status_code not in (200, 206):
                place = without_secrets(url).removesuffix(path).rstrip("/")
                reason = f"{reply.reason or ''}{_explanation(reply)} from {place}"
                raise refusal(path, reply.status_code, reason, reply.headers, needs)
            yield body_of(reply.status_code, reply.headers, reply.raw)
    except CONNECTION_ERRORS as error:
        raise broken(path, error) from None


def byte_range(offset: int, stop: int | None) -> str:
    return f"bytes={offset}-{stop - 1 if stop else ''}"


def _send(
    session: requests.Session, url: str, headers: dict[str, str], path: str, timeout: float
) -> requests.Response:
    try:
        return session.get(url, headers=headers, stream=True, timeout=timeout)
    except _HOPELESS as error:
        cure = "Check the source's URL and the proxy settings."
        raise TransferError.about(path, f"{without_secrets(error)} {cure}") from None
    except CONNECTION_ERRORS:
        raise
    except OSError as error:  # requests' way to say that the CA bundle is not there
        raise AccessError(f"{path}: {error}. Check REQUESTS_CA_BUNDLE.") from None


def body_of(status: int, headers: Mapping[str, str], raw: Any) -> Body:
    """The body of a 200 or 206 reply.

    `raw` is the urllib3 response. It is read undecoded, so that its bytes can be counted against
    Content-Length.
    """
    start, length = "0", headers.get("content-length", "")
    if status == 206:
        span = re.fullmatch(r"bytes (\d+)-\d+/(\d+|\*)", headers.get("content-range", "").strip())
        if not span:
            raise Changed("a partial reply with no usable Content-Range")
        start, length = span.groups()
    size = int(length) if length.isdecimal() else None
    encoding = headers.get("content-encoding", "").strip().lower()
    version = Version(headers.get("etag", ""), headers.get("last-modified", ""), size, encoding)
    return Body(int(start), version, _chunks(raw))


def _chunks(raw: Any) -> Iterator[bytes]:
    # read1 returns whatever has arrived, so a transfer that fails later can resume after it.
    while chunk := raw.read1(1 << 20, decode_content=False):
        yield chunk


def refusal(
    what: str, status: int, reason: str, headers: Mapping[str, str], needs: str = ""
) -> Exception:
    """The error to raise for a reply that is not the file. Header names are in lower case.

    `needs` says which permission the request takes.
    """
    cause = without_secrets(f"HTTP {status} {reason}".strip())
    if headers.get("cf-mitigated") == "challenge":
        cause += ": Cloudflare takes us for a robot, so use fewer connections and workers"
        return Blocked(cause, _retry_after(headers), throttled=True)
    if is_transient(status):
        return Transient(cause, _retry_after(headers), throttled=status in (429, 503))
    if status in (412, 416):
        return Changed(cause)
    if status in (404, 410):
        return MissingFileError.about(what, cause)
    if status == 403 and needs:
        return AccessError(f"{what}: {cause}. {needs}")
    if status in (401, 402, 403, 407) or (status == 400 and _ABOUT_THE_ACCOUNT.search(reason)):
        return AccessError(f"{what}: {cause}. Check the credentials and what they may access.")
    return TransferError.about(what, f"{cause}. Check that the source is right.")


def is_transient(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


def _retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that Retry-After asks for, or 0. The header holds a number or a date."""
    value = headers.get("retry-after", "")
    try:
        seconds = float(value)
    except ValueError:
        # Compare the date with the server's own clock if it gives one, since ours may differ.
        then, now = parsedate_tz(value), parsedate_tz(headers.get("date", ""))
        seconds = mktime_tz(then) - (mktime_tz(now) if now else time.time()) if then else 0
    return max(seconds, 0.0) if math.isfinite(seconds) else 0.0


def _explanation(reply: requests.Response) -> str:
    """The service's own reason for a denial, in brackets, or "" if its reply gives none."""
    if reply.status_code not in (400, 401, 402, 403):
        return ""
    try:
        text = reply.raw.read(4096, decode_content=True).decode(errors="replace")
    except CONNECTION_ERRORS:
        return ""
    found = re.search(r'"message"\s*:\s*"([^"]+)|<Details>([^<]+)|<Message>([^<]+)', text)
    if found:
        text = "".join(filter(None, found.groups()))
    elif text.lstrip().startswith("<"):  # a web page, whose markup would explain nothing
        return ""
    stated = " ".join("".join(c if c.isprintable() else " " for c in text).split())[:300]
    return f" ({stated})" if stated else ""


def broken(what: str, error: Exception) -> Exception:
    """The error to raise when the connection itself failed."""
    cause = without_secrets(f"{type(error).__name__}: {error}")
    if is_caused_by(error, TooSlow):
        return Transient("timed out: the reply comes only a few bytes at a time")
    if is_caused_by(error, ssl.SSLCertVerificationError, CertificateError):
        return AccessError(
            f"{what}: the server's certificate was refused ({cause}). To trust a private CA, "
            "set REQUESTS_CA_BUNDLE, or AWS_CA_BUNDLE for S3."
        )
    # http.client raises a plain OSError here, with the proxy's status in its text alone.
    if re.search(r"Tunnel connection failed: 40[137]", cause):
        return AccessError(f"{what}: the proxy refused ({cause}). Check HTTPS_PROXY.")
    return Transient(cause)


def is_caused_by(error: BaseException, *kinds: type[BaseException]) -> bool:
    """Whether the error is of these kinds, or wraps one that is, as a cause or an argument."""
    waiting: list[object] = [error]
    seen = set()
    while waiting:
        if isinstance(one := waiting.pop(), kinds):
            return True
        if isinstance(one, BaseException) and id(one) not in seen:
            seen.add(id(one))
            waiting += [one.__cause__, one.__context__, *one.args]
    return False


def widen(session: requests.Session) -> requests.Session:
    """Give the session a pool that is large enough for any number of `connections`."""
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(pool_maxsize=clients.POOL_SIZE))
    return session


class _Adapter(requests.adapters.HTTPAdapter):
    """Makes the timeout limit a stall, in both directions."""

    def init_poolmanager(self, *args: Any, **kwargs: Any) -> None:
        super().init_poolmanager(*args, **kwargs)
        self.poolmanager.pool_classes_by_scheme = paced(self.poolmanager.pool_classes_by_scheme)

    def proxy_manager_for(self, *args: Any, **kwargs: Any) -> Any:
        manager = super().proxy_manager_for(*args, **kwargs)
        manager.pool_classes_by_scheme = paced(manager.pool_classes_by_scheme)
        return manager

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> Any:
        # A file is sent in blocks, so that the timeout applies to each and not to all.
        if isinstance(body := request.body, bytes):
            request = request.copy()
            request.body = io.BytesIO(body)  # type: ignore[assignment]
        return super().send(request, *args, **kwargs)
