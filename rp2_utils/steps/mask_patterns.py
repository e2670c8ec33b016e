"""Finding e-mail addresses and public IP addresses, also where they are escaped or disguised.

Bytes are scanned for the few lines that can hold one. Every pattern is bounded in length, so the
time is linear on any text.
"""

import html
import ipaddress
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from rp2_utils.read.arrays import Ints

Bytes = NDArray[np.uint8]
Spans = Iterator[tuple[int, int]]

EMAIL, IP = "<EMAIL>", "<IP>"

_LONGEST_MAILBOX = 64
_NAME_ENDS = r"(?![\w-]|\.\w)"
# A full stop with no space after it, and the first word of a sentence.
_NEXT_SENTENCE = rf"\.(?!(?:Com|Net|Org|Edu|Gov|Mil|Int|Biz|Info)\b)[A-Z][a-z]{{2,23}}+{_NAME_ENDS}"
# What follows an @ and is no domain. Each is narrow, since a leak is worse than a false mask.
_NO_DOMAINS = (
    rf"[\w-]{{1,63}}+\.(?i:png|jpe?g|gif|svg|webp|avif|mp[34]|woff2){_NAME_ENDS}",  # icon@2x.png
    r"(?:[0-9]{1,4}\.){2}[0-9]{1,4}[.-](?:alpha|beta|rc|dev)(?![a-z])",  # pkg@1.0.0-beta.rc
    rf"s{_NEXT_SENTENCE}",  # tod@s.Hoy
    rf"self\.(?:weights?|bias){_NAME_ENDS}",  # a product of matrices
)
_DOMAIN = re.compile(
    rf"@(?!{'|'.join(_NO_DOMAINS)})"
    r"(?:[^\W_][\w-]{0,62}+\.){1,8}(?:xn--[a-z0-9-]{1,59}|[^\W\d_]{2,24})(?![^\W\d_])"
)
_LETTER = r"\w\u0300-\u036f"  # with the accents that are written apart
_REVERSED_MAILBOX = re.compile(rf"""[{_LETTER}.%+'-]*[{_LETTER}%+-]|"\w(?:[^"]*\w)?\"""")
# A group of an IPv6 address and its colon do not come before one. A word such as Source: may.
_AFTER_NO_GROUP = "(?<!::)" + "".join(rf"(?<!\b[0-9a-fA-F]{{{n}}}:)" for n in (1, 2, 3, 4))
_IP = re.compile(
    r"(?<![^\W_])(?:(?<![0-9]\.)[0-9]{1,3}+(?:\.[0-9]{1,3}+){3}(?![^\W_]|\.[0-9])"
    rf"|(?=[23]){_AFTER_NO_GROUP}"
    r"[23][0-9a-fA-F]{3}(?:::?[0-9a-fA-F]{1,4}+){1,7}+(?:::)?"
    r"(?![^\W_]|:[0-9a-fA-F]))"
)
# As 093.184.216.034. What ends in 000 is a number, as most of the corpus's languages write one.
_PADDED_IP = re.compile(r"(?:[0-9]{3}\.){3}(?!000)[0-9]{3}")

_DOT_WORDS = ("dot", "punkt", "punto", "point", ".")
# What stands for one character. A URL inside a URL is encoded again, which turns % into %25.
_PERCENT = "%(?:25){0,3}"
# As in Wien (AT) www.galerie.example, and Assistive Technology (AT) resources.See more.
_ABBREVIATION = rf"(?-i: \(AT\) (?:www\.|[a-z]{{1,63}}+{_NEXT_SENTENCE}))"
_ESCAPE = re.compile(
    rf"(?P<percent>{_PERCENT}(?:[0-7][0-9a-f]|[c-f][0-9a-f](?:{_PERCENT}[89ab][0-9a-f]){{1,3}}))"
    r"|(?P<entity>&#(?:[0-9]{1,7}|x[0-9a-f]{1,6});)"
    r"|\\u(?P<code>[0-9a-f]{4})"
    rf"|(?P<at>(?!{_ABBREVIATION}) ?[(\[{{](?:at|@)[)\]}}] ?)"
    rf"|(?P<dot> ?[(\[{{](?:{'|'.join(map(re.escape, _DOT_WORDS))})[)\]}}] ?)",
    re.IGNORECASE | re.ASCII,
)


def marks_in(data: Bytes, kinds: Sequence[str]) -> Ints:
    """Places in some UTF-8, in order. Each line that holds an address has at least one of them."""
    escapes = {escape.encode() for name in kinds for escape in _KINDS[name].escapes}
    found = [*_places_of(escapes, data), *(_KINDS[name].marks(data) for name in kinds)]
    return np.sort(np.concatenate(found))


