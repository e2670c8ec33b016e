"""The entries of a list, packed, and the documents that they match.

A document has a key for its id, one for its digest, one for its URL, one for each start of that
URL, and one for each domain that covers its host. It is hit where such a key equals an entry's.
"""

import hashlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rp2_utils.errors import UsageError
from rp2_utils.read import arrays
from rp2_utils.read.arrays import Ints, Mask
from rp2_utils.steps.addresses import host_and_rest, page_key, plain_host, prefixed_key, url_key
from rp2_utils.steps.entry import (
    DIGEST,
    DOMAIN,
    ID,
    KINDS,
    PREFIX,
    SITES,
    URL,
    Entry,
    check_is_no_pattern,
    digest_key,
    entry_named,
    parse_entry,
    plain_entry,
)
from rp2_utils.steps.list_files import ListFile, check_size
from rp2_utils.stored.migrations import salt_of_list

__all__ = ["DIGEST", "DOMAIN", "ID", "PREFIX", "SITES", "URL", "Entries", "url_key"]

Checksums = NDArray[np.uint32]
# A document's position, and the name of an entry that matches it.
Hit = tuple[int, str]

_CODES = {kind: code for code, kind in enumerate(KINDS)}
_ENTRIES_AT_ONCE = 1 << 16
# The size of `Entries._is_taken`, a byte a slot. With ten slots for each entry, nine in ten of the
# keys that match nothing find an empty one.
_SLOTS_AN_ENTRY, _MOST_SLOTS = 10, 1 << 24
# Arbitrary but fixed, since they decide the order of a list's prefixes, and so its digest.
_WEIGHTS = np.frombuffer(hashlib.shake_128(b"prefixes").digest(4 * 1024), "<u4") | np.uint32(1)


