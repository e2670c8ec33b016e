"""The domains, URLs and ids in the lists that `exclude` names, and the documents that they match.

An entry has a name, under which its hits are reported, and a key. A document has a key for its id,
one for its URL, and one for each domain that covers its host. It is hit where two keys are equal.
"""

import hashlib
import logging
import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.corpus.shard import Shard
from rp2_utils.errors import UsageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Mask
from rp2_utils.steps.addresses import URL_PARTS, host_and_rest, page_key, plain_host, url_key
from rp2_utils.steps.list_files import entries_on, numbered_lines

__all__ = ["DIGEST", "DOMAIN", "ID", "PREFIX", "SITES", "URL", "Entries", "url_key"]

DOMAIN, PREFIX, URL, ID, DIGEST = "domain", "URL prefix", "URL", "id", "digest"
SITES = (DOMAIN, PREFIX)
# The most text that all lists together may hold. Each worker keeps it in memory.
MOST_BYTES = 1 << 30
_ENTRIES_AT_ONCE = 1 << 16
# The size of `Entries._is_taken`, a byte a slot. With ten slots for each entry, nine in ten of the
# keys that match nothing find an empty one.
_SLOTS_AN_ENTRY, _MOST_SLOTS = 10, 1 << 24

_COMMENT = re.compile(r"(?:^|\s)#.*", re.DOTALL)
_ID = re.compile(r"([^/]+/[^/]+/[^/]+\.json\.gz)/(\d{1,9})")
_DOMAIN = re.compile(r"(\*?\.)?([\w-]+(?:\.[\w-]+)*)\.?")
_HOST = re.compile(r"(?:[\w-]+(?:\.[\w-]+)*|\[[0-9a-f:.]+\])(?::\d+)?")
# What is no single URL: white space, several cells or URLs, or a pattern.
_NOT_ONE_URL = re.compile(r'\s|"[,;]|[,;]"|[,;]https?://', re.IGNORECASE)
_DIGEST = re.compile(r"sha1:([a-z2-7]{32})")


@dataclass(frozen=True)
class Entries:
    """Distinct entries, packed: each takes 8 bytes beside its text."""

    names: pa.Array
    # The CRC-32 of each entry's key, in rising order. A match is confirmed by the key itself.
    checksums: NDArray[np.uint32]
    kinds: frozenset[str]

    @classmethod
    def in_file(cls, path: Path) -> Self:
        entries, pieces, size = _entries_in(path), [], 0
        while some := list(islice(entries, _ENTRIES_AT_ONCE)):
            kinds, names, keys = zip(*some, strict=True)
            pieces.append(cls(arrays.strings(names), _checksums(keys), frozenset(kinds)))
            _check_size(size := size + pieces[-1].names.nbytes)
        if not pieces:
            raise UsageError(f"exclude: {path} names nothing. Fill it, or leave it out.")
        return cls.joined(pieces)

    @classmethod
    def joined(cls, pieces: Sequence[Self]) -> Self:
        """The entries of all pieces, each once, in an order that depends on the entries alone."""
        import pyarrow.compute as pc

        _check_size(sum(piece.names.nbytes for piece in pieces))
        names = pa.concat_arrays([piece.names for piece in pieces])
        checksums = np.concatenate([piece.checksums for piece in pieces])
        table = pa.RecordBatch.from_arrays([arrays.numbers(checksums), names], ["checksum", "name"])
        order = pc.sort_indices(table, [("checksum", "ascending"), ("name", "ascending")])
        names, checksums = names.take(order), checksums[arrays.as_numpy(order, np.uint64)]
        is_new = np.append(True, arrays.as_mask(pc.not_equal(names[1:], names[:-1])))
        if not is_new.all():
            names, checksums = names.filter(arrays.booleans(is_new)), checksums[is_new]
        return cls(names, checksums, frozenset().union(*(piece.kinds for piece in pieces)))

    def __len__(self) -> int:
        return len(self.checksums)

    def digest(self) -> str:
        """It does not change with the order of the lines, or with comments and repeats."""
        data, offsets = arrays.bytes_of(self.names)
        digest = hashlib.sha256(data.data)
        digest.update(offsets.astype("<i8").data)
        return digest.hexdigest()[:16]

    def only(self, *kinds: str) -> Self | None:
        """The entries of these kinds, or None if there are none."""
        if not (shared := self.kinds.intersection(kinds)):
            return None
        if shared == self.kinds:
            return self
        is_kept = np.array([_entry(name)[0] in shared for name in self.names.to_pylist()])
        names = self.names.filter(arrays.booleans(is_kept))
        return type(self)(names, self.checksums[is_kept], shared)

    def hits(
        self,
        ids: Sequence[str],
        places: Sequence[str | None],
        digests: Sequence[str | None] = (),
    ) -> list[tuple[int, str]]:
        """Each hit, as the document's position and the entry's name.

        `places` are the documents' URLs. Their hosts will do if no entry is a URL or a prefix.
        """
        found = [*self._matches(ids), *self._matches([digest or "" for digest in digests])]
        parts = [host_and_rest(place or "") for place in places]
        if URL in self.kinds:
            found += self._matches([page_key(*part) for part in parts])
        if PREFIX in self.kinds:
            whole = [f"//{host.removeprefix('www.')}{rest or '/'}" for host, rest in parts]
            for length in range(max(map(len, whole), default=0) + 1):
                found += self._matches([f"{u[:length]}*" * (len(u) >= length) for u in whole])
        domains = [host.partition(":")[0] for host, _ in parts] if DOMAIN in self.kinds else []
        found += self._matches([f"www.{domain}" for domain in domains])
        while any(domains):  # a.example.org, then example.org, then org
            found += self._matches(domains)
            domains = [domain.partition(".")[2] for domain in domains]
        return found

    def _matches(self, keys: Sequence[str]) -> Iterator[tuple[int, str]]:
        wanted = _checksums(keys)
        positions = np.flatnonzero(self._is_taken[wanted % len(self._is_taken)])
        firsts = self.checksums.searchsorted(wanted[positions]).clip(max=len(self) - 1)
        is_equal = self.checksums[firsts] == wanted[positions]
        for position, first in zip(positions[is_equal].tolist(), firsts[is_equal], strict=True):
            stop = self.checksums.searchsorted(wanted[position], "right")
            for name in self.names[first:stop].to_pylist():
                if _entry(name)[2] == keys[position]:
                    yield position, name

    @cached_property
    def _is_taken(self) -> Mask:
        """A table that is true at each entry's checksum, modulo the table's length.

        One look here spares most keys the slower search of `checksums`.
        """
        is_taken = np.zeros(min(_SLOTS_AN_ENTRY * len(self), _MOST_SLOTS), bool)
        for start in range(0, len(self), _ENTRIES_AT_ONCE):
            is_taken[self.checksums[start : start + _ENTRIES_AT_ONCE] % len(is_taken)] = True
        return is_taken