def without_addresses(text: str, kinds: Sequence[str], counts: Counter[str]) -> str:
    """The text with a placeholder for each address. `counts` gains their number, by kind."""
    for name in kinds:
        plain, place_in_text = _unescaped(text)
        if edges := [place_in_text(edge) for span in _KINDS[name].find(plain) for edge in span]:
            between = zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True)
            text = _KINDS[name].placeholder.join(text[start:end] for start, end in between)
            counts[name] += len(edges) // 2
    return text


def _unescaped(text: str) -> tuple[str, Callable[[int], int]]:
    """The text with one character for each escape, and a map from its places to the original's."""
    places: list[int] = []
    # How much shorter the text is before the first escape, and after each.
    shortened = [0]

    def character(escape: re.Match[str]) -> str:
        places.append(escape.start() - shortened[-1])
        shortened.append(shortened[-1] + len(escape[0]) - 1)
        if escape["percent"]:
            return unquote(re.sub(f"{_PERCENT}(?=..)", "%", escape[0]))[0]
        if escape["entity"]:
            return html.unescape(escape[0]) or " "  # a control character gives nothing
        if escape["code"]:
            return chr(int(escape["code"], 16))
        return "@" if escape["at"] else "."

    plain = _ESCAPE.sub(character, text)
    return plain, lambda place: place + shortened[bisect_left(places, place)]


def _emails(text: str) -> Spans:
    end = 0
    for domain in _DOMAIN.finditer(text):
        before = text[max(end, domain.start() - _LONGEST_MAILBOX) : domain.start()]
        if mailbox := _REVERSED_MAILBOX.match(before[::-1]):
            yield domain.start() - mailbox.end(), (end := domain.end())


def _public_ips(text: str) -> Spans:
    for match in _IP.finditer(text):
        written = match[0]
        if _PADDED_IP.fullmatch(written):
            written = ".".join(str(int(part)) for part in written.split("."))
        try:
            address = ipaddress.ip_address(written)
        except ValueError:
            continue
        if address.is_global and not address.is_multicast:
            yield match.span()


def _places_of(words: Collection[bytes], data: Bytes) -> Iterator[Ints]:
    """Where each word starts, in any letter case. The data is read once for each first byte."""
    for first in {word[0] for word in words}:
        starts = np.flatnonzero(data == first)
        for word in words if len(starts) else ():
            if word[0] == first:
                yield _followed_by(word[1:], starts, data)


def _followed_by(rest: bytes, places: Ints, data: Bytes) -> Ints:
    for step, byte in enumerate(rest, 1):
        if len(places):
            places = places[data.take(places + step, mode="clip") | 0x20 == byte | 0x20]
    return places


def _at_signs(data: Bytes) -> Ints:
    return np.flatnonzero(data == ord("@"))


_IS_DIGIT = np.isin(np.arange(256), list(b"0123456789"))
_IS_IN_IPV6 = np.isin(np.arange(256), list(b"0123456789abcdefABCDEF:"))


def _ip_marks(data: Bytes) -> Ints:
    """Where three dots between digits come close together, or 2xxx: or 3xxx: starts an IPv6."""
    dots = np.flatnonzero(data[1:-1] == ord("."))
    dots = dots[_IS_DIGIT[data[dots]] & _IS_DIGIT[data[dots + 2]]]
    starts = np.flatnonzero(data[4:-1] == ord(":"))
    starts = starts[(data[starts] | 1) == ord("3")]
    for step in (1, 2, 3):
        starts = starts[_IS_IN_IPV6[data[starts + step]] & (data[starts + step] != ord(":"))]
    starts = starts[_IS_IN_IPV6[data[starts + 5]]]
    return np.concatenate([dots[:-2][dots[2:] - dots[:-2] <= 8], starts])


def _escapes(codes: Sequence[str], words: Sequence[str]) -> tuple[str, ...]:
    """How the escapes of some characters start: those with these codes in hex, or these words."""
    bracketed = (bracket + word for bracket in "([{" for word in words)
    coded = (start + code for start in ("%", r"\u00") for code in ("25", *codes))
    return ("&#", r"\u0026#", *coded, *bracketed)


@dataclass(frozen=True)
class _Kind:
    placeholder: str
    # A quick scan for bytes that may belong to an address, and what may stand for those bytes.
    marks: Callable[[Bytes], Ints]
    escapes: tuple[str, ...]
    find: Callable[[str], Spans]


_KINDS = {
    "emails": _Kind(EMAIL, _at_signs, _escapes(["40"], ["at"]), _emails),
    # The codes of the colon and of the hexadecimal digits start with 3, 4 or 6.
    "ips": _Kind(IP, _ip_marks, _escapes(["2e", "3", "4", "6"], _DOT_WORDS), _public_ips),
}