@dataclass(frozen=True, eq=False)
class Entries:
    """Distinct entries, packed: each takes 9 bytes beside its text."""

    names: pa.Array
    # Of each entry's key, in rising order. A match is confirmed by the key itself.
    checksums: Checksums
    # Each entry's kind, as its place in KINDS.
    codes: NDArray[np.uint8]

    @classmethod
    def in_file(
        cls,
        path: Path,
        is_for_finished_build: bool = False,
        parse: Callable[[str], Entry] = parse_entry,
    ) -> Self:
        """`parse` may refuse or reinterpret any entry but a plain domain.

        A finished build's list is not refused for being a table, or past the limit.
        """
        file, pieces, count = ListFile(path, is_for_finished_build), [], 0
        for entries in _entries_in(file, parse):
            pieces.append(cls._unsorted(entries))
            file.check_size(0, count := count + len(entries))
        if not count:
            raise UsageError(f"{path} names nothing. Fill it, or leave it out.")
        whole = cls._concatenated(pieces)
        file.check_is_no_table(int(np.isin(whole.codes, [_CODES[URL], _CODES[PREFIX]]).sum()))
        pieces.clear()  # to free their memory before the sort
        whole = whole._sorted()
        pa.default_memory_pool().release_unused()
        return whole

    @classmethod
    def of(cls, entries: Sequence[Entry]) -> Self:
        return cls._unsorted(entries)._sorted()

    @classmethod
    def joined(cls, pieces: Sequence[Self], is_for_finished_build: bool = False) -> Self:
        """The entries of all pieces, each once, in an order that depends on the entries alone."""
        if len(pieces) == 1:
            return pieces[0]
        if not is_for_finished_build:
            size = sum(piece.names.nbytes - 4 * len(piece) for piece in pieces)  # less the offsets
            check_size("the lists together", size, sum(map(len, pieces)))
        return cls._concatenated(pieces)._sorted()

    @classmethod
    def _unsorted(cls, entries: Sequence[Entry]) -> Self:
        codes = np.array([_CODES[entry[0]] for entry in entries], np.uint8)
        keys = [entry[2] for entry in entries]
        checksums = _checksums(keys)
        if (is_prefix := codes == _CODES[PREFIX]).any():
            running, offsets = _running_checksums(list(compress(keys, is_prefix)))
            checksums[is_prefix] = running[offsets[1:] - 1]
        return cls(arrays.encoded([entry[1].encode() for entry in entries]), checksums, codes)

    @classmethod
    def _concatenated(cls, pieces: Sequence[Self]) -> Self:
        return cls(
            pa.concat_arrays([piece.names for piece in pieces]),
            np.concatenate([piece.checksums for piece in pieces]),
            np.concatenate([piece.codes for piece in pieces]),
        )

    def _sorted(self) -> Self:
        """In the order of checksum and then name, without repeats."""
        import pyarrow.compute as pc

        order = self.checksums.argsort()
        checksums = self.checksums[order]
        # Few entries share a checksum, so only those have their names compared.
        is_shared = np.append(False, checksums[1:] == checksums[:-1])
        tied = np.flatnonzero(is_shared | np.append(is_shared[1:], False))
        if len(tied):
            columns = [
                arrays.numbers(checksums[tied]),
                self.names.take(arrays.numbers(order[tied])),
            ]
            table = pa.RecordBatch.from_arrays(columns, ["checksum", "name"])
            ranks = pc.sort_indices(table, [("checksum", "ascending"), ("name", "ascending")])
            order[tied] = order[tied][arrays.as_numpy(ranks, np.uint64)]
            names = columns[1].take(ranks)
            order = np.delete(order, tied[1:][arrays.as_mask(pc.equal(names[1:], names[:-1]))])
        return self._at(order)

    def _at(self, places: Ints) -> Self:
        names = self.names.take(arrays.numbers(places))
        return type(self)(names, self.checksums[places], self.codes[places])

    def __len__(self) -> int:
        return len(self.checksums)

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(kind for kind, code in _CODES.items() if code in self.codes)

    def only(self, *kinds: str) -> Self | None:
        """The entries of these kinds, or None if there are none."""
        if self.kinds.isdisjoint(kinds):
            return None
        if self.kinds.issubset(kinds):
            return self
        return self._at(np.flatnonzero(np.isin(self.codes, [_CODES[kind] for kind in kinds])))

    def digest(self) -> str:
        """It does not change with the order of the lines, or with comments and repeats."""
        return self._digest

    @cached_property
    def _digest(self) -> str:
        data, offsets = arrays.bytes_of(self.names)
        digest = hashlib.sha256(data.data)
        digest.update(offsets.astype("<i8", copy=False).data)
        digest.update(salt_of_list(self.names, bool(self.kinds & {URL, PREFIX}), plain_host))
        return digest.hexdigest()[:16]

    def parsed(self) -> Iterator[Entry]:
        return map(entry_named, self.names.to_pylist())

    def hits(
        self,
        ids: Sequence[str],
        places: Sequence[str | None],
        digests: Sequence[str | None] = (),
    ) -> list[Hit]:
        """Each hit, as the document's position and the entry's name.

        `places` are the documents' URLs. Their hosts will do if no entry is a URL or a prefix.
        """
        found: list[Hit] = []
        if ID in self.kinds:
            found += self._equal_to(ids)
        if DIGEST in self.kinds:
            found += self._equal_to([digest_key(digest or "") for digest in digests])
        if self.kinds.isdisjoint((URL, *SITES)):
            return found
        parts = [host_and_rest(place or "") for place in places]
        if URL in self.kinds:
            found += self._equal_to([page_key(host, rest) for host, rest in parts])
        if PREFIX in self.kinds:
            found += self._starting([prefixed_key(host, rest) for host, rest in parts])
            found += self._starting_on_any_port(parts)
        if DOMAIN in self.kinds:
            found += self._covering([host for host, _ in parts])
        return found

    def _equal_to(self, keys: Sequence[str]) -> list[Hit]:
        return [
            (position, name)
            for position, name in self._candidates(_checksums(keys))
            if name == keys[position] or _has_key(name, keys[position], as_prefix=False)
        ]

    def _starting(self, keys: Sequence[str]) -> list[Hit]:
        """The hits of the prefixes that these keys start with."""
        running, offsets = _running_checksums(keys)
        candidates = self._candidates(running)
        positions = offsets.searchsorted([end for end, _ in candidates], "right") - 1
        return [
            (position, name)
            for position, (end, name) in zip(positions.tolist(), candidates, strict=True)
            if _has_key(name, keys[position][: end + 1 - offsets[position]], as_prefix=True)
        ]

    def _starting_on_any_port(self, parts: Sequence[tuple[str, str]]) -> list[Hit]:
        """Like a domain, a prefix that names no port covers every port."""
        keys = {
            position: prefixed_key(host.rpartition(":")[0], rest)
            for position, (host, rest) in enumerate(parts)
            if ":" in host and not host.endswith("]")
        }
        positions = list(keys)
        return [(positions[place], name) for place, name in self._starting(list(keys.values()))]

    def _covering(self, hosts: Sequence[str]) -> list[Hit]:
        """The hits of the domains that cover these hosts. Each distinct host is looked up once."""
        owners, keys = [], []
        for host in set(hosts):
            # a.example.org is named by www.a.example.org, by itself, by example.org and by org.
            domain = f"www.{host.partition(':')[0]}"
            while domain:
                owners.append(host)
                keys.append(domain)
                domain = domain.partition(".")[2]
        names: dict[str, list[str]] = {}
        for place, name in self._equal_to(keys):
            names.setdefault(owners[place], []).append(name)
        return [(place, name) for place, host in enumerate(hosts) for name in names.get(host, ())]

    def _candidates(self, wanted: Checksums) -> list[tuple[int, str]]:
        """Each place in `wanted` with the name of each entry that has its checksum."""
        places = np.flatnonzero(self._is_taken.take(wanted & (len(self._is_taken) - 1)))
        places = places[wanted[places].argsort()]  # a search in rising order stays in the cache
        firsts = self.checksums.searchsorted(wanted[places])
        found: list[tuple[int, str]] = []
        while len(places):  # once more for each further entry with the same checksum
            is_equal = self.checksums.take(firsts, mode="clip") == wanted[places]
            is_equal &= firsts < len(self)
            places, firsts = places[is_equal], firsts[is_equal]
            names = self.names.take(arrays.numbers(firsts)).to_pylist() if len(firsts) else []
            found += zip(places.tolist(), names, strict=True)
            firsts = firsts + 1
        return sorted(found)

    @cached_property
    def _is_taken(self) -> Mask:
        """A table that is true at each entry's checksum, modulo its length, a power of 2.

        One look here spares most keys the slower search of `checksums`.
        """
        is_taken = np.zeros(min(1 << (_SLOTS_AN_ENTRY * len(self)).bit_length(), _MOST_SLOTS), bool)
        for start in range(0, len(self), _ENTRIES_AT_ONCE):
            is_taken[self.checksums[start : start + _ENTRIES_AT_ONCE] % len(is_taken)] = True
        return is_taken


