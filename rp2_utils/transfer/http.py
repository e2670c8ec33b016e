"""The public host, an HTTP mirror, or the Hub."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import requests
import urllib3

from rp2_utils.corpus.shard import HUB_REPOSITORY
from rp2_utils.errors import AccessError, TransferError
from rp2_utils.transfer import clients
from rp2_utils.transfer.levels import level_hint
from rp2_utils.transfer.replies import body_of, broken, refusal
from rp2_utils.transfer.retry import without_secrets
from rp2_utils.transfer.source import Body, Source, Version

CONNECTION_ERRORS = (requests.RequestException, urllib3.exceptions.HTTPError)
_HOPELESS = (
    requests.TooManyRedirects,
    requests.exceptions.InvalidURL,
    requests.exceptions.InvalidSchema,
    requests.exceptions.MissingSchema,
)


def widen(session: requests.Session) -> requests.Session:
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=clients.POOL_SIZE))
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
) -> Iterator[Body]:
    headers = {"Accept-Encoding": "identity", **headers}
    if offset:
        headers["Range"] = f"bytes={offset}-"
        if version and version.is_strong:
            headers["If-Match"] = version.etag
    try:
        with _send(session, url, headers, path, timeout) as reply:
            if reply.status_code not in (200, 206):
                reason = f"{reply.reason or ''} from {without_secrets(url).removesuffix(path)}"
                raise refusal(path, reply.status_code, reason.rstrip("/"), reply.headers)
            yield body_of(reply.status_code, reply.headers, reply.raw, timeout)
    except CONNECTION_ERRORS as error:
        raise broken(path, error) from None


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


def hub_source(folder: str, retry_for: float, timeout: float, token: str | bool | None) -> Source:
    """A folder of the producer's Hub repository.

    huggingface_hub gives the address and the token. Its own downloader would send HEAD requests,
    and would bypass our retries and validation.
    """
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/") or None
    url = hf_hub_url(HUB_REPOSITORY, folder, repo_type="dataset", endpoint=endpoint)
    headers = build_hf_headers(token=token, library_name="rp2_utils")
    return HttpSource(without_secrets(url), retry_for, timeout, url, headers)
