"""How the kernels are compiled, and the tables of characters that they read."""

import os
import string
import tempfile
import unicodedata
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from rp2_utils.errors import missing_extra

try:
    import numba
except ImportError as error:
    raise missing_extra("compute and decontaminate need numba", "text", error) from None

F = TypeVar("F", bound=Callable[..., Any])
_HOW = {"nogil": True, "error_model": "numpy"}
Bytes = NDArray[np.uint8]

# The bits of `Characters.flags`. WORD is a regular expression's \w.
SPACE, WORD, UPPER, NUMERIC, ASCII_LETTER = 1, 2, 4, 8, 16
# Normalising deletes the character. In the signals' table, only ASCII punctuation has this flag.
DELETED = 32
# Lower or title case: one of these makes `isupper()` false for a whole string.
NOT_UPPER = 64
# Whether a capital sigma is final depends on the cased letters around it, passing over others.
CASED, PASSED_OVER = 128, 256
# The character changes under lower-casing or NFD.
MAPPED = 512
# Two in a row count as a SPACE. Only deleted ASCII characters may have this flag.
SPACE_IF_DOUBLED = 1024

_CODE_POINTS = 0x110000
# The other planes are unassigned or private, and their characters have no properties.
_ASSIGNED = (*range(0xD800), *range(0xE000, 0x40000), *range(0xE0000, 0xE0200))
# The most code points that one character can become.
_MOST_MAPPED = 4
# People type these for an apostrophe or a hyphen, though Unicode calls them letters or symbols.
_LIKE_PUNCTUATION = "\u00b4\u02b9\u02bb\u02bc\u2212"
# The em dash, the horizontal bar and the ellipsis, which are often set with no space around them.
_WORD_BREAKS = "\u2014\u2015\u2026"


def kernel(function: F) -> F:
    """Compile the function on its first call, and keep the machine code on disk."""
    try:
        return cast(F, numba.njit(cache=True, **_HOW)(function))
    except RuntimeError:  # numba could write neither beside the package nor in the user's cache
        folder = os.path.join(tempfile.gettempdir(), f"rp2-numba-{os.getuid()}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        # The cache holds code, so it must not be in a folder that another user made.
        is_ours = os.lstat(folder).st_uid == os.getuid()
        if is_ours:
            numba.config.CACHE_DIR = folder
        return cast(F, numba.njit(cache=is_ours, **_HOW)(function))


def inlined(function: F) -> F:
    """For a small function that kernels call in their inner loops."""
    return cast(F, numba.njit(forceinline=True, **_HOW)(function))


class Characters(NamedTuple):
    """What the kernels need to know of Unicode. The first three are indexed by code point."""

    flags: NDArray[np.uint16]
    combining_class: Bytes
    # For a MAPPED character, its row in `mappings`. A row is code points, and then zeros.
    mapping_row: NDArray[np.uint16]
    mappings: NDArray[np.int64]


@cache
def characters() -> Characters:
    """The table for the signals, which follows the producer's definition of a word."""
    flags = np.zeros(_CODE_POINTS, np.uint16)
    points = np.array(_ASSIGNED, np.uint32)
    text = points.view("U1")
    is_upper = np.strings.isupper(text)
    for flag, holds in (
        (SPACE, np.strings.isspace(text)),
        (WORD, np.strings.isalnum(text) | (text == "_")),
        (UPPER, is_upper),
        (NUMERIC, np.strings.isnumeric(text)),
        (NOT_UPPER, np.strings.islower(text) | (np.strings.istitle(text) & ~is_upper)),
    ):
        flags[points[holds]] |= flag
    flags[list(string.ascii_letters.encode())] |= ASCII_LETTER
    flags[list(string.punctuation.encode())] |= DELETED

    classes, rows = np.zeros(_CODE_POINTS, np.uint8), np.zeros(_CODE_POINTS, np.uint16)
    mappings: list[list[int]] = []
    for point in _ASSIGNED:
        if (category := unicodedata.category(char := chr(point))) in ("Cn", "Co"):
            continue
        if (mapped := unicodedata.normalize("NFD", char.lower())) != char:
            flags[point] |= MAPPED
            rows[point] = len(mappings)
            mappings.append([*map(ord, mapped.ljust(_MOST_MAPPED, "\0"))])
        if category != "Lo" or char.islower():  # most characters are letters without case
            classes[point] = unicodedata.combining(char)
            flags[point] |= _sigma_flags(char)
    return Characters(flags, classes, rows, np.array(mappings, np.int64))


@cache
def folded_characters() -> Characters:
    """A table under which two typesettings of a text have the same words.

    An em dash or an ellipsis ends a word, also when it is typed as "--" or "...". All other
    punctuation is deleted, as are invisible marks such as soft hyphens. Case is folded, because
    lower-casing would keep "Straße" apart from "STRASSE".
    """
    flags, classes, rows, mappings = characters()
    flags, rows, more = flags.copy(), rows.copy(), list[list[int]]()
    for point in _ASSIGNED:
        category = unicodedata.category(char := chr(point))
        if category[0] == "P" or category == "Cf" or char in _LIKE_PUNCTUATION:
            flags[point] |= DELETED
        elif char.casefold() != char.lower():
            flags[point] |= MAPPED
            rows[point] = len(mappings) + len(more)
            mapped = unicodedata.normalize("NFD", char.casefold())
            more.append([*map(ord, mapped.ljust(_MOST_MAPPED, "\0"))])
    flags[list(map(ord, _WORD_BREAKS))] |= SPACE
    flags[list(b"-.")] |= SPACE_IF_DOUBLED
    return Characters(flags, classes, rows, np.concatenate([mappings, more]))


def _sigma_flags(char: str) -> int:
    """CASED, PASSED_OVER or neither. Python does not expose them, but lower() reveals them."""
    sigma, final_sigma = "\u03a3", "\u03c2"
    if (char + sigma).lower().endswith(final_sigma):
        return CASED
    return PASSED_OVER if f"A{char}{sigma}".lower().endswith(final_sigma) else 0


@inlined
def char_at(data: Bytes, place: int) -> tuple[int, int]:
    """The code point that starts here in valid UTF-8, and where the next one starts."""
    point: Any = np.int64(data[np.uint64(place)])
    size = 1
    if point >= 0x80:
        size = 2 if point < 0xE0 else 3 if point < 0xF0 else 4
        point &= 0x7F >> size
        for more in range(1, size):
            point = point << 6 | data[np.uint64(place + more)] & 0x3F
    return point, place + size


@inlined
def put_char(data: Bytes, place: int, point: int) -> int:
    """Write the code point as UTF-8, and return where the next one goes."""
    size = 1 if point < 0x80 else 2 if point < 0x800 else 3 if point < 0x10000 else 4
    for more in range(size - 1, 0, -1):
        data[place + more] = 0x80 | point & 0x3F
        point >>= 6
    data[place] = point if size == 1 else 0xFF00 >> size & 0xFF | point
    return place + size
