"""From what the user typed to a source or a destination."""

import logging
import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from rp2_utils import corpus
from rp2_utils.corpus.shard import PUBLIC_HOST
from rp2_utils.errors import UsageError, missing_extra, without_secrets
from rp2_utils.options import values
from rp2_utils.options.groups import ChosenSource, Network
from rp2_utils.options.parsed import parse_value
from rp2_utils.storage.folder import Folder
from rp2_utils.storage.retry import new_wait_file
from rp2_utils.storage.source import Bucket, Source, Store

DEMO = Path(corpus.__file__).with_name("demo")
log = logging.getLogger("rp2_utils")

# For each scheme: the module, the class and the extra. A module needs its cloud's own library, so
# it is imported only when it is used.
_BUCKETS = {
    "s3": ("rp2_utils.storage.s3", "S3Bucket", "s3"),
    "gs": ("rp2_utils.storage.gcs", "GcsBucket", "gcs"),
}


def source_of(chosen: ChosenSource, token: str | bool | None = None) -> Source:
    """Open the source. `token` is for the Hub, which holds the sample."""
    if chosen.place is None and chosen.is_sample:
        from rp2_utils.storage.hub import hub_source

        return hub_source("sample", token, remote_settings(chosen.network))
    place = chosen.place or PUBLIC_HOST
    if place.lower() == "demo":
        if Folder.at(Path(place).absolute()).holds_corpus():
            log.warning("demo is the packaged corpus. For the folder, write ./%s.", place)
        return Folder.at(DEMO)
    source = locate(place, chosen.network)
    if isinstance(source, Folder) and not source.holds_corpus():
        found = "holds no documents folder" if source.root.is_dir() else "is not a folder"
        found = found if source.root.exists() else "does not exist"
        hint = source.hint() or " Give the folder that holds documents/, an export, a URL, or demo."
        raise UsageError(f"the source {source.label} {found}.{hint}")
    return source


def store_at(place: object, network: Network) -> Store:
    """The folder or bucket that a command's DEST names."""
    store = locate(parse_value("DEST", place, values.text), network)
    if not isinstance(store, Store):
        raise UsageError(f"{store.label} cannot be listed or written. Give a folder.")
    if isinstance(store, Folder) and store.root.is_file():
        raise UsageError(f"{store.label} is a file. Give a folder.")
    return store


def locate(place: str, network: Network) -> Source:
    """The folder, bucket or web server at a path or URL."""
    scheme = scheme_of(place)
    if scheme in ("", "file"):
        return _folder(unquote(re.sub(r"(?i)^file://(localhost)?", "", place)) if scheme else place)
    label = label_of(place)
    if scheme in _BUCKETS:
        return _bucket(label, network)
    if scheme not in ("http", "https"):
        buckets = " or ".join(f"{one}://" for one in _BUCKETS)
        raise UsageError(f"{label}: use a folder, or an http(s)://, {buckets} address.")
    try:
        valid = bool(urlsplit(place).hostname) and urlsplit(place).port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError("the source's URL has no valid host and port. Check how it is written.")
    from rp2_utils.storage.http import HttpSource

    return HttpSource(label, url=place, **remote_settings(network))


def _folder(path: str) -> Folder:
    root = parse_value("folder", path, values.path)
    mistyped = without_secrets(path) != path or re.match(
        f"(?i)(https?|{'|'.join(_BUCKETS)}):", path
    )
    if mistyped and not os.path.exists(root):
        raise UsageError(f"{path} is neither a folder nor a URL. A URL starts like https://HOST.")
    return Folder.at(root)


def _bucket(label: str, network: Network) -> Source:
    scheme, _, rest = label.partition("://")
    bucket, _, prefix = rest.partition("/")
    if not re.fullmatch(r"[\w.-]+", bucket):
        raise UsageError(f"{label} names no bucket. Write {scheme}://BUCKET/PREFIX.")
    module, name, extra = _BUCKETS[scheme]
    try:
        kind: type[Bucket] = getattr(import_module(module), name)
    except ImportError as error:
        raise missing_extra(label, extra, error) from None
    return kind(
        label,
        bucket=bucket,
        prefix=f"{prefix}/" if prefix else "",
        anonymous=network.anonymous,
        **remote_settings(network),
    )


def scheme_of(place: str) -> str:
    match = re.match(r"([a-zA-Z][a-zA-Z0-9+]*)://", place)
    return match[1].lower() if match else ""


def label_of(url: str) -> str:
    """The URL as it is shown and stored: with no password, query or last slash."""
    rest = without_secrets(url).partition("://")[2].partition("?")[0]
    return f"{scheme_of(url)}://{rest.rstrip('/')}"


def remote_settings(network: Network) -> dict[str, Any]:
    """The fields of `Source` that come from the options."""
    return {
        "retry_for": network.retry_for,
        "timeout": network.timeout,
        "connections": network.connections or 1,
        "wait_file": new_wait_file(),
    }
