"""The normal forms in which hosts and URLs are compared."""

import re
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote_to_bytes

import idna

# The scheme, the host with its port, the path and the query. Every text matches.
URL_PARTS = re.compile(r"((?:[a-zA-Z][\w+.-]*:)?//|)(?:[^/?#@]*@)?([^/?#]*)([^?#]*)([^#]*)")
# Those characters that a URL may hold as they are, beside letters, digits and _.-~
_RESERVED = "!#$&'()*+,/:;=?@[]"
_ESCAPE_OR_UNSAFE = re.compile(rf"%[0-9a-fA-F]{{2}}|[^A-Za-z0-9_.~%{re.escape(_RESERVED)}-]+")


def url_key(url: str) -> str:
    """The form under which a document's URL equals a URL in a list.

    Pools store a hash of it, so it must never change.
    """
    host, rest = host_and_rest(url)
    return page_key(host, rest)


def host_and_rest(url: str) -> tuple[str, str]:
    """A URL's `plain_host`, and its path and query with escapes spelled in one way."""
    host, path, query = URL_PARTS.match(url).group(2, 3, 4)  # type: ignore[union-attr]
    return plain_host(host), _ESCAPE_OR_UNSAFE.sub(_escaped, path + query)


def page_key(host: str, rest: str) -> str:
    """`url_key`, from what `host_and_rest` gives."""
    if "/?" in rest:
        path, mark, query = rest.partition("?")
        rest = path.rstrip("/") + mark + query
    return f"//{host.removeprefix('www.')}{rest.rstrip('/,;')}"


def plain_host(host: str) -> str:
    """In lower case and ASCII, without a last dot or the port that a scheme implies."""
    if ":" in host:
        name, _, port = host.rpartition(":")
        if port in ("", "80", "443"):
            host = name
        elif port.isdecimal():
            return f"{_plain_name(name)}:{port}"
    return _plain_name(host)


def _plain_name(name: str) -> str:
    if name.isascii() and "%" not in name:
        return name.lower().rstrip(".")
    return _in_ascii(name).rstrip(".")


@lru_cache(maxsize=1 << 12)
def _in_ascii(name: str) -> str:
    """The name under IDNA 2008, mapped as browsers do, so that ß stays a letter of its own.

    Labels are not validated: sites exist whose names have an underscore or an emoji.
    """
    with suppress(UnicodeError):
        name = unquote_to_bytes(name).decode()
        name = idna.uts46_remap(name, std3_rules=False)
    labels = name.lower().split(".")
    return ".".join(
        label if label.isascii() else f"xn--{label.encode('punycode').decode()}" for label in labels
    )


def _escaped(found: re.Match[str]) -> str:
    """A browser shows and copies letters that the corpus has in percent form."""
    text = found[0]
    return quote(unquote_to_bytes(text) if text[0] == "%" else text.encode(errors="replace"), "")
