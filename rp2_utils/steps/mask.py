"""`mask`: replace e-mail addresses and public IP addresses in the text by placeholders.

Bytes are scanned for the few documents that can hold one. Every pattern is bounded in length, so
the time is linear on any text.
"""

import ipaddress
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rp2_utils.corpus.columns import TEXT
from rp2_utils.corpus.shard import Shard
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints
from rp2_utils.read.rows import Rows, Tally
from rp2_utils.read.step import Step
from rp2_utils.steps.recipe import MASK

# Raise this when the patterns change, so that earlier work is not mixed with new.
_VERSION = 1
_LONGEST_MAILBOX = 64
_DOMAIN = re.compile(
    r"@(?:[^\W_][\w-]{0,62}+\.){1,8}(?:xn--[a-z0-9-]{1,59}|[^\W\d_]{2,24})(?![^\W_])"
)
_REVERSED_MAILBOX = re.compile(r"[\w.%+'-]*[\w%+-]")
_IP = re.compile(
    r"(?<!\w)(?:(?<![0-9]\.)[0-9]{1,3}+(?:\.[0-9]{1,3}+){3}(?!\w|\.[0-9])"
    r"|(?<![0-9a-fA-F:]:)[23][0-9a-fA-F]{3}(?:::?[0-9a-fA-F]{1,4}+){1,7}+(?:::)?(?!\w|:[0-9a-fA-F]))"
)

Spans = Iterator[tuple[int, int]]


@dataclass(frozen=True)
class MaskAddresses(Step):
    kinds: tuple[str, ...]

    @property
    def changes_text(self) -> bool:
        return True

    @property
    def reasons(self) -> Sequence[str]:
        return (MASK,)

    def needs(self, shard: Shard) -> Collection[str]:
        return (TEXT,)

    def identity(self, languages: Collection[str]) -> dict[str, Any]:
        return {"mask": [_VERSION, *self.kinds]}

    def apply(self, rows: Rows, tally: Tally) -> Rows:
        data, offsets = arrays.bytes_of(rows.column(TEXT))
        changed: dict[int, str] = {}
        for name in self.kinds:
            kind = _KINDS[name]
            for place in set((offsets.searchsorted(kind.marks(data), "right") - 1).tolist()):
                text = changed.get(place) or str(
                    data[offsets[place] : offsets[place + 1]].data, "utf-8"
                )
                if edges := [edge for span in kind.find(text) for edge in span]:
                    between = zip([0, *edges[1::2]], [*edges[::2], len(text)], strict=True)
                    changed[place] = kind.placeholder.join(text[a:b] for a, b in between)
                    tally.details["masked"][name] += len(edges) // 2
        return tally.edit(MASK, rows, {place: text.encode() for place, text in changed.items()})


def _emails(text: str) -> Spans:
    end = 0
    for domain in _DOMAIN.finditer(text):
        before = text[max(end, domain.start() - _LONGEST_MAILBOX) : domain.start()]
        if mailbox := _REVERSED_MAILBOX.match(before[::-1]):
            yield domain.start() - mailbox.end(), (end := domain.end())


def _public_ips(text: str) -> Spans:
    for match in _IP.finditer(text):
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            continue
        if address.is_global and not address.is_multicast:
            yield match.span()


def _at_signs(data: NDArray[np.uint8]) -> Ints:
    return np.flatnonzero(data == ord("@"))


def _ip_marks(data: NDArray[np.uint8]) -> Ints:
    """Where three dots between digits come close together, or a colon follows 2xxx or 3xxx."""
    dots = np.flatnonzero(data[1:-1] == ord("."))
    dots = dots[(data[dots] - np.uint8(ord("0")) < 10) & (data[dots + 2] - np.uint8(ord("0")) < 10)]
    colons = np.flatnonzero(data[4:] == ord(":"))
    colons = colons[(data[colons] | 1) == ord("3")]
    return np.concatenate([dots[:-2][dots[2:] - dots[:-2] <= 8], colons])


@dataclass(frozen=True)
class _Kind:
    placeholder: str
    # A quick scan for bytes that may belong to an address. `find` reads only documents with one.
    marks: Callable[[NDArray[np.uint8]], Ints]
    find: Callable[[str], Spans]


_KINDS = {
    "emails": _Kind("<EMAIL>", _at_signs, _emails),
    "ips": _Kind("<IP>", _ip_marks, _public_ips),
}
