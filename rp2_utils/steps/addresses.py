"""The normal forms in which hosts and URLs are compared."""

import re
import unicodedata
from contextlib import suppress
from functools import lru_cache
from urllib.parse import quote, unquote, unquote_to_bytes

import idna

# The scheme, the host with its port, the path and the query. Every text matches.
URL_PARTS = re.compile(r"((?:[a-zA-Z][\w+.-]*+:)?//|)(?:[^/?#@]*+@)?([^/?#]*)([^?#]*)([^#]*)")
# The characters that a path or a query may hold as they are.
_ALLOWED = r"A-Za-z0-9_.~!$&'()*+,/:;=?@\[\]-"
_ESCAPE_OR_UNSAFE = re.compile(rf"%[0-9a-fA-F]{{2}}|[^%{_ALLOWED}]+")
# One escaped ASCII character, or others with the letter that they may be an accent of.
_ESCAPED_LETTERS = re.compile(r"%[0-7][0-9A-F]|[A-Za-z]?(?:%[89A-F][0-9A-F])+")
# In a path, these mean the same whether they are escaped or not.
_SAME_IF_ESCAPED = "!$'()*,:@"
# Nearly all of the corpus's URLs, whose host and rest need no change.
_PLAIN_URL = re.compile(rf"https?://([a-z0-9.-]++)(?<!\.)(/[{_ALLOWED}]*+)")


def url_key(url: str) -> str:
    """The form under which a document's URL equals a URL in a list.

    Pools store a hash of it, so it must never change.
    """
    host, rest = host_and_rest(url)
    return page_key(host, rest)


def host_and_rest(url: str) -> tuple[str, str]:
    """A URL's `plain_host`, and its path and query with escapes spelled in one way."""
    if plain := _PLAIN_URL.fullmatch(url):
        return plain[1], plain[2]
    host, path, query = URL_PARTS.match(url).group(2, 3, 4)  # type: ignore[union-attr]
    path, query = (_ESCAPE_OR_UNSAFE.sub(_escaped, part) for part in (path, query))
    return plain_host(host), _ESCAPED_LETTERS.sub(_folded, path) + query


def page_key(host: str, rest: str) -> str:
    """`url_key`, from what `host_and_rest` gives."""
    if "?" in rest:
        path, _, query = rest.partition("?")
        rest = f"{path.rstrip('/')}?{query}" if query else path
    return f"//{host.removeprefix('www.')}{rest.rstrip('/,;')}"


def prefixed_key(host: str, rest: str) -> str:
    """The form of a URL that starts with the `prefix_key` of each prefix that covers it.

    Its path ends in a slash, so that example.org/user/* covers example.org/user too.
    """
    path, mark, query = rest.partition("?")
    return f"//{host.removeprefix('www.')}{path.rstrip('/')}/{mark}{query}"


def prefix_key(host: str, rest: str) -> str:
    """The form of a prefix, given without its star."""
    return prefixed_key(host, rest) if "?" in rest else f"//{host.removeprefix('www.')}{rest}"


def plain_host(host: str) -> str:
    """In lower case and ASCII, without a last dot or the port that a scheme implies."""
    if ":" in host:
        name, _, port = host.rpartition(":")
        if port in ("", "80", "443"):
            host = name
        elif port.isascii() and port.isdecimal():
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


def _folded(found: re.Match[str]) -> str:
    try:
        letters = unquote(found[0], errors="strict")
    except UnicodeError:
        return found[0]
    return quote(unicodedata.normalize("NFC", letters), _SAME_IF_ESCAPED)
