"""The digests by which stored work names its lists, and what edition 1 of the rules recorded.

That edition matched `www.` like any other label, and hosts under IDNA 2003 or not at all. Nothing
here matches a document: it only tells which stored work is still right, and recognises a build.
"""

import hashlib
import re
import zlib
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import quote

import pyarrow as pa

from rp2_utils.read import arrays
from rp2_utils.steps.addresses import URL_PARTS, plain_host
from rp2_utils.steps.entry import DOMAIN, ID, PREFIX, URL, parse_entry

_ESCAPE_OR_WIDE = re.compile(r"%[0-9a-fA-F]{2}|[^!-~]+")


def packed_digest(names: pa.Array, salt: bytes = b"") -> str:
    data, offsets = arrays.bytes_of(names)
    digest = hashlib.sha256(data.data)
    digest.update(offsets.astype("<i8", copy=False).data)
    digest.update(salt)
    return digest.hexdigest()[:16]


def has_other_matches(names: pa.Array, kinds: Collection[str]) -> bool:
    """Whether `exclude` matched other documents with these entries in edition 1."""
    import pyarrow.compute as pc

    if URL in kinds or PREFIX in kinds or pc.any(pc.starts_with(names, "www.")).as_py():
        return True
    wide = names.filter(pc.invert(pc.string_is_ascii(names))).to_pylist()
    return any(_earlier_host(name.lstrip(".")) != plain_host(name.lstrip(".")) for name in wide)


def has_other_matches_in_recipe(names: pa.Array) -> bool:
    """Likewise for a recipe, which took no URLs, and compared hosts just as they were spelled."""
    import pyarrow.compute as pc

    return bool(pc.any(pc.match_substring_regex(names, r"^www\.|xn--|[^ -~]")).as_py())


def digest_in_edition_1(names: pa.Array) -> str:
    """The names were then in the order of other keys."""
    ordered = sorted(names.to_pylist(), key=lambda name: (_earlier_checksum(name), name))
    return packed_digest(arrays.strings(ordered))


def _earlier_checksum(name: str) -> int:
    kind, _, key = parse_entry(name)
    if kind == DOMAIN:
        key = _earlier_host(name.lstrip("."))
    elif kind != ID:
        host, path, query = URL_PARTS.match(name).group(2, 3, 4)  # type: ignore[union-attr]
        rest = (path.rstrip("/") + query).rstrip("/,;")
        rest = _ESCAPE_OR_WIDE.sub(lambda found: quote(found[0], "%").upper(), rest)
        key = f"//{_earlier_host(host)}{rest}"
    return zlib.crc32(key.encode())


def _earlier_host(host: str) -> str:
    host = host.removesuffix(":80").removesuffix(":443")
    if not host.isascii():
        with suppress(UnicodeError):
            host = host.encode("idna").decode()
    return host.rstrip(".")