def _checksums(keys: Sequence[str]) -> NDArray[np.uint32]:
    return np.fromiter(map(zlib.crc32, map(str.encode, keys)), np.uint32, len(keys))


def _check_size(size: int) -> None:
    if size > MOST_BYTES:
        raise UsageError(
            f"exclude: the lists hold over {MOST_BYTES >> 30} GiB. List domains in place of their "
            "URLs, or exclude in several exports, one from another."
        )


def _entries_in(path: Path) -> Iterator[tuple[str, str, str]]:
    first_with_comma = None
    try:
        for number, line in numbered_lines(path):
            line = _COMMENT.sub("", line) if "#" in line else line
            # A spreadsheet quotes a cell, and ends the line with its empty cells.
            line = line.strip().rstrip(",;").rstrip()
            if not first_with_comma and "," in line:
                first_with_comma = number
            for written in entries_on(line[1:-1] if line[:1] == line[-1:] == '"' else line):
                try:
                    yield _entry(written)
                except ValueError as error:
                    raise ValueError(f"{path}, line {number}: {error}") from None
    except ValueError as error:
        raise UsageError(f"exclude: {error}") from None
    except OSError as error:
        raise UsageError(f"exclude: {path}: {error.strerror}. Check the path.") from None
    if first_with_comma:
        logging.getLogger("rp2_utils").warning(
            "%s has URLs with a comma, first on line %d. All that follows it is taken for part of "
            "the URL, so remove any further columns.",
            *(path, first_with_comma),
        )


def _entry(written: str) -> tuple[str, str, str]:
    """An entry's kind, name and key. Its name, written as an entry, gives the same three."""
    lowered = written.lower()
    if match := _DIGEST.fullmatch(lowered):
        return DIGEST, (digest := f"sha1:{match[1].upper()}"), digest
    if "/" not in written:
        if (match := _DOMAIN.fullmatch(lowered)) and (match[1] or "." in match[2]):
            return DOMAIN, match[2] if "." in match[2] else f".{match[2]}", plain_host(match[2])
    elif (match := _ID.fullmatch(lowered)) and (shard := Shard.named(match[1])):
        return ID, (doc_id := f"{shard.id_prefix}{int(match[2])}"), doc_id
    elif (
        written.isprintable()
        and not _NOT_ONE_URL.search(written)
        and (match := URL_PARTS.match(written))
    ):
        scheme, host = match.group(1, 2)
        if _HOST.fullmatch(plain := plain_host(host)) and (scheme or "." in plain):
            name = scheme.lower() + host.lower() + written[match.end(2) :]
            if name.endswith("*"):
                return PREFIX, name, f"//{plain.removeprefix('www.')}{host_and_rest(name)[1]}"
            return URL, name if "/" in name else f"{name}/", url_key(name)
    raise ValueError(
        f"{written[:80]!r} is no domain, URL or id. Give one on each line, such as example.org, "
        "https://example.org/page or 2023-06/0000/en_head.json.gz/7. Put # before a title or a "
        "comment, and a dot before a top-level domain. For a whole site, give its domain alone."
    )
