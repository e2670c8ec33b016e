"""One entry of a list: its kind, the name that reports give it, and the key that it matches."""

import re
from functools import lru_cache

import idna

from rp2_utils.corpus.shard import Shard
from rp2_utils.steps.addresses import (
    URL_PARTS,
    host_and_rest,
    page_key,
    plain_host,
    prefix_key,
    url_key,
)

DOMAIN, PREFIX, URL, ID, DIGEST = KINDS = "domain", "URL prefix", "URL", "id", "digest"
SITES = (DOMAIN, PREFIX)

# The kind, the name and the key. The name, written as an entry, gives the same three.
Entry = tuple[str, str, str]

_DIGEST = re.compile(r"sha1:([a-z2-7]{32})")
_ID = re.compile(r"([^/]+/[^/]+/[^/]+\.json\.gz)/(\d{1,9})")
_DOMAIN = re.compile(r"(\*?\.)?([^/]+?)\.?")
_NAME = re.compile(r"[\w-]+(?:\.[\w-]+)*")
_HOST = re.compile(r"(?:\[[0-9a-f:.]+\]|([^:]+?)\.?)(?::\d*)?")
# What is no single URL: white space, or several cells or URLs.
_NOT_ONE_URL = re.compile(r'\s|"[,;]|[,;]"|[,;]https?://', re.IGNORECASE)

_IP_RANGE = re.compile(r"[0-9]{1,3}(?:\.[0-9]{1,3}){3}/[0-9]{1,2}(?!\S)")

_PLAIN_NAME = r"[a-z0-9_-]++(?:\.[a-z0-9_-]++)+"
_PLAIN_LINE = re.compile(
    rf"(?:(?:0\.0\.0\.0[ \t](?!0\.|localhost))?({_PLAIN_NAME})"
    r"|(sha1:[A-Z2-7]{32})"
    rf"|(?!{_IP_RANGE.pattern})"
    rf"((?:https?://)?({_PLAIN_NAME})(/[A-Za-z0-9_.~/?=&+:@-]*+)(\*)?))"
    r"(?: ++#.*)?"
)


def plain_entry(line: str) -> Entry | None:
    """A quick way to the entry of a line that needs no cleaning, as most lines of long lists."""
    if not (match := _PLAIN_LINE.fullmatch(line)):
        return None
    domain, digest, url, host, rest, star = match.groups()
    if domain:
        return DOMAIN, domain, domain
    if digest:
        return DIGEST, digest, digest
    return (PREFIX, url, prefix_key(host, rest)) if star else (URL, url, page_key(host, rest))


def parse_entry(written: str) -> Entry:
    """Raises ValueError for what is no entry."""
    lowered = written.lower()
    if "/" in written:
        entry = _id(lowered) or _url(written)
    elif match := _DIGEST.fullmatch(lowered):
        entry = DIGEST, (digest := digest_key(match[1])), digest
    else:
        entry = _domain(lowered)
    if not entry:
        start, mark, _ = written[:80].partition("?")  # no message shows a query
        shown = f"{start}?..." if mark else start
        raise ValueError(f"{shown!r} is no domain, URL, id or digest. {_cure(written)}")
    return entry


def check_is_no_pattern(written: str) -> None:
    """Raises ValueError for what would be read as one URL, but is meant to name many."""
    if "/" not in written:
        return
    address, mark, _ = written.partition("#")
    if _IP_RANGE.fullmatch(address):
        cure = "List each IP address of the range. If it is a page, put http:// before it."
    elif mark and address.endswith("*"):
        cure = "Put a space before the # of a comment."
    elif "*" in address.removesuffix("*").partition("?")[0]:
        cure = "A * may only end a prefix. If it is part of the URL's path, write it as %2A."
    else:
        return
    raise ValueError(f"{written[:80]!r} would match nothing. {cure}")


def entry_named(name: str) -> Entry:
    return plain_entry(name) or parse_entry(name)


def digest_key(digest: str) -> str:
    """As the corpus's documents spell it. Its duplicates files leave out the `sha1:`."""
    return f"sha1:{digest.upper().removeprefix('SHA1:')}"


def _cure(written: str) -> str:
    if written.lower().startswith("sha1:"):
        return "A digest is sha1: and 32 characters of base32, as in the column `digest`."
    if _DIGEST.fullmatch(f"sha1:{written.lower()}"):
        return "If it is a digest, put sha1: before it."
    if _NAME.fullmatch(written):
        return (
            "If it is a title, put # before it. If it is a top-level domain, put a dot before it."
        )
    if re.match(r"[\w.-]+\?", written):
        return "If it is a URL, put a slash before the question mark."
    if re.search(r"[,;|\t]", written):
        return "If the file is a table, keep only one column of it, and put # before its title."
    return (
        "Give one on each line, such as example.org, https://example.org/page, example.org/user/* "
        "or 2023-06/0000/en_head.json.gz/7. Put # before a title or a comment."
    )


def _domain(lowered: str) -> Entry | None:
    if not (match := _DOMAIN.fullmatch(lowered)) or not _is_name(name := match[2]):
        return None
    if "." in (key := plain_host(name)):
        return DOMAIN, name, key
    return (DOMAIN, f".{name}", key) if match[1] and key else None


def _id(lowered: str) -> Entry | None:
    if not (match := _ID.fullmatch(lowered)) or not (prefix := _id_prefix(match[1])):
        return None
    return ID, (doc_id := f"{prefix}{int(match[2])}"), doc_id


@lru_cache(maxsize=1 << 14)
def _id_prefix(path: str) -> str | None:
    return shard.id_prefix if (shard := Shard.named(path)) else None


def _url(written: str) -> Entry | None:
    if not written.isprintable() or _NOT_ONE_URL.search(written):
        return None
    parts = URL_PARTS.match(written)
    assert parts
    scheme, host = parts[1].lower(), parts[2].lower()
    if not (match := _HOST.fullmatch(host)) or (match[1] and not _is_name(match[1])):
        return None
    if not scheme and "." not in plain_host(host):
        return None
    name = scheme + host + written[parts.end(2) :]
    if name.endswith("*") and "#" not in name:
        return PREFIX, name, prefix_key(*host_and_rest(name[:-1]))
    return URL, name if "/" in name else f"{name}/", url_key(name)


def _is_name(host: str) -> bool:
    """Whether it has only what a host name may have. Some scripts need more than letters."""
    if _NAME.fullmatch(host):
        return True
    try:
        return not host.isascii() and bool(idna.encode(host, uts46=True))
    except UnicodeError:
        return False