def _entries_in(file: ListFile, parse: Callable[[str], Entry]) -> Iterator[list[Entry]]:
    number = 0
    for lines in file.blocks():
        entries: list[Entry] = []
        for line in lines:
            number += 1
            try:
                if not (entry := plain_entry(line)):
                    for written in file.written_on(line, number):
                        entries.append(parse(written))
                        if not file.is_for_finished_build:
                            check_is_no_pattern(written)
                elif entry[0] == DOMAIN or parse is parse_entry:
                    entries.append(entry)
                else:
                    entries.append(parse(entry[1]))
            except ValueError as error:
                raise UsageError(f"{file.path}, line {number}: {error}") from None
        if entries:
            yield entries


def _has_key(name: str, key: str, as_prefix: bool) -> bool:
    kind, _, own = entry_named(name)
    return own == key and (kind == PREFIX) == as_prefix


def _checksums(keys: Sequence[str]) -> Checksums:
    return np.fromiter(map(zlib.crc32, map(str.encode, keys)), np.uint32, len(keys))


def _running_checksums(keys: Sequence[str]) -> tuple[Checksums, Ints]:
    """For each character of some ASCII keys, a checksum of its key up to there; and their offsets.

    It is a weighted sum of the characters, so that one pass gives those of all prefixes.
    """
    offsets = arrays.offsets_of(keys)
    starts, lengths = offsets[:-1], np.diff(offsets)
    characters = np.frombuffer("".join(keys).encode("ascii"), np.uint8)
    places = np.arange(len(characters)) - np.repeat(starts, lengths)
    sums = np.zeros(len(characters) + 1, np.uint32)
    np.cumsum(
        characters * _WEIGHTS.take(places & (len(_WEIGHTS) - 1)), out=sums[1:], dtype=np.uint32
    )
    return sums[1:] - np.repeat(sums[starts], lengths), offsets
