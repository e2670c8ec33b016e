"""The public host, an HTTP mirror, or the Hub."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import requests
import urllib3

from rp2_utils.errors import AccessError, TransferError, without_secrets
from rp2_utils.transfer import clients
from rp2_utils.transfer.hints import level_hint
from rp2_utils.transfer.replies import body_of, broken, refusal, stated_reason
from rp2_utils.transfer.source import Body, Source, Version

CONNECTION_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)
_HOPELESS = (
    requests.TooManyRedirects,
    requests.exceptions.InvalidURL,
    requests.exceptions.InvalidSchema,
    requests.exceptions.MissingSchema,
)


class _Adapter(requests.adapters.HTTPAdapter):
    """Sends a body in blocks. A socket's timeout would otherwise cover the whole of it."""

    def send(self, request: requests.PreparedRequest, *args: Any, **kwargs: Any) -> Any:
        if isinstance(body := request.body, bytes):
            request = request.copy()
            request.body = io.BytesIO(body)  # type: ignore[assignment]
        return super().send(request, *args, **kwargs)


def widen(session: requests.Session) -> requests.Session:
    for scheme in ("http://", "https://"):
        session.mount(scheme, _Adapter(pool_maxsize=clients.POOL_SIZE))
    return session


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
) -> Iterator[Body]:
    headers = {"Accept-Encoding": "identity", **headers}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if version and version.is_strong:
            headers["If-Match"] = version.etag
    try:
        with _send(session, url, headers, path, timeout) as reply:
            if reply.status_code not in (200, 206):
                place = without_secrets(url).removesuffix(path).rstrip("/")
                reason = f"{reply.reason or ''}{_explanation(reply)} from {place}"
                raise refusal(path, reply.status_code, reason, reply.headers, needs)
            yield body_of(reply.status_code, reply.headers, reply.raw, timeout)
    except CONNECTION_ERRORS as error:
        raise broken(path, error) from None


def _explanation(reply: requests.Response) -> str:
    if reply.status_code not in (400, 401, 402, 403):
        return ""
    try:
        stated = stated_reason(reply.raw.read(4096, decode_content=True))
    except CONNECTION_ERRORS:
        return ""
    return f" ({stated})" if stated else ""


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
